from typing import ClassVar

from torch import Tensor

from tzoo.blocks.patterns.base import Pattern
from tzoo.ops.tokens import Tokens


class Dense(Pattern):
    """Every token sees every other (Vaswani et al., 2017)."""

    allows_all: ClassVar[bool] = True

    def allows(self, q: Tokens, k: Tokens, causal: bool) -> Tensor:
        return k.real
