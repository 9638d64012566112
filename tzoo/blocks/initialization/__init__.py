"""How weights start."""

from tzoo.blocks.initialization.base import Init
from tzoo.blocks.initialization.normal import Normal

__all__ = ["Init", "Normal"]
