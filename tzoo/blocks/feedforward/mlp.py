from collections.abc import Callable
from functools import partial

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from tzoo.blocks.activations import ACTIVATIONS, Activation
from tzoo.blocks.context import Context
from tzoo.blocks.dropout import Dropout
from tzoo.blocks.feedforward.base import FeedForward
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.limits import InnerWidth
from tzoo.blocks.linear import Linear
from tzoo.core.options import Probability


class Mlp(FeedForward):
    """Two linear maps around an activation (Vaswani et al., 2017)."""

    hidden: InnerWidth | None = None
    """The inner width; 4 x dim if unset."""
    activation: Activation = "gelu"
    """Applied to the inner values."""
    dropout: Probability = 0.0
    """Dropout on the inner values."""

    def build(self, stack: LayerOptions) -> nn.Module:
        return MlpModule(
            stack, [self.hidden or 4 * stack.dim], ACTIVATIONS[self.activation], self.dropout
        )


class Gated(Mlp):
    """One projection, activated, multiplies another (Shazeer, 2020)."""

    hidden: InnerWidth | None = None
    """The inner width; if unset, about 8/3 x dim, which matches the size of `mlp`."""
    activation: Activation = "silu"
    """Applied to the gate: `silu` makes SwiGLU and `gelu` GEGLU."""

    def build(self, stack: LayerOptions) -> nn.Module:
        gate = partial(_gate, ACTIVATIONS[self.activation])
        return MlpModule(stack, _gated_widths(self.hidden, stack), gate, self.dropout)


class ClampedGated(FeedForward):
    """SwiGLU with both projections clamped, and 1 added to the linear one (OpenAI, 2025)."""

    hidden: InnerWidth | None = None
    """The inner width; about 8/3 x dim if unset."""
    limit: PositiveFloat = 7.0
    """The greatest value of the gate, and the greatest size of the other projection."""
    alpha: PositiveFloat = 1.702
    """The gate `g` becomes `g * sigmoid(alpha * g)`."""

    def build(self, stack: LayerOptions) -> nn.Module:
        gate = partial(_clamped_gate, self.limit, self.alpha)
        return MlpModule(stack, _gated_widths(self.hidden, stack), gate)


class MlpModule(nn.Module):
    tokenwise = True
    groupable = True
    """It is `down(inner(up(x)))` with no weight in `inner`, so experts can share their products."""

    def __init__(
        self,
        stack: LayerOptions,
        widths: list[int],
        activation: Callable[[Tensor], Tensor],
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.up = Linear(stack.dim, widths, stack.bias)  # gate rows first
        self.dropout = Dropout(dropout)
        self.down = Linear(widths[0], stack.dim, stack.bias, ends_branch=True)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.down(self.inner(self.up(x)))

    def inner(self, x: Tensor) -> Tensor:
        return self.dropout(self.activation(x))


def _gated_widths(hidden: int | None, stack: LayerOptions) -> list[int]:
    return [hidden or 8 * max(round(stack.dim / 3), 1)] * 2


def _gate(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return activation(gate) * value


def _clamped_gate(limit: float, alpha: float, x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (value.clamp(-limit, limit) + 1)
