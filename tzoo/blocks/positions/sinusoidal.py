from typing import ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor

from tzoo.blocks.positions.base import Position, PositionEncoder, phases
from tzoo.ops.tokens import Tokens


class Sinusoidal(Position):
    """Fixed sines and cosines added to the embeddings (Vaswani et al., 2017)."""

    unit_offsets: ClassVar[bool] = True

    base: PositiveFloat = 10_000
    """Wavelengths run from 2 pi to 2 pi x base."""

    def offsets(self, tokens: Tokens, encoder: PositionEncoder) -> Tensor:
        return self.waves(tokens.position, encoder.dim)

    def waves(self, position: Tensor, dim: int) -> Tensor:
        angles = phases(position, (dim + 1) // 2, self.base, 2 / max(dim, 1))
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :dim]


class Sinusoidal2d(Sinusoidal):
    """Half of the channels tell a patch's row, and half its column (Beyer et al., 2022)."""

    needs_grid: ClassVar[bool] = True

    def offsets(self, tokens: Tokens, encoder: PositionEncoder) -> Tensor:
        half = encoder.dim // 2
        rows = self.waves(tokens["row"], half)
        return torch.cat([rows, self.waves(tokens["column"], encoder.dim - half)], -1)
