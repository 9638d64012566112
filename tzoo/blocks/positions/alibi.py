from typing import ClassVar

import torch
from torch import Tensor

from tzoo.blocks.positions.base import Position, PositionEncoder
from tzoo.ops.tokens import Tokens


class Alibi(Position):
    """Lowers scores in proportion to distance, at a fixed slope per head (Press et al., 2022).

    The bias is symmetric, so on its own it cannot tell left from right in a bidirectional stack.
    """

    by_distance: ClassVar[bool] = True

    def bias(self, q: Tokens, k: Tokens, head: Tensor, encoder: PositionEncoder) -> Tensor:
        # Heads past a power of two take the slopes halfway between the others'.
        power = 1 << (encoder.heads.bit_length() - 1)
        steps = torch.where(head < power, head + 1.0, head - power + 0.5)
        return -torch.exp2(-8 * steps / power) * (q.position - k.position).abs()
