"""Activations with a gradient of their own."""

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


def squared_relu(x: Tensor) -> Tensor:
    return _SquaredRelu.apply(x) if takes_custom_gradient(x) else x.relu().square()
