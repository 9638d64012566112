from einops import rearrange
from torch import Tensor, nn

from tzoo.blocks.linear import Linear
from tzoo.blocks.stems.base import Stem


class Patch(Stem):
    """A linear map of each patch (Dosovitskiy et al., 2021)."""

    bias: bool = True
    """The map has a bias."""

    def build(self, channels: int, patch_size: int, dim: int) -> nn.Module:
        return PatchProjection(channels, patch_size, dim, self.bias)


class PatchProjection(nn.Module):
    def __init__(self, channels: int, patch_size: int, dim: int, bias: bool) -> None:
        super().__init__()
        self.size = patch_size
        self.projection = Linear(channels * patch_size**2, dim, bias)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = rearrange(pixels, "b c (h y) (w x) -> b (h w) (c y x)", y=self.size, x=self.size)
        return self.projection(patches)
