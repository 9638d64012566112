"""Deals whole matrices out to the ranks, so that work on each is done once and not by all."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

Work = Callable[[Tensor], Tensor]
"""From a stack of whole matrices, possibly empty, to results of the same shape."""


def among_replicas(work: Work, group: Any, stack: Tensor) -> Tensor:
    """`work(stack)`, for a stack that every rank of `group` holds alike."""
    if not stack.numel():
        return stack
    size, count = dist.get_world_size(group), len(stack)
    each = -(-count // size)
    start = each * dist.get_rank(group)
    done = stack.new_empty(size * each, *stack.shape[1:])
    dist.all_gather(list(done.chunk(size)), _padded(work(stack[start : start + each]), each), group)
    return done[:count]


def among_shards(work: Work, group: Any, rows: int, stack: Tensor) -> Tensor:
    """This rank's rows of the results, from its rows of each matrix, which has `rows` in all."""
    size, (count, own_rows, columns) = dist.get_world_size(group), stack.shape
    each, width = -(-count // size), -(-rows // size)
    own = min(each, max(0, count - each * dist.get_rank(group)))
    sent = F.pad(stack, (0, 0, 0, width - own_rows, 0, size * each - count))
    # From (rank that holds the rows, matrix, row, column) to whole matrices, and back.
    pieces = _exchanged(sent.view(size, each, width, columns), group)
    matrices = pieces.transpose(0, 1).flatten(1, 2)
    matrices[:own, :rows] = work(matrices[:own, :rows].contiguous())
    pieces = _exchanged(matrices.unflatten(1, (size, width)).transpose(0, 1), group)
    return pieces.flatten(0, 1)[:count, :own_rows]


def _exchanged(pieces: Tensor, group: Any) -> Tensor:
    """Sends `pieces[r]` to rank r, and gives what each has sent to this one."""
    received = torch.empty_like(pieces, memory_format=torch.contiguous_format)
    dist.all_to_all_single(received, pieces.contiguous(), group=group)
    return received


def _padded(stack: Tensor, count: int) -> Tensor:
    return torch.cat([stack, stack.new_zeros(count - len(stack), *stack.shape[1:])])
