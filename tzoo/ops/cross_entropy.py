"""The output layer fused with its loss, a chunk of rows at a time, never holding all logits."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.ops import onednn
from tzoo.ops.activations import soft_cap
from tzoo.ops.compiling import Compiler
from tzoo.ops.hardware import compute_dtype
from tzoo.ops.int8 import Int8Weight
from tzoo.ops.linear import linear

_SAFE_EXPONENT = 50  # of the 87 that float32 allows, which leaves room for products and sums
_FLOAT16_SUM = 2**15  # half of float16's largest number
_ALIGNMENT = 64  # a GPU's matrix units slow down severalfold on a vocabulary such as 50,257


def summed_loss(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    smoothing: float,
    compiler: Compiler | None = None,
    cap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`F.cross_entropy(F.linear(features, weight, bias), targets, reduction="sum")`.

    The logits are bounded by any `cap`. The gradient also has that of `z_loss * logsumexp ** 2`
    for each row, but the value does not, so that runs with and without it can be compared.
    """
    if isinstance(weight, Int8Weight):  # it is never trained, so there is no gradient to fuse
        rows = chunk_rows(weight)
        loss = partial(F.cross_entropy, reduction="sum", label_smoothing=smoothing)
        pairs = zip(features.split(rows), targets.split(rows), strict=True)
        return sum(loss(_logits(chunk, weight, bias, cap), wanted) for chunk, wanted in pairs)
    dtype = compute_dtype(features)
    with torch.autocast(features.device.type, enabled=False):
        how = _Objective(1 - smoothing, cap, z_loss), compiler, torch.is_grad_enabled()
        total = _Fused.apply(features.to(dtype), weight, bias, targets, *how)
        if cap or not smoothing:
            return total
        # Smoothing adds each row's mean logit, which without a cap is linear and needs no logits.
        means = features.sum(0, dtype=total.dtype) @ weight.mean(0, dtype=total.dtype)
        if bias is not None:
            means = means + len(features) * bias.mean(dtype=total.dtype)
        return total - smoothing * means


