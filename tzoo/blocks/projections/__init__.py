"""How attention makes its queries, keys and values, and what it caches of them."""

from tzoo.blocks.projections.base import Projection
from tzoo.blocks.projections.standard import StandardProjection

__all__ = ["Projection", "StandardProjection"]
