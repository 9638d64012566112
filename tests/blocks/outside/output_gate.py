from einops import rearrange
from torch import nn

from tzoo.blocks.modifiers import Modifier


class OutputGate(Modifier):
    """A sigmoid of the input scales each head's output (Qiu et al., 2025)."""

    points = ("heads",)

    def build(self, stack, point):
        return Gate(stack)


class Gate(nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.gate = nn.Linear(stack.dim, stack.heads * stack.value_width, bias=False)

    def forward(self, heads, x, context):
        return heads * rearrange(self.gate(x), "b n (h d) -> b h n d", h=heads.shape[1]).sigmoid()
