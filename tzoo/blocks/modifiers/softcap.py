from typing import ClassVar

from pydantic import PositiveFloat
from torch import Tensor, nn

from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.modifiers.base import Modifier
from tzoo.ops.activations import soft_cap
from tzoo.ops.tokens import Tokens


class Softcap(Modifier):
    """Bounds the attention scores smoothly, as `cap * tanh(scores / cap)` (Gemma Team, 2024)."""

    points: ClassVar[tuple[str, ...]] = ("scores",)

    cap: PositiveFloat = 50.0
    """The scores, with any position bias, stay between -cap and cap."""

    def build(self, stack: LayerOptions, point: str) -> nn.Module:
        return CappedScores(self.cap)


class CappedScores(nn.Module):
    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = cap

    def forward(self, scores: Tensor, q: Tokens, k: Tokens, head: Tensor) -> Tensor:
        return soft_cap(scores, self.cap)
