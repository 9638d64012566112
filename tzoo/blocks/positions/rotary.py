from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.positions.base import Position, PositionEncoder, frequencies
from tzoo.ops.tokens import Tokens


class Rotary(Position):
    """Rotates queries and keys, so that their product depends on distance (Su et al., 2021)."""

    axes: ClassVar[int] = 1

    base: PositiveFloat = 10_000
    """Wavelengths run from 2 pi to 2 pi x base."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of each head's channels that rotate."""

    def angles(self, tokens: Tokens, encoder: PositionEncoder) -> Tensor:
        return self.angles_at(tokens.position, encoder)

    def angles_at(self, coordinate: Tensor, encoder: PositionEncoder) -> Tensor:
        pairs = self._pairs(encoder.head_dim)
        return coordinate[..., None] * self.frequencies(pairs, coordinate.device)

    def frequencies(self, pairs: int, device: torch.device) -> Tensor:
        """How far each pair of channels turns from one position to the next."""
        return frequencies(pairs, self.base, 1 / pairs, device)

    def kept_from(self, trained: Position, length: int | None) -> dict[str, Any]:
        """Scaling the frequencies, or no longer doing so, must not reset them."""
        if not (isinstance(trained, Rotary) and trained.axes == self.axes):
            return {}
        return {key: getattr(trained, key) for key in {"base", "fraction"} - self.model_fields_set}

    def conflict(self, stack: LayerOptions) -> str | None:
        if not self._pairs(stack.projection.rotary_width(stack)):
            return f"it rotates {2 * self.axes} channels of a head at least; widen the heads"
        return None

    def _pairs(self, head_dim: int) -> int:
        return int(head_dim * self.fraction) // (2 * self.axes)


class Rotary2d(Rotary):
    """Rotates half of each head by a patch's row, and half by its column (Heo et al., 2024)."""

    needs_grid: ClassVar[bool] = True
    axes: ClassVar[int] = 2

    base: PositiveFloat = 100
    """Wavelengths run from 2 pi to 2 pi x base."""

    def angles(self, tokens: Tokens, encoder: PositionEncoder) -> Tensor:
        return torch.cat([self.angles_at(tokens[axis], encoder) for axis in ("row", "column")], -1)
