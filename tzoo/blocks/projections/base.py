from abc import ABC, abstractmethod
from typing import ClassVar

from torch import nn

from tzoo.blocks.layer_options import LayerOptions
from tzoo.core.options import Part


class Projection(Part, ABC):
    """Makes queries, keys and values. Attention then normalizes, rotates and caches them."""

    kind: ClassVar[str] = "projection"
    compresses: ClassVar[bool] = False
    """Keys and values are made from one or two smaller tensors, which the cache holds instead.

    Its module's `project` then gives `(q, *latents)`, and `expand(*latents)` gives `(k, v)`.
    """
    absorbs: ClassVar[bool] = False
    """It `compresses`, and a step of decoding can attend to the latents without expanding them.

    Its module's `absorb(q, *latents, context)` then gives a `(q, k, v)` with the same scores, and
    `expand_heads(heads, context)` turns the averages of that `v` into the heads' output.
    """
    is_plain: ClassVar[bool] = False
    """True for the fused linear projection, which a mixer may replace with its own."""

    @abstractmethod
    def build(self, stack: LayerOptions) -> nn.Module:
        """A module whose `project(x, context)` gives `(q, k, v)`.

        Each is (batch, heads, length, width): `stack.heads` queries and `stack.key_heads` keys of
        `stack.head_width`, and as many values as keys, of `stack.value_width`.
        """

    def value_width(self, stack: LayerOptions) -> int:
        """The width of each head's values."""
        return stack.head_width

    def rotary_width(self, stack: LayerOptions) -> int:
        """How many first channels of each head's queries and keys a position scheme may rotate."""
        return stack.head_width

    def conflict(self, stack: LayerOptions) -> str | None:
        """Why it has no meaning in such a stack, if so. The config is then refused."""
        return None
