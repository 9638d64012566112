"""From pixels to a grid of patch vectors."""

from tzoo.blocks.stems.backbone import Backbone
from tzoo.blocks.stems.base import Stem
from tzoo.blocks.stems.conv import Conv
from tzoo.blocks.stems.patch import Patch

__all__ = ["Backbone", "Conv", "Patch", "Stem"]
