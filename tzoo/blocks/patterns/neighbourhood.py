from typing import ClassVar

from torch import Tensor

from tzoo.blocks.limits import ImageSide
from tzoo.blocks.patterns.base import Pattern, Span
from tzoo.ops.tokens import Tokens


class Neighbourhood(Pattern):
    """Each patch sees the nearest square of patches (Hassani et al., 2023).

    At the border the square moves inwards, so that every patch sees equally many.
    """

    needs_grid: ClassVar[bool] = True

    size: ImageSide = 7
    """The side of the square, in patches."""

    def mark(self, tokens: Tokens, causal: bool, keys: Tensor | None) -> Tokens:
        def corner(axis: Tensor) -> Tensor:
            return (axis - self.size // 2).minimum(axis.max() + 1 - self.size).clamp(min=0)

        return tokens.marked(top=corner(tokens["row"]), left=corner(tokens["column"]))

    def allows(self, q: Tokens, k: Tokens, causal: bool) -> Tensor:
        rows = (k["row"] >= q["top"]) & (k["row"] < q["top"] + self.size)
        return rows & (k["column"] >= q["left"]) & (k["column"] < q["left"] + self.size)

    def spans(self, q: Tokens, causal: bool) -> list[Span]:
        width = q["column"].max() + 1
        corner = (q["top"] - q["row"]) * width + q["left"] - q["column"]
        starts = (corner + row * width for row in range(self.size))
        return [(start, start + self.size - 1) for start in starts]
