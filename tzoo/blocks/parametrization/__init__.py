"""How first values, learning rates and multipliers follow a model's size."""

from tzoo.blocks.parametrization.base import Parametrization
from tzoo.blocks.parametrization.mup import MuP

__all__ = ["MuP", "Parametrization"]
