"""Attention as its formula reads. Every other kernel is tested against this one in float64."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias, ScoreMod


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
    return average(weights(scores(q, k, plan, bias, scale, score_mod), sinks), v, dropout)


def scores(
    q: Tensor,
    k: Tensor,
    plan: AttentionPlan,
    bias: Bias | None,
    scale: float,
    score_mod: ScoreMod | None = None,
) -> Tensor:
    """(batch, heads, queries, keys) in 32 bits or more, and minus infinity where not allowed."""
    wide = torch.promote_types(q.dtype, torch.float32)
    with torch.autocast("cpu" if q.is_meta else q.device.type, enabled=False):
        found = q.to(wide) @ _for_each_head(k, q).to(wide).mT * scale
    if bias:
        found = found + bias(plan.queries.as_queries(), plan.keys.as_keys()).to(wide)
    if score_mod:
        found = score_mod(found, plan.queries.as_queries(), plan.keys.as_keys())
    return found.masked_fill(~plan.mask, -torch.inf)


def weights(scores: Tensor, sinks: Tensor | None = None) -> Tensor:
    """The softmax, which is zero in a row without keys. Each head's sink is one more score."""
    if sinks is not None:
        column = sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)
        return weights(torch.cat([scores, column], -1))[..., :-1]
    hidden = scores == -torch.inf
    return scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1) * ~hidden


def average(weights: Tensor, v: Tensor, dropout: float) -> Tensor:
    return F.dropout(weights, dropout).to(v.dtype) @ _for_each_head(v, weights)


def _for_each_head(shared: Tensor, like: Tensor) -> Tensor:
    return shared.repeat_interleave(like.shape[1] // shared.shape[1], 1)
