"""Activations that torch lacks."""

from typing import Any

import torch
from torch import Tensor

from tzoo.ops.gradients import takes_custom_gradient


class _SquaredRelu(torch.autograd.Function):
    """Makes half as many passes over memory as autograd would."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.relu().square_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        positive = ctx.saved_tensors[0].relu()
        return (positive * gradient if torch.is_grad_enabled() else positive.mul_(gradient)).mul_(2)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Bounds `x` smoothly between -cap and cap, if there is a cap."""
    return x if cap is None else cap * (x / cap).tanh()


def squared_relu(x: Tensor) -> Tensor:
    return _SquaredRelu.apply(x) if takes_custom_gradient(x) else x.relu().square()
