from abc import ABC, abstractmethod
from typing import ClassVar

from torch import nn

from tzoo.blocks.layer_options import LayerOptions
from tzoo.core.options import Part
from tzoo.ops.attention.plan import Mask


class Mixer(Part, ABC):
    """Lets tokens exchange information. A masked softmax is easier written as a `Pattern`."""

    kind: ClassVar[str] = "attention"
    adapter: ClassVar[str | None] = "tzoo.blocks.plain_parts:PlainMixer"
    points: ClassVar[tuple[str, ...]] = ()
    """Which of the modifiers' points `qkv`, `scores` and `heads` its module has."""
    takes_projection: ClassVar[bool] = False
    """Its module makes queries, keys and values by the stack's `projection`."""
    is_attention: ClassVar[bool] = True
    """It may read the options of attention, such as `kv_heads` and `qk_norm`."""
    needs_grid: ClassVar[bool] = False
    """It reads the rows and columns of image patches."""

    @property
    @abstractmethod
    def subquadratic(self) -> bool:
        """Whether it claims a cost that grows linearly with length."""

    @property
    def attention_mask(self) -> Mask | None:
        """The mask that its softmax runs under, if it has one. The stack plans it beforehand."""
        return None

    @property
    def bounded(self) -> bool:
        """Whether it takes no more tokens than `stack.longest`."""
        return False

    @property
    def misses_positions(self) -> bool:
        """It has attention heads, but no way to get rotary angles or a bias of the scores."""
        return False

    @property
    def carries(self) -> int:
        """How many earlier tokens it needs as context before an evaluation window."""
        return 0

    @abstractmethod
    def build(self, stack: LayerOptions) -> nn.Module:
        """A module called with `(x, context)`, from (batch, length, dim) to the same.

        If it keeps nothing in `context.cache`, it is given all earlier tokens again in decoding.
        """

    def conflict(self, stack: LayerOptions, causal: bool) -> str | None:
        """Why it has no meaning in such a stack, if so. The config is then refused."""
        return None
