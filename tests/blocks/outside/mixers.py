"""Mixers that keep no cache, or were not written for tzoo."""

from typing import Literal

import torch
from einops import rearrange
from torch import nn
from torch.nn import functional as F

from tzoo.blocks.feedforward import FeedForward
from tzoo.blocks.mixer import Mixer
from tzoo.blocks.plain import as_feedforward, as_mixer


class PlainAttention(nn.Module):
    """Dense attention, with the built-in one's names and with its maps in an awkward order."""

    def __init__(self, dim, heads, causal):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.output = nn.Linear(dim, dim)
        self.q, self.k, self.v = (nn.Linear(dim, dim) for _ in range(3))

    def forward(self, x):
        maps = self.q, self.k, self.v
        q, k, v = (rearrange(it(x), "b n (h d) -> b h n d", h=self.heads) for it in maps)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.output(rearrange(heads, "b h n d -> b n (h d)"))


class Wrapped(Mixer):
    subquadratic = property(lambda self: False)
    module: Literal["gru", "attention"] = "gru"

    def build(self, stack):
        if self.module == "gru":
            return as_mixer(nn.GRU(stack.dim, stack.dim), stack)
        causal = stack.causal
        return as_mixer(PlainAttention(stack.dim, stack.heads, causal), stack)


class WrappedFeedForward(FeedForward):
    def build(self, stack):
        return as_feedforward(nn.GRU(stack.dim, stack.dim, batch_first=True), stack)


class Cacheless(Mixer):
    """Reads the context, rotation and the layer's index included, but not its cache."""

    subquadratic = property(lambda self: False)

    def build(self, stack):
        return OneHead(stack)


class OneHead(nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.keys = nn.Linear(stack.dim, stack.head_width)
        self.output = nn.Linear(stack.dim, stack.dim)

    def forward(self, x, context):
        k, segment = context.rotate(self.keys(x)[:, None]), context.tokens.segment
        sees = segment[..., None] == segment[..., None, :]
        scores = (k @ k.mT).where(sees.tril() if context.causal else sees, -torch.inf)
        return self.output(scores.softmax(-1)[:, 0] @ x) / (1 + context.layer)


class Undeclared(FeedForward):
    """Does not say whether it treats each token alone."""

    shift: bool = False

    def build(self, stack):
        return Shifted(stack.dim, self.shift)


class Shifted(nn.Module):
    def __init__(self, dim, shift):
        super().__init__()
        self.map, self.shift = nn.Linear(dim, dim), shift

    def forward(self, x, context):
        return self.map(x + self.shift * F.pad(x, (0, 0, 1, -1)))
