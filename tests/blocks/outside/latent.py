from einops import rearrange
from pydantic import PositiveInt
from torch import nn

from tzoo.blocks.projections import Projection


class Latent(Projection):
    """Keys and values are made from one narrow vector, which is all that the cache holds."""

    compresses = True
    rank: PositiveInt = 6
    values: PositiveInt = 5

    def value_width(self, stack):
        return self.values

    def build(self, stack):
        return LowRank(stack, self.rank)


class LowRank(nn.Module):
    def __init__(self, stack, rank):
        super().__init__()
        self.widths = stack.head_width, stack.value_width
        self.query = nn.Linear(stack.dim, stack.heads * stack.head_width)
        self.down = nn.Linear(stack.dim, rank)
        self.up = nn.Linear(rank, stack.key_heads * sum(self.widths), bias=False)

    def project(self, x, context):
        q = rearrange(self.query(x), "b n (h d) -> b h n d", d=self.widths[0])
        return q, self.down(x)[:, None]

    def expand(self, latent):
        both = rearrange(self.up(latent), "b 1 n (h d) -> b h n d", d=sum(self.widths))
        return both.split(self.widths, -1)
