import math
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from tzoo.blocks.limits import Count
from tzoo.blocks.positions.base import Position, PositionEncoder
from tzoo.core.errors import OptionError
from tzoo.ops.tokens import Tokens


class Relative(Position):
    """A trained bias for each head and bucket of distance (Raffel et al., 2020).

    Half of the buckets hold one distance each, and the rest widen logarithmically. A bidirectional
    stack divides them between the two directions.
    """

    by_distance: ClassVar[bool] = True

    buckets: Annotated[int, Field(ge=4, le=2**16)] = 32
    """How many biases each head has."""
    max_distance: Count = 128
    """All greater distances share the last bucket."""

    @model_validator(mode="after")
    def _leaves_room_to_widen(self) -> Self:
        if self.max_distance <= self.buckets // 2:
            raise OptionError("max_distance", f"must exceed half of the {self.buckets} buckets")
        return self

    def modules(self, encoder: PositionEncoder) -> dict[str, nn.Module]:
        return {"table": nn.Embedding(self.buckets, encoder.heads)}

    def bias(self, q: Tokens, k: Tokens, head: Tensor, encoder: PositionEncoder) -> Tensor:
        back = q.position - k.position
        count = self.buckets if encoder.causal else self.buckets // 2
        distance = back.clamp(min=0) if encoder.causal else back.abs()
        exact = count // 2
        growth = (distance.clamp(min=1) / exact).log() / math.log(self.max_distance / exact)
        far = (exact + (growth * (count - exact)).long()).clamp(max=count - 1)
        bucket = torch.where(distance < exact, distance, far)
        if not encoder.causal:
            bucket = bucket + (back < 0) * count
        table = encoder.get_parameter("table.weight")
        if bucket.ndim != head.ndim or bucket.ndim < 4 or bucket.shape[1] > 1:
            return table[bucket.int(), head]  # 32 bits, since it is held for the backward pass
        # One list of buckets serves all heads. The gradient of indexing would sort it for each.
        found = table.T[head.flatten()].gather(1, bucket.reshape(1, -1).expand(head.numel(), -1))
        return found.view(-1, bucket.shape[0], *bucket.shape[2:]).transpose(0, 1)
