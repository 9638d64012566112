from typing import ClassVar, Literal

from einops import rearrange
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.linear import Linear
from tzoo.blocks.modifiers.base import Modifier


class OutputGate(Modifier):
    """A sigmoid of the attention's input scales each head's output (Qiu et al., 2025)."""

    points: ClassVar[tuple[str, ...]] = ("heads",)

    per: Literal["channel", "head"] = "channel"
    """One gate for each channel of a head, or one for the whole head."""

    def build(self, stack: LayerOptions, point: str) -> nn.Module:
        return Gate(stack, stack.value_width if self.per == "channel" else 1)


class Gate(nn.Module):
    def __init__(self, stack: LayerOptions, width: int) -> None:
        super().__init__()
        self.width = width
        self.gate = Linear(stack.dim, stack.heads * width, stack.bias)

    def forward(self, heads: Tensor, x: Tensor, context: Context) -> Tensor:
        gates = context.tokenwise(self.gate, x).sigmoid()
        return heads * rearrange(gates, "b n (h d) -> b h n d", d=self.width)
