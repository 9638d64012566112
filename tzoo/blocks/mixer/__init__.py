"""What the option `attention` names: any way for tokens to exchange information."""

from tzoo.blocks.mixer.base import Mixer

__all__ = ["Mixer"]
