from typing import ClassVar, Literal

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.positions.base import Position, PositionEncoder
from tzoo.core.errors import TzooError
from tzoo.ops.tokens import Tokens, out_of_range


class Learned(Position):
    """A trained vector for each position (Gehring et al., 2017)."""

    bounded: ClassVar[bool] = True

    extend: Literal["interpolate", "repeat"] = "interpolate"
    """How a text's table grows when loaded with a larger `max_length`. `repeat` keeps the outputs
    at the old lengths."""

    def modules(self, encoder: PositionEncoder) -> dict[str, nn.Module]:
        return {"table": nn.Embedding(encoder.max_length, encoder.dim)}

    def offsets(self, tokens: Tokens, encoder: PositionEncoder) -> Tensor:
        complaint = "the input is longer than max_length"
        if (last := out_of_range(tokens.position, encoder.max_length, complaint)) is not None:
            raise TzooError(
                f"the input has {last + 1} tokens, but learned positions end at max_length = "
                f"{encoder.max_length}. Shorten it, or raise max_length."
            )
        return encoder.get_submodule("table")(tokens.position)

    def resample(
        self, weight: Tensor, source: PositionEncoder, encoder: PositionEncoder
    ) -> Tensor | None:
        if not isinstance(source.scheme, Learned):
            return None
        if source.grid and encoder.grid:
            summary = len(weight) - source.grid[0] * source.grid[1]
            image = rearrange(weight[summary:].float(), "(h w) d -> 1 d h w", h=source.grid[0])
            image = F.interpolate(image, encoder.grid, mode="bicubic")
            patches = rearrange(image, "1 d h w -> (h w) d").to(weight.dtype)
            return torch.cat([weight[:summary], patches])[-encoder.max_length :]
        if encoder.max_length <= len(weight) or self.extend == "repeat":
            return weight[torch.arange(encoder.max_length) % len(weight)]
        line = F.interpolate(weight.T[None], encoder.max_length, mode="linear", align_corners=True)
        return line[0].T
