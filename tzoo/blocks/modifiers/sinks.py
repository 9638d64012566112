from typing import ClassVar

import torch
from torch import Tensor, nn

from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.modifiers.base import Modifier


class Sinks(Modifier):
    """A trained score joins each head's softmax, and has no value (OpenAI, 2025).

    The weights of the keys then sum to less than 1, so a head can attend to nothing.
    """

    points: ClassVar[tuple[str, ...]] = ("sinks",)

    def build(self, stack: LayerOptions, point: str) -> nn.Module:
        return SinkScores(stack.heads)


class SinkScores(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(heads))

    def forward(self) -> Tensor:
        return self.logits
