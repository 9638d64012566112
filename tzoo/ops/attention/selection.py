"""Narrows a plan by the scores themselves, so that any kernel can then run it."""

from dataclasses import replace

import torch
from torch import Tensor

from tzoo.ops.attention import reference
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias, ScoreMod

_SCORES_AT_ONCE = 2**24


@torch.no_grad()
def narrowed(
    q: Tensor,
    k: Tensor,
    plan: AttentionPlan,
    bias: Bias | None,
    scale: float,
    score_mod: ScoreMod | None,
) -> AttentionPlan:
    """The plan with only the pairs that its pattern `keeps`. It holds one byte for every pair."""
    pattern, (batch, heads, queries, _), keys = plan.pattern, q.shape, k.shape[2]
    assert pattern is not None
    parts = [(q, plan)]
    if not torch.compiler.is_compiling() and batch * heads * queries * keys > _SCORES_AT_ONCE:
        step = max(_SCORES_AT_ONCE // (batch * heads * keys), 1)
        groups = [slice(start, start + step) for start in range(0, queries, step)]
        parts = [(q[:, :, rows], plan.rows(rows)) for rows in groups]
    kept = []
    while parts:  # each part's mask is freed with it
        some, part = parts.pop(0)
        kept.append(pattern.keeps(reference.scores(some, k, part, bias, scale, score_mod)))
    # Kernels ask about tokens in any order, so each is marked with its place in the table.
    rows = torch.arange(batch * heads * queries, device=q.device).view(batch, heads, queries)
    columns = torch.arange(keys, device=q.device).view(1, 1, keys)
    return replace(
        plan,
        queries=plan.queries.marked(pair=rows * keys),
        keys=plan.keys.marked(pair=columns),
        kept=torch.cat(kept, 2).flatten(),
    )
