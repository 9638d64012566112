from typing import ClassVar

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.limits import ImageSide
from tzoo.blocks.positions.base import Position, PositionEncoder
from tzoo.ops.tokens import Tokens


class Interpolated(Position):
    """A trained grid of vectors, stretched over an image of any size (Oquab et al., 2023)."""

    needs_grid: ClassVar[bool] = True

    grid: ImageSide = 16
    """The side of the grid. An image with other rows or columns gets a bicubic resampling."""

    def modules(self, encoder: PositionEncoder) -> dict[str, nn.Module]:
        return {"table": nn.Embedding(_leading(encoder) + self.grid**2, encoder.dim)}

    def offsets(self, tokens: Tokens, encoder: PositionEncoder) -> Tensor:
        first = _leading(encoder)
        rows = torch.arange(first + self.grid**2, device=tokens.position.device)
        table = encoder.get_submodule("table")(rows)
        table = table.to(torch.promote_types(table.dtype, torch.float32))
        # Each patch's centre, from -1 to 1. Unlike `interpolate`, this needs no size on the host.
        places = torch.stack([tokens[axis][0, 0, first:] for axis in ("column", "row")], -1)
        centres = (2 * places + 1).to(table.dtype) / (places.amax(0) + 1) - 1
        image = rearrange(table[first:], "(h w) d -> 1 d h w", h=self.grid)
        patches = F.grid_sample(image, centres[None, None], "bicubic", "border", False)
        return torch.cat([table[:first], rearrange(patches, "1 d 1 n -> n d")])[None, None]

    def resample(
        self, weight: Tensor, source: PositionEncoder, encoder: PositionEncoder
    ) -> Tensor | None:
        same = source.scheme == self
        return weight[-(_leading(encoder) + self.grid**2) :] if same else None


def _leading(encoder: PositionEncoder) -> int:
    """The tokens before the patches, each with a vector of its own."""
    assert encoder.grid
    return encoder.max_length - encoder.grid[0] * encoder.grid[1]
