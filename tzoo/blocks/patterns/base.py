"""What may attend, apart from how it is computed."""

from abc import abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from tzoo.blocks.attention import SelfAttention
from tzoo.blocks.declarations import overrides
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.mixer.base import Mixer
from tzoo.blocks.modifiers.base import ATTENTION_POINTS
from tzoo.ops.attention.plan import Round, Span
from tzoo.ops.tokens import Tokens

__all__ = ["Pattern", "Round", "Span"]


class Pattern(Mixer):
    """Which keys a query sees. Only `allows` defines that; the other methods make it fast.

    Padding, document borders, causality and global tokens are composed on from outside.
    """

    points: ClassVar[tuple[str, ...]] = ATTENTION_POINTS
    takes_projection: ClassVar[bool] = True
    reads_content: ClassVar[bool] = False
    """`mark` is given the keys, so that the pattern is planned anew in each layer."""
    reads_scores: ClassVar[bool] = False
    """`keeps` narrows the allowed pairs, for which all scores are computed once more."""
    allows_all: ClassVar[bool] = False
    """`allows` is always true, so that a kernel may do without a mask."""

    @abstractmethod
    def allows(self, q: Tokens, k: Tokens, causal: bool) -> Tensor:
        """True where query `q` sees key `k`, from elementwise operations on their attributes."""

    def keeps(self, scores: Tensor) -> Tensor:
        """With `reads_scores`: true for the keys that stay. Pairs not allowed score -inf."""
        raise NotImplementedError

    def reach(self, causal: bool) -> int | None:
        """The farthest that a query sees. A bound makes it sub-quadratic and bounds its cache."""
        return None

    def band(self, causal: bool) -> int | None:
        """How far a query sees, if it sees all keys up to there. Flash attention can run that."""
        return None

    def spans(self, q: Tokens, causal: bool) -> list[Span] | None:
        """Ranges of key offsets that cover all that each query may see, or None."""
        reach = self.reach(causal)
        return None if reach is None else [(-reach, reach)]

    def mark(self, tokens: Tokens, causal: bool, keys: Tensor | None) -> Tokens:
        """Adds the per-token attributes that `allows` reads, so that each is computed once."""
        return tokens

    def rounds(self, tokens: Tokens, causal: bool) -> list[Round] | None:
        """Splits the pairs into disjoint rounds, each banded in its own order, as LSH does."""
        return None

    def lookahead(self, q: Tokens) -> Tensor | None:
        """How many tokens past itself each query of a causal stack may see."""
        return None

    @property
    def prefix_length(self) -> int | None:
        """With a `lookahead`: how many first tokens are read in both directions by default."""
        return None

    @property
    def subquadratic(self) -> bool:
        return self.reach(True) is not None or overrides(self, Pattern, "spans")

    @property
    def attention_mask(self) -> "Pattern":
        return self

    def build(self, stack: LayerOptions) -> nn.Module:
        return SelfAttention(self, stack)

    def __hash__(self) -> int:
        # Plans are looked up by pattern in every layer, and options may hold lists.
        return hash(type(self))
