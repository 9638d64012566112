"""Small changes at named points of a layer, which combine with any other part."""

from tzoo.blocks.modifiers.base import Modifier

__all__ = ["Modifier"]
