"""How weights start."""

from tzoo.blocks.initialization.base import Init
from tzoo.blocks.initialization.fan_in import FanIn
from tzoo.blocks.initialization.normal import Normal
from tzoo.blocks.initialization.xavier import Xavier

__all__ = ["FanIn", "Init", "Normal", "Xavier"]
