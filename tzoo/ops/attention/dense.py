"""torch's fused attention, with a full mask where one is needed."""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tzoo.ops import onednn_attention
from tzoo.ops.attention import reference, varlen
from tzoo.ops.attention.plan import AttentionPlan, additive_mask, rows_with_keys
from tzoo.ops.attention.scores import Bias, ScoreMod
from tzoo.ops.cpu_graphs import is_lowering

_WITHOUT_CUDNN = {
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
}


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
    if q.dtype != _precision(q) and not is_lowering():
        with torch.autocast("cpu", enabled=False):
            return attend(q.float(), k.float(), v.float(), plan, bias, scale, dropout).to(q.dtype)
    term, filled = prepare(q, plan, bias)
    if q.is_cuda and not (term is None and plan.steady):
        # cuDNN plans anew for each shape, and has given NaN gradients under masks.
        with sdpa_kernel(_other_backends()):
            out = _fused(q, k, v, term, plan, scale, dropout)
    else:
        out = _fused(q, k, v, term, plan, scale, dropout)
    return out if filled is None else out * filled


def prepare(
    q: Tensor, plan: AttentionPlan, bias: Bias | None
) -> tuple[Tensor | None, Tensor | None]:
    """What to add to the scores, and which queries see any key. All layers share both."""
    dtype, mask, filled = _precision(q), None, None
    if plan.needs_mask:
        mask, filled = plan.derive(("mask", dtype), lambda: _mask(plan.mask, dtype))
    elif bias and plan.causal:
        mask = plan.derive(("triangle", dtype), lambda: additive_mask(plan.mask, dtype))
    if not bias:
        return mask, filled

    def biased() -> Tensor:
        term = bias.of_all_pairs(plan).to(dtype)
        return term if mask is None else term + mask

    return bias.shared(plan, "dense", biased), filled


def _mask(allowed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A query without keys sees all of them, so that no kernel meets an empty row."""
    filled = rows_with_keys(allowed)
    return additive_mask(allowed if filled is None else allowed | ~filled, dtype), filled


def _precision(q: Tensor) -> torch.dtype:
    """A CPU's float32 kernel is as fast at worst, copies included, and ten times at best."""
    return torch.float32 if q.is_cpu and q.dtype == torch.bfloat16 else q.dtype


def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    term: Tensor | None,
    plan: AttentionPlan,
    scale: float,
    dropout: float,
) -> Tensor:
    batch, heads, queries, _ = q.shape
    group = heads // k.shape[1]
    if group > 1 and queries == 1:
        # The heads that share keys become the queries of one head, which reads the cache once.
        q = q.reshape(batch, -1, group, q.shape[-1])
        if term is not None and term.shape[1] > 1:
            term = term.reshape(term.shape[0], -1, group, term.shape[-1])
        out = F.scaled_dot_product_attention(q, k, v, term, dropout, scale=scale)
        return out.reshape(batch, heads, 1, -1)
    if group > 1 and q.is_cuda and not (term is None and varlen.flash_takes(q, v)):
        # Only flash attention takes grouped heads. For the others torch would form all scores.
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    # `is_causal` aligns the triangle top-left, which is right only when no key is cached.
    is_causal = term is None and plan.causal and plan.is_square
    if term is None and not dropout and onednn_attention.speeds_up(q, k):
        return onednn_attention.attend(q, k, v, is_causal, scale)
    return F.scaled_dot_product_attention(
        q, k, v, term, dropout, is_causal, scale=scale, enable_gqa=bool(group > 1)
    )


def _other_backends() -> list[SDPBackend]:
    """Those that the user has not turned off, which a compiled graph cannot ask."""
    if torch.compiler.is_compiling():
        return list(_WITHOUT_CUDNN)
    return [backend for backend, is_on in _WITHOUT_CUDNN.items() if is_on()] or [SDPBackend.MATH]
