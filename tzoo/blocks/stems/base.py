from abc import ABC, abstractmethod
from typing import ClassVar

from einops import rearrange
from torch import Tensor, nn

from tzoo.blocks.linear import Linear
from tzoo.core.options import Part


class Stem(Part, ABC):
    kind: ClassVar[str] = "stem"
    adapter: ClassVar[str | None] = "tzoo.blocks.plain_parts:PlainStem"

    @abstractmethod
    def build(self, channels: int, patch_size: int, dim: int) -> nn.Module:
        """A module from (batch, channels, height, width) to (batch, patches, dim), row by row."""

    def conflict(self, channels: int, patch_size: int) -> str | None:
        """Why it cannot make such patches, if so. The config is then refused."""
        return None


class FeatureProjection(nn.Module):
    """A linear map of each place in a convolutional network's output."""

    def __init__(self, features: nn.Module, channels: int, dim: int) -> None:
        super().__init__()
        self.features = features
        self.projection = Linear(channels, dim)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projection(rearrange(self.features(pixels), "b c h w -> b (h w) c"))
