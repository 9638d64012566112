import torch
from pydantic import PositiveInt
from torch import nn

from tzoo.blocks.modifiers import Modifier


class CausalConv(Modifier):
    """Adds a depthwise convolution of the last few tokens to each branch's input."""

    points = ("attention_input", "feedforward_input")
    size: PositiveInt = 4

    def build(self, stack, point):
        return Convolution(self.size, stack.dim)


class Convolution(nn.Module):
    def __init__(self, size, dim):
        super().__init__()
        self.taps = nn.Parameter(torch.randn(size, dim) / size)

    def forward(self, x, context):
        return x + (context.recent(x, len(self.taps), self) * self.taps).sum(2)
