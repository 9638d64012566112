from torch import Tensor

from tzoo.blocks.declarations import overrides
from tzoo.blocks.limits import Count
from tzoo.blocks.patterns.base import Pattern
from tzoo.ops.tokens import Tokens


class SlidingWindow(Pattern):
    """Each token sees its nearest neighbours (Beltagy et al., 2020)."""

    window: Count = 256
    """A causal query sees itself and `window - 1` keys before; else `window // 2` on each side."""

    def reach(self, causal: bool) -> int:
        return self.window - 1 if causal else self.window // 2

    def band(self, causal: bool) -> int | None:
        return None if overrides(self, SlidingWindow, "allows") else self.reach(causal)

    def allows(self, q: Tokens, k: Tokens, causal: bool) -> Tensor:
        return (q.position - k.position).abs() <= self.reach(causal)
