"""How attention makes its queries, keys and values, and what it caches of them."""

from tzoo.blocks.projections.base import Projection

__all__ = ["Projection"]
