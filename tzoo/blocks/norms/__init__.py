"""Normalization of each token."""

from tzoo.blocks.norms.base import Norm
from tzoo.blocks.norms.rms_norm import RmsNorm

__all__ = ["Norm", "RmsNorm"]
