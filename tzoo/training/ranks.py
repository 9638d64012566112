"""What the processes of one job share. Everything here also works in a lone process."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.ops.host_sums import summed_over_ranks

T = TypeVar("T")


def joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if joined() else 0


def size() -> int:
    return dist.get_world_size() if joined() else 1


def local_size() -> int:
    """The ranks on each node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", size()))


def summed(tensor: Tensor) -> Tensor:
    """The sum over all ranks, outside autograd."""
    total = tensor.detach().clone()
    if size() > 1:
        dist.all_reduce(total)
    return total


def totals(*values: float) -> list[float]:
    """Each value summed over all ranks, on the host, so that no device is waited for."""
    if size() == 1:
        return list(values)
    return summed_over_ranks(torch.tensor(values, dtype=torch.float64)).tolist()


def gathered(value: T) -> list[T]:
    """Every rank's value, in the order of ranks."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def together(action: Callable[[], T]) -> list[T]:
    """Every rank's result of `action`. If it fails on one rank, all raise, so that none waits."""
    if size() == 1:
        return [action()]
    outcome: T | TzooError
    try:
        outcome = action()
    except TzooError as error:
        outcome = error
    results = []
    for result in gathered(outcome):
        if isinstance(result, TzooError):
            raise result
        results.append(result)
    return results


def on_first(action: Callable[[], T]) -> T:
    """Runs `action` on rank 0 alone, and gives its result or its error to all."""
    return together(lambda: action() if rank() == 0 else None)[0]  # type: ignore[return-value]
