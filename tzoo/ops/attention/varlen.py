"""Flash attention on each document of a padded or packed batch, with or without a window.

It calls the operator behind `torch.nn.attention.varlen.varlen_attn`. That function has no dropout,
passes no gradient to a sink, and may choose cuDNN, which plans anew for each batch.
"""

from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias, ScoreMod
from tzoo.ops.compiling import eagerly
from tzoo.ops.host import upload

_WIDEST_HEAD = 192  # wider ones have no backward pass on some cards
_PADDING_PIECE = 128  # one block of the kernel


class Sequences(NamedTuple):
    """The documents of all rows, one after the other. Padding forms short ones of its own."""

    borders: Tensor
    """Where each begins, and where the last ends."""
    longest: int
    real: Tensor | None
    """(batch, length, 1, 1), or None if there is no padding."""


def flash_takes(q: Tensor, v: Tensor) -> bool:
    """Whether torch has flash attention for this card, type and width."""
    if not (q.is_cuda and q.dtype in (torch.float16, torch.bfloat16)):
        return False
    fits = v.shape[-1] == q.shape[-1] <= _WIDEST_HEAD and q.shape[-1] % 8 == 0
    return fits and torch.cuda.get_device_properties(q.device).major >= 8


def refusal(q: Tensor, v: Tensor, plan: AttentionPlan, changes_scores: bool) -> str | None:
    """Why it cannot do this, if so."""
    if changes_scores:
        return "it takes no bias and no function of the scores"
    if not (flash_takes(q, q) and v.shape[-1] <= q.shape[-1]):
        return f"it needs an Ampere card or newer, and heads of up to {_WIDEST_HEAD} in 16 bits"
    if not plan.noted("varlen fits", lambda: _fits(plan)):
        return "it needs whole documents, and all keys or a plain window"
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
    assert plan.pattern is not None
    (batch, _, length, width), value_width = q.shape, v.shape[-1]
    borders, longest, real = prepare(q, plan, bias)
    band = -1 if plan.pattern.allows_all else plan.pattern.band(plan.causal)
    window = band, 0 if plan.causal else band  # -1 is no limit
    if value_width < width:
        v = F.pad(v, (0, width - value_width))
    q, k, v = (rearrange(x, "b h n d -> (b n) h d") for x in (q, k, v))
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    out = _Flash.apply(q, k, v, sinks, borders, longest, *window, scale, dropout)
    out = out.unflatten(0, (batch, length))[..., :value_width]
    return (out if real is None else out * real).transpose(1, 2)


def prepare(q: Tensor, plan: AttentionPlan, bias: Bias | None) -> Sequences:
    batch, _, length, _ = q.shape
    if plan.unpadded:  # such a plan serves batches of any size
        borders = torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=q.device)
        return Sequences(borders, length, None)
    return plan.derive("varlen", lambda: eagerly(_sequences, plan, batch))


def _fits(plan: AttentionPlan) -> bool:
    pattern, backends = plan.pattern, torch.backends.cuda
    if pattern is None or not plan.is_square or plan.kept is not None or pattern.reads_content:
        return False
    if plan.causal and pattern.lookahead(plan.queries.last(0)) is not None:
        return False
    is_band = pattern.band(plan.causal) is not None and "is_global" not in plan.keys.marks
    is_on = backends.is_flash_attention_available() and backends.flash_sdp_enabled()
    return is_on and (pattern.allows_all or is_band) and plan.contiguous


def _sequences(plan: AttentionPlan, batch: int) -> Sequences:
    device, segment = plan.keys.segment.device, plan.host.keys.segment[:, 0].expand(batch, -1)
    padding = segment == 0
    begins = F.pad(segment.diff() != 0, (1, 0), value=True)
    begins |= padding & (torch.arange(segment.shape[1]) % _PADDING_PIECE == 0)
    borders = F.pad(begins.flatten().nonzero()[:, 0], (0, 1), value=segment.numel())
    real = plan.keys.real[:, 0, :, None, None] if padding.any() else None
    return Sequences(upload(borders.int(), device), int(borders.diff().max()), real)


class _Flash(torch.autograd.Function):
    """Takes and gives (tokens, heads, width).

    The backward kernel rebuilds the weights from the log of their denominator. Given the output and
    the denominator with the sinks in them, it therefore gives the gradients with the sinks.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        borders: Tensor,
        longest: int,
        left: int,
        right: int,
        scale: float,
        dropout: float,
    ) -> Tensor:
        ctx.how = longest, longest, dropout, (left, right) == (-1, 0)
        ctx.options = {"scale": scale, "window_size_left": left, "window_size_right": right}
        out, lse, seed, offset, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, borders, borders, *ctx.how, False, **ctx.options
        )
        if sinks is not None:
            of_keys, lse = lse, torch.logaddexp(lse, sinks.float()[:, None])  # (heads, tokens)
            out = (out * (of_keys - lse).exp().T[..., None]).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse, sinks, borders, seed, offset)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks, borders, seed, offset = ctx.saved_tensors
        gradients = torch.ops.aten._flash_attention_backward(
            d_out, q, k, v, out, lse, borders, borders, *ctx.how, seed, offset, **ctx.options
        )
        d_sinks = None
        if sinks is not None:
            taken = (sinks.float()[:, None] - lse).exp()
            d_sinks = -(taken * (d_out.float() * out).sum(-1).T).sum(-1).to(sinks.dtype)
        return *gradients, d_sinks, *[None] * 6
