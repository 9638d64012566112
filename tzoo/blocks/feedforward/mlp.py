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
        return MlpModule(self, stack, self.hidden or 4 * stack.dim, gated=False)


class Gated(Mlp):
    """One projection, activated, multiplies another (Shazeer, 2020)."""

    hidden: InnerWidth | None = None
    """The inner width; if unset, about 8/3 x dim, which matches the size of `mlp`."""
    activation: Activation = "silu"
    """Applied to the gate: `silu` makes SwiGLU and `gelu` GEGLU."""

    def build(self, stack: LayerOptions) -> nn.Module:
        return MlpModule(self, stack, self.hidden or 8 * max(round(stack.dim / 3), 1), gated=True)


class MlpModule(nn.Module):
    tokenwise = True

    def __init__(self, options: Mlp, stack: LayerOptions, hidden: int, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        self.activation = ACTIVATIONS[options.activation]
        self.up = Linear(stack.dim, [hidden] * (1 + gated), stack.bias)  # gate rows first
        self.dropout = Dropout(options.dropout)
        self.down = Linear(hidden, stack.dim, stack.bias, ends_branch=True)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.gated:
            gate, value = self.up(x).chunk(2, -1)
            return self.down(self.dropout(self.activation(gate) * value))
        return self.down(self.dropout(self.activation(self.up(x))))
