from typing import ClassVar

import torch
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.feedforward.base import FeedForward
from tzoo.blocks.layer_options import LayerOptions


class NoFeedForward(FeedForward):
    """The layer is its mixer alone, as in Mamba (Gu and Dao, 2023)."""

    absent: ClassVar[bool] = True

    def build(self, stack: LayerOptions) -> nn.Module:
        return Nothing()


class Nothing(nn.Module):
    tokenwise = True

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return torch.zeros_like(x)
