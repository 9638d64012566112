"""Rotary positions that are slowed down, so that a model reads more than it was trained on."""

import math
from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from tzoo.blocks.limits import Count
from tzoo.blocks.positions.base import Position
from tzoo.blocks.positions.rotary import Rotary
from tzoo.core.errors import OptionError


class LinearRotary(Rotary):
    """Rotary positions with every frequency divided by one factor (Chen et al., 2023)."""

    factor: Annotated[float, Field(ge=1)] = 4.0
    """How many times longer the texts are than those of the original training."""

    def frequencies(self, pairs: int, device: torch.device) -> Tensor:
        original = super().frequencies(pairs, device)
        slowed = self.slowed_share(original)
        return original / self.factor * slowed + original * (1 - slowed)

    def slowed_share(self, frequencies: Tensor) -> Tensor | float:
        """For each frequency: 1 if it is divided by `factor`, 0 if it stays, or a blend."""
        return 1.0


class PartlySlowed(LinearRotary):
    """Slows only the channels that made few turns over the original length."""

    original_length: Count

    def kept_from(self, trained: Position, length: int | None) -> dict[str, Any]:
        kept = super().kept_from(trained, length)
        original = trained.original_length if isinstance(trained, PartlySlowed) else length
        if original and "original_length" not in self.model_fields_set:
            kept["original_length"] = original
        return kept


class Llama3Rotary(PartlySlowed):
    """Slows the low frequencies, keeps the high, and blends between (Grattafiori et al., 2024)."""

    original_length: Count = 8192
    """The length of the original training. A model that is loaded brings its own."""
    low_freq_factor: PositiveFloat = 1.0
    """Channels that turn fewer times than this over the original length are slowed in full."""
    high_freq_factor: PositiveFloat = 4.0
    """Channels that turn more often than this stay as they are."""

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise OptionError("high_freq_factor", "must exceed low_freq_factor")
        return self

    def slowed_share(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * (self.original_length / math.tau)
        low, high = self.low_freq_factor, self.high_freq_factor
        return ((high - turns) / (high - low)).clamp(0, 1)


class YarnRotary(PartlySlowed):
    """Slows the low frequencies, and sharpens the attention (YaRN; Peng et al., 2024).

    The blend is linear in the channel's index, as in the authors' code and published checkpoints.
    """

    base: Annotated[float, Field(gt=1)] = 10_000
    """Wavelengths run from 2 pi to 2 pi x base."""
    original_length: Count = 4096
    """The length of the original training. A model that is loaded brings its own."""
    beta_slow: PositiveFloat = 1.0
    """Channels that turn fewer times than this over the original length are slowed in full."""
    beta_fast: PositiveFloat = 32.0
    """Channels that turn more often than this stay as they are."""
    truncate: bool = True
    """The blend starts and ends on whole channels."""
    attention_factor: PositiveFloat | None = None
    """Multiplies the rotated channels of queries and keys; 1 + ln(factor) / 10 if unset."""

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.beta_fast < self.beta_slow:
            raise OptionError("beta_fast", "cannot be less than beta_slow")
        return self

    @property
    def rotation_gain(self) -> float:
        return self.attention_factor or 1 + math.log(self.factor) / 10

    def slowed_share(self, frequencies: Tensor) -> Tensor:
        pairs = frequencies.shape[0]
        first, last = (
            pairs * math.log(self.original_length / (math.tau * turns), self.base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        index = torch.arange(pairs, device=frequencies.device, dtype=frequencies.dtype)
        return ((index - first) / (last - first or 1e-3)).clamp(0, 1)
