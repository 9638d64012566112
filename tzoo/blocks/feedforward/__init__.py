"""What each token does alone, between rounds of attention."""

from tzoo.blocks.feedforward.base import FeedForward
from tzoo.blocks.feedforward.mlp import Mlp

__all__ = ["FeedForward", "Mlp"]
