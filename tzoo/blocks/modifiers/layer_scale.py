from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.modifiers.base import BRANCHES, Modifier


class LayerScale(Modifier):
    """A trained factor for each channel of what a branch adds (Touvron et al., 2021)."""

    points: ClassVar[tuple[str, ...]] = tuple(f"{branch}_output" for branch in BRANCHES)

    initial: NonNegativeFloat = 0.1
    """Where the factors start. The paper takes 0.1 up to 18 layers, and 1e-5 at 24."""

    def build(self, stack: LayerOptions, point: str) -> nn.Module:
        return ChannelScale(stack.dim, self.initial)


class ChannelScale(nn.Module):
    tokenwise = True

    def __init__(self, dim: int, initial: float) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((dim,), initial))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return x * self.scale
