from typing import ClassVar

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.linear import Linear
from tzoo.blocks.options import StackOptions
from tzoo.ops.attention import reference


class AttentionPooling(nn.Module):
    """A trained query attends to all tokens, and a residual MLP follows (Zhai et al., 2022)."""

    roles: ClassVar[dict[str, str]] = {"*": "hidden", "query.*": "embedding"}

    def __init__(self, stack: StackOptions) -> None:
        super().__init__()
        self.width, inner = stack.head_width, stack.heads * stack.head_width
        self.query = nn.Embedding(1, inner)
        self.key_value = Linear(stack.dim, [inner, inner], stack.bias)
        self.output = Linear(inner, stack.dim, stack.bias)
        self.norm = stack.norm.build(stack.dim, stack.bias)
        self.up = Linear(stack.dim, 4 * stack.dim, stack.bias)
        self.down = Linear(4 * stack.dim, stack.dim, stack.bias)

    def forward(self, hidden: Tensor, real: Tensor) -> Tensor:
        """From (batch, length, dim) to (batch, dim), over the tokens that are `real`."""
        k, v = rearrange(self.key_value(hidden), "b n (s h d) -> s b h n d", s=2, d=self.width)
        q = self.query.weight.view(-1, 1, self.width)
        scores = (q @ k.mT * self.width**-0.5).masked_fill(~real[:, None, None], -torch.inf)
        x = self.output((reference.weights(scores) @ v).flatten(1)).to(hidden.dtype)
        return x + self.down(F.gelu(self.up(self.norm(x))))
