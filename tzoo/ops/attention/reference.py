"""Attention as its formula reads. Every other kernel is tested against this one in float64."""

import torch
from torch import Tensor

from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias, ScoreMod
from tzoo.ops.dropout import dropout as drop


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
        found = _grouped_product(q.to(wide), k.to(wide).mT) * scale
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
    return _grouped_product((drop(weights, dropout) if dropout else weights).to(v.dtype), v)


def _grouped_product(x: Tensor, shared: Tensor) -> Tensor:
    """`x @ shared`, where each head of `shared` serves a group of consecutive heads of `x`."""
    if x.shape[1] == shared.shape[1]:
        return x @ shared
    if torch.compiler.is_compiling():
        return x @ shared.repeat_interleave(x.shape[1] // shared.shape[1], 1)
    # As one long head, a group reads a cache once and copies none of it.
    product = x.unflatten(1, (shared.shape[1], -1)).flatten(2, 3) @ shared
    return product.view(*x.shape[:3], -1)
