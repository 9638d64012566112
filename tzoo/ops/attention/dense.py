"""torch's fused attention, with a full mask where one is needed."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.ops.attention import reference
from tzoo.ops.attention.plan import AttentionPlan, additive_mask, rows_with_keys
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
    if score_mod or sinks is not None:  # the fused kernel takes neither, so the scores are formed
        return reference.attend(q, k, v, plan, bias, scale, dropout, score_mod, sinks)
    if q.is_cpu and (spare := q.shape[-1] - v.shape[-1]):
        # torch's fused CPU kernel needs q, k and v of equal width. Zero padding changes nothing.
        q, k, wide = (F.pad(x, (0, max(n, 0))) for x, n in ((q, -spare), (k, -spare), (v, spare)))
        return attend(q, k, wide, plan, bias, scale, dropout)[..., : v.shape[-1]]
    if q.dtype == torch.bfloat16 and q.is_cpu:
        # torch's float32 kernel is as fast at worst, copies included, and ten times at best.
        with torch.autocast("cpu", enabled=False):
            return attend(q.float(), k.float(), v.float(), plan, bias, scale, dropout).bfloat16()
    term = filled = None
    if plan.needs_mask or bias:
        term = mask = plan.derive(q.dtype, lambda: additive_mask(plan.mask, q.dtype))
        filled = plan.derive("filled", lambda: rows_with_keys(plan.mask))
    if bias:
        term = bias.shared(
            plan, lambda: bias(plan.queries.as_queries(), plan.keys.as_keys()).to(q.dtype) + mask
        )
    # `is_causal` aligns the triangle top-left, which is right only when no key is cached.
    is_causal = term is None and plan.causal and q.shape[2] > 1
    out = F.scaled_dot_product_attention(
        q, k, v, term, dropout, is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out if filled is None else out * filled
