"""Rotates queries and keys by angles: value i of a head is paired with value i + pairs."""

from typing import Any

import torch
from torch import Tensor

from tzoo.ops.gradients import takes_custom_gradient


class Rotation:
    def __init__(self, angles: Tensor, dtype: torch.dtype, gain: float = 1.0) -> None:
        """`angles` are (batch or 1, 1, length, pairs). `gain` multiplies the values that rotate."""
        # Token by token, as the projection leaves the heads: no transposing copy is then needed.
        cos, sin = ((gain * it).transpose(1, 2).to(dtype) for it in (angles.cos(), angles.sin()))
        self.cos, self.sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def __call__(self, heads: Tensor) -> Tensor:
        """Takes and gives (batch, heads, length, width). Values beyond the pairs stay."""
        x, width = heads.transpose(1, 2), self.cos.shape[-1]
        rotate = (
            _Rotate.apply if takes_custom_gradient(x) and not self.cos.requires_grad else _rotated
        )
        if width == x.shape[-1]:
            return rotate(x, self.cos, self.sin, 1).transpose(1, 2)
        rotated = rotate(x[..., :width], self.cos, self.sin, 1)
        return torch.cat([rotated, x[..., width:]], -1).transpose(1, 2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    first, second = x.chunk(2, -1)
    partners = torch.cat([second, first], -1)
    return (x * cos).addcmul_(partners, sin, value=direction)


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the rotation back, which takes fewer passes than autograd's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        ctx.back = cos, sin, -direction
        return _rotated(x, cos, sin, direction)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rotate.apply(gradient, *ctx.back), None, None, None
