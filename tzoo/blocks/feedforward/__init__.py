"""What each token does alone, between rounds of attention."""

from tzoo.blocks.feedforward.base import FeedForward
from tzoo.blocks.feedforward.mlp import Gated, Mlp

__all__ = ["FeedForward", "Gated", "Mlp"]
