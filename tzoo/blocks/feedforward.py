"""What each token does alone, between rounds of attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.dropout import Dropout
from tzoo.blocks.limits import InnerWidth
from tzoo.blocks.linear import Linear
from tzoo.core.options import Part, Probability
from tzoo.ops.gradients import written_out

if TYPE_CHECKING:
    from tzoo.blocks.context import Context
    from tzoo.blocks.options import StackOptions

Activation = Literal["relu", "gelu", "gelu_tanh", "quick_gelu", "squared_relu", "silu", "tanh"]


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


class _SquaredRelu(torch.autograd.Function):
    """With half the passes over memory that autograd would make of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.relu().square_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        positive = ctx.saved_tensors[0].relu()
        return (positive * gradient if torch.is_grad_enabled() else positive.mul_(gradient)).mul_(2)


def _squared_relu(x: Tensor) -> Tensor:
    return _SquaredRelu.apply(x) if written_out(x) else x.relu().square()


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "squared_relu": _squared_relu,
    "silu": F.silu,
    "tanh": torch.tanh,
}


class FeedForward(Part, ABC):
    kind: ClassVar[str] = "feedforward"

    @property
    def couples_batch(self) -> bool:
        """Whether it adds an auxiliary loss that is computed over the whole batch."""
        return False

    @abstractmethod
    def build(self, stack: "StackOptions") -> nn.Module:
        """A module called with `(x, context)`, from (..., dim) to (..., dim).

        If its class sets `tokenwise = True`, it is called only on the tokens that are needed.
        """


class Mlp(FeedForward):
    """Two linear maps around an activation (Vaswani et al., 2017)."""

    hidden: InnerWidth | None = None
    """The inner width; 4 x dim if unset."""
    activation: Activation = "gelu"
    """Applied to the inner values."""
    dropout: Probability = 0.0
    """Dropout on the inner values."""

    def build(self, stack: "StackOptions") -> nn.Module:
        return TwoLayers(self, stack, self.hidden or 4 * stack.dim, gated=False)


class Gated(Mlp):
    """One projection, activated, multiplies another (Shazeer, 2020)."""

    hidden: InnerWidth | None = None
    """The inner width; if unset, about 8/3 x dim, which matches the size of `mlp`."""
    activation: Activation = "silu"
    """Applied to the gate: `silu` makes SwiGLU and `gelu` GEGLU."""

    def build(self, stack: "StackOptions") -> nn.Module:
        return TwoLayers(self, stack, self.hidden or 8 * max(round(stack.dim / 3), 1), gated=True)


class TwoLayers(nn.Module):
    tokenwise = True

    def __init__(self, options: Mlp, stack: "StackOptions", hidden: int, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        self.activation = ACTIVATIONS[options.activation]
        self.up = Linear(stack.dim, [hidden] * (1 + gated), stack.bias)  # gate rows first
        self.dropout = Dropout(options.dropout)
        self.down = Linear(hidden, stack.dim, stack.bias, ends_branch=True)

    def forward(self, x: Tensor, context: "Context") -> Tensor:
        if self.gated:
            gate, value = self.up(x).chunk(2, -1)
            return self.down(self.dropout(self.activation(gate) * value))
        return self.down(self.dropout(self.activation(self.up(x))))
