from abc import ABC, abstractmethod
from typing import ClassVar

from torch import nn

from tzoo.blocks.layer_options import LayerOptions
from tzoo.core.options import Part


class FeedForward(Part, ABC):
    kind: ClassVar[str] = "feedforward"
    adapter: ClassVar[str | None] = "tzoo.blocks.plain_parts:PlainFeedForward"
    routes: ClassVar[bool] = False
    """It sends tokens to experts, and so cannot be an expert itself."""
    absent: ClassVar[bool] = False
    """The layer has no such branch, and no norm for it."""

    @property
    def couples_batch(self) -> bool:
        """Whether it adds an auxiliary loss that is computed over the whole batch."""
        return False

    @property
    def counts_tokens(self) -> bool:
        """Whether it keeps statistics of all tokens, so that unread ones may not be skipped."""
        return self.couples_batch

    @property
    def bounded(self) -> bool:
        """Whether it takes no more tokens than `stack.longest`."""
        return False

    @abstractmethod
    def build(self, stack: LayerOptions) -> nn.Module:
        """A module called with `(x, context)`, from (..., dim) to (..., dim).

        If its class sets `tokenwise = True`, it is called only on the tokens that are needed.
        """

    def conflict(self, stack: LayerOptions) -> str | None:
        """Why it has no meaning in such a stack, if so. The config is then refused."""
        return None
