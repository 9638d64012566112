"""From pixels to a grid of patch vectors."""

from tzoo.blocks.stems.base import Stem

__all__ = ["Stem"]
