"""Scales vectors to unit length, with a gradient of its own."""

from typing import Any

import torch
from torch import Tensor

from tzoo.ops.gradients import takes_custom_gradient


def normalize(x: Tensor, eps: float, length: float = 1.0) -> Tensor:
    """`length * x / sqrt(sum(x ** 2) + eps)`, over the last axis."""
    if takes_custom_gradient(x):
        return _Normalize.apply(x, eps, length)
    return x * (length * _inverse_norm(x, eps)).to(x.dtype)


def _inverse_norm(x: Tensor, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide).square().sum(-1, keepdim=True) + eps).rsqrt()


class _Normalize(torch.autograd.Function):
    """Makes a third as many passes over memory as autograd would, and keeps no wide copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float, length: float) -> Tensor:
        inverse = _inverse_norm(x, eps)
        ctx.save_for_backward(x, inverse)
        ctx.eps, ctx.length = eps, length
        return x * (length * inverse).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, inverse = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative must see how it depends on `x`
            inverse = _inverse_norm(x, ctx.eps)
        along = ((gradient * x).sum(-1, keepdim=True) * inverse.square()).to(x.dtype)
        across = torch.addcmul(gradient, x, along, value=-1)
        return across.mul_((ctx.length * inverse).to(x.dtype)), None, None
