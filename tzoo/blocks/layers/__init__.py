"""What the option `block` names: how a layer's branches meet the residual stream."""

from tzoo.blocks.layers.base import Block, Layer
from tzoo.blocks.layers.standard import StandardBlock

__all__ = ["Block", "Layer", "StandardBlock"]