def plain_loss(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    smoothing: float,
    cap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`summed_loss` from all logits at once, for a traced graph. It skips negative targets."""
    logits = _logits(features, weight, bias, cap)
    losses = F.cross_entropy(
        logits, targets.clamp(min=0), reduction="none", label_smoothing=smoothing
    )
    if z_loss:
        penalty = z_loss * logits.logsumexp(-1).square()
        losses = losses + (penalty - penalty.detach())
    return losses.where(targets >= 0, 0).sum()


def scores(
    features: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's loss and most likely class."""
    losses, predictions = [], []
    rows = chunk_rows(weight)
    for chunk, wanted in zip(features.split(rows), targets.split(rows), strict=True):
        logits = _logits(chunk, weight, bias, cap)
        losses.append(F.cross_entropy(logits, wanted, reduction="none"))
        predictions.append(logits.max(-1).indices)
    return torch.cat(losses), torch.cat(predictions)


def _logits(features: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None) -> Tensor:
    logits = linear(features, weight, bias)
    return soft_cap(logits.to(torch.promote_types(logits.dtype, torch.float32)), cap)


def chunk_rows(weight: Tensor) -> int:
    """Rows per chunk: few enough that logits fit in cache, enough to amortize reading weights."""
    logits = 2**22 if weight.device.type == "cpu" else 2**28
    return max(logits // len(weight), 512)


class _Objective(NamedTuple):
    share: float
    """The target's share of the wanted distribution: 1 without label smoothing."""
    cap: float | None
    z_loss: float


class _ChunkLoss(NamedTuple):
    """The sum over rows of `logsumexp - share * the target's logit`, and its gradient."""

    loss: Tensor
    gradient: Tensor
    scale: Tensor
    """What each row of the gradient is still to be multiplied by."""


def _chunk_loss(logits: Tensor, target: Tensor, classes: int, objective: _Objective) -> _ChunkLoss:
    """The columns of `logits` past `classes` are padding."""
    share, cap, z_loss = objective
    column = torch.arange(logits.shape[1], device=logits.device)
    wide = soft_cap(logits.to(torch.promote_types(logits.dtype, torch.float32)), cap)
    real = wide.where(column < classes, -torch.inf)
    log_total = real.logsumexp(-1, keepdim=True)
    wanted = share * (column == target).to(wide.dtype)
    loss = (log_total - share * wide.gather(1, target)).sum()
    if cap and share < 1:
        wanted = wanted + (1 - share) / classes * (column < classes).to(wide.dtype)
        loss = loss - (1 - share) / classes * wide[:, :classes].sum()
    gradient = (real - log_total).exp() * (1 + 2 * z_loss * log_total) - wanted
    if cap:
        gradient = gradient * (1 - (wide / cap).square())
    return _ChunkLoss(loss, gradient.to(logits.dtype), logits.new_ones(len(logits), 1))


def _chunk_loss_in_place(
    logits: Tensor, target: Tensor, classes: int, objective: _Objective, shifted: bool
) -> _ChunkLoss | None:
    """Computes the loss in two passes over the logits, or four if `shifted` by their maximum.

    bfloat16 has the range of float32, so usual logits need no shift. It returns None if these
    logits do need one.
    """
    share, cap, z_loss = objective
    wide = torch.promote_types(logits.dtype, torch.float32)
    if cap:
        slopes = logits.div_(cap).tanh_().square().neg_().add_(1)
        logits.mul_(cap)
    logits[:, classes:] = -torch.inf
    places = torch.arange(len(logits), device=logits.device)[:, None], target
    own, top = logits.gather(1, target).to(wide), logits.amax(-1, keepdim=True) if shifted else 0
    (logits.sub_(top) if shifted else logits).exp_()
    # p - 1 at the target is minus the sum of the others, which stays exact as p nears 1.
    logits[places] = logits.new_zeros(())  # `scatter_` would copy them all to float32 and back
    # A z-loss moves this sum by less than a step of 16 bits, so it must not be rounded before.
    others = logits.sum(-1, keepdim=True, dtype=wide if z_loss else None).to(wide)
    total = others + (own - top).exp()
    log_total = total.log()
    if not (shifted or log_total.abs().max() < _SAFE_EXPONENT):
        return None
    growth: Tensor | float = 1.0
    if z_loss:  # it multiplies each probability by a factor that 16 bits would round to 1
        growth = 1 + 2 * z_loss * (log_total + top)
        growth = growth.where(growth != 0, 1e-9)
    logits[places] = ((1 - share / growth) * total - others).to(logits.dtype)
    gradient = logits.mul_(slopes) if cap else logits
    return _ChunkLoss((log_total + (top - share * own)).sum(), gradient, growth / total)


def _add_product(total: Tensor, d_logits: Tensor, inputs: Tensor) -> None:
    """Adds `d_logits.T @ inputs` to the wider `total`."""
    if inputs.dtype != torch.float16:
        _add_in_parts(total, onednn.weight_gradient(d_logits, inputs))
        return
    # A sum over thousands of rows can pass 65,504, whatever the loss scale is. No entry of
    # `d_logits` exceeds 1, so shrinking each column by its absolute sum bounds the product.
    bound = inputs.abs().sum(0, dtype=total.dtype) / _FLOAT16_SUM
    units = bound.clamp(min=1).log2().ceil().exp2()  # powers of two divide without rounding
    total.addcmul_(d_logits.T @ (inputs / units).half(), units)


def _add_in_parts(total: Tensor, narrower: Tensor) -> None:
    """Adds in chunks, since a CPU upcasts a whole operand first and a chunk fits in cache."""
    rows = max(2**18 // total.shape[1], 1) if total.is_cpu else len(total)
    for place, piece in zip(total.split(rows), narrower.split(rows), strict=True):
        place += piece


class _Fused(torch.autograd.Function):
    """Gradients are made in the forward pass, while each chunk's probabilities are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        objective: _Objective,
        compiler: Compiler | None,
        wanted: bool,
    ) -> Tensor:
        dtype, wide = features.dtype, torch.promote_types(features.dtype, torch.float32)
        needs = [wanted and needed for needed in ctx.needs_input_grad[:3]]
        classes, rows = len(weight), chunk_rows(weight)
        weight[:, 0].index_select(0, targets)  # checks the targets' range without a GPU sync
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        if dtype.itemsize == 2 and (extra := -classes % _ALIGNMENT):
            weight = F.pad(weight, (0, 0, 0, extra))
            bias = None if bias is None else F.pad(bias, (0, extra))
        d_features = torch.empty_like(features) if needs[0] else None
        d_weight = weight.new_zeros(weight.shape, dtype=wide) if needs[1] else None
        d_bias = weight.new_zeros(len(weight), dtype=wide) if needs[2] else None
        loss = features.new_zeros((), dtype=wide)
        shifted = not features.is_cpu  # a GPU would have to wait for the check

        def loss_of(chunk: Tensor, target: Tensor) -> _ChunkLoss | None:
            given = linear(chunk, weight, bias), target, classes, objective
            if compiler and not compiler.failed:
                return compiler(_chunk_loss, *given)
            # float16 would overflow the in-place sums, which also lack the mean of capped logits.
            if dtype == torch.float16 or (objective.cap and objective.share < 1):
                return _chunk_loss(*given)
            return _chunk_loss_in_place(*given, shifted)

        for start in range(0, len(features), rows):
            chunk, target = features[start : start + rows], targets[start : start + rows, None]
            while (part := loss_of(chunk, target)) is None:
                shifted = True
            loss += part.loss
            scale = part.scale
            if d_features is not None:
                d_features[start : start + rows] = linear(part.gradient, weight.T) * scale
            if d_weight is not None:
                _add_product(d_weight, part.gradient, (chunk * scale).to(dtype))
            if d_bias is not None:
                _add_product(d_bias[:, None], part.gradient, scale.to(dtype))
            del part  # so that the next chunk can take its place
        d_weight, d_bias = (d if d is None else d[:classes] for d in (d_weight, d_bias))
        ctx.save_for_backward(d_features, d_weight, d_bias)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if d is None else d * d_loss for d in ctx.saved_tensors)
        return *gradients, None, None, None, None
