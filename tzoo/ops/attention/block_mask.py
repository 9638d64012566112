"""Lists for FlexAttention the blocks of pairs that each row needs, and which need no mask."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.reach import Reach
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128
_BLOCKS_AT_ONCE = 2**11  # 32M pairs


def block_mask(plan: AttentionPlan) -> "BlockMask":
    """The host finds the blocks within reach, and the device evaluates the pattern on those alone.

    `create_block_mask` would evaluate every pair.
    """
    from torch.nn.attention.flex_attention import BlockMask

    plan, reached = replace(plan), Reach(plan).grid(BLOCK)  # the mask must not hold its own owner

    def allows(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return plan.allows(at(plan.queries, row, head, query), at(plan.keys, row, head, key))

    device, lengths = plan.keys.position.device, (plan.queries.length, plan.keys.length)
    some, full = torch.zeros(2, *reached.shape, dtype=torch.bool, device=device)
    inside = torch.arange(BLOCK, device=device)
    places = upload(torch.from_numpy(np.argwhere(reached)), device)
    for part in places.split(_BLOCKS_AT_ONCE) if len(places) else ():
        row, head, down, across = part.T[..., None, None, None]
        query, key = down * BLOCK + inside[:, None], across * BLOCK + inside
        allowed = allows(row, head, query.clamp(max=lengths[0] - 1), key.clamp(max=lengths[1] - 1))
        allowed = (allowed & (query < lengths[0]) & (key < lengths[1])).flatten(1)
        some[*part.T], full[*part.T] = allowed.any(1), allowed.all(1)
    lists = *_listed(some & ~full), *_listed(full)
    return BlockMask.from_kv_blocks(*lists, BLOCK, allows, lengths)


def at(tokens: Tokens, row: Tensor, head: Tensor, index: Tensor) -> Tokens:
    """The tokens at the places that FlexAttention asks about."""

    def pick(fact: Tensor) -> Tensor:
        rows, heads, _ = fact.shape  # a plain 0 would become a constant tensor in the kernel
        return fact[row if rows > 1 else 0 * row, head if heads > 1 else 0 * head, index]

    return tokens.map(pick)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks are chosen in each line, and all indices with the chosen first."""
    order = chosen.int().argsort(descending=True, stable=True)
    return chosen.sum(-1, dtype=torch.int32), order.int()
