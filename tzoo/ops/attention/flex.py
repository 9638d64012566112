"""FlexAttention: the pattern and the bias are compiled into one fused CUDA kernel."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.reach import Reach
from tzoo.ops.attention.scores import Bias, ScoreMod, share_of_keys
from tzoo.ops.tokens import Tokens

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128


def refusal(q: Tensor, v: Tensor, plan: AttentionPlan, dropout: float) -> str | None:
    """Why FlexAttention cannot do this, if so."""
    if dropout:
        return "it has no attention dropout"
    if q.requires_grad and q.device.type != "cuda":
        return "its backward pass needs CUDA"
    if q.dtype == torch.float64 or min(q.shape[-1], v.shape[-1]) < 16:
        return "it needs heads of 16 channels or more, in 32 bits or fewer"
    if plan.pattern and plan.pattern.reads_content:
        return "it cannot reorder tokens by their content"
    return None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: AttentionPlan,
    bias: Bias | None,
    scale: float,
    dropout: float,
    score_mod: ScoreMod | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    mask = plan.derive("flex", lambda: block_mask(plan))
    grouped = q.shape[1] != k.shape[1]

    def changed(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        pair = _at(plan.queries, row, head, query), _at(plan.keys, row, head, key)
        if bias:
            score = score + bias(*pair, head).to(score.dtype)
        return score_mod(score, *pair, head) if score_mod else score

    arguments = q, k, v, changed if bias or score_mod else None, mask, scale, grouped
    if sinks is None:
        return _compiled()(*arguments)
    from torch.nn.attention.flex_attention import AuxRequest

    out, aux = _compiled()(*arguments, return_aux=AuxRequest(lse=True))
    return out * share_of_keys(aux.lse[..., None], sinks).to(out.dtype)


def block_mask(plan: AttentionPlan) -> "BlockMask":
    """Lists blocks from the plan's reach. `create_block_mask` would evaluate every pair."""
    from torch.nn.attention.flex_attention import BlockMask

    def allows(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return plan.allows(_at(plan.queries, row, head, query), _at(plan.keys, row, head, key))

    reach, queries, keys = Reach(plan), len(plan.queries), len(plan.keys)
    listed = np.zeros((-(-queries // BLOCK), -(-keys // BLOCK)), np.int32)
    counts = np.zeros(len(listed), np.int32)
    for number, start in enumerate(range(0, queries, BLOCK)):
        blocks = reach.blocks(np.arange(start, min(start + BLOCK, queries)), BLOCK)
        counts[number], listed[number, : len(blocks)] = len(blocks), blocks
    device = plan.keys.position.device
    sizes, indices = (torch.from_numpy(table).to(device)[None, None] for table in (counts, listed))
    return BlockMask.from_kv_blocks(
        sizes, indices, BLOCK_SIZE=BLOCK, mask_mod=allows, seq_lengths=(queries, keys)
    )


def _at(tokens: Tokens, row: Tensor, head: Tensor, index: Tensor) -> Tokens:
    def pick(fact: Tensor) -> Tensor:
        return fact[row if fact.shape[0] > 1 else 0, head if fact.shape[1] > 1 else 0, index]

    return tokens.map(pick)


@cache
def _compiled() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    # Without `fullgraph`, or past the limit of variants, torch would fall back to N x N scores.
    compiled = torch.compile(flex_attention, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=256)(compiled)
