from pydantic import PositiveFloat
from torch import nn

from tzoo.blocks.modifiers import Modifier


class SoftCap(Modifier):
    """Squeezes the attention scores into (-cap, cap) (Gemma Team, 2024)."""

    points = ("scores",)
    cap: PositiveFloat = 50.0

    def build(self, stack, point):
        return Capped(self.cap)


class Capped(nn.Module):
    def __init__(self, cap):
        super().__init__()
        self.cap = cap

    def forward(self, scores, q, k, head):
        return self.cap * (scores / self.cap).tanh()
