"""The three hooks through which a stack learns where its tokens are."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.declarations import declares, overrides
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.seeding import seeded
from tzoo.core.options import Part
from tzoo.ops.attention.scores import Bias
from tzoo.ops.rotation import Rotation
from tzoo.ops.tokens import Subset, Tokens

DEFAULT_MAX_LENGTH = 1024


class Position(Part):
    """No position signal. A scheme overrides any of `offsets`, `angles` and `bias`."""

    kind: ClassVar[str] = "position"
    needs_grid: ClassVar[bool] = False
    """It reads the rows and columns of image patches."""
    bounded: ClassVar[bool] = False
    """It knows only `max_length` positions."""
    by_distance: ClassVar[bool] = False
    """Its `bias` reads only the difference of two positions. This is not inherited."""
    unit_offsets: ClassVar[bool] = False
    """Its offsets are fixed and large. Embeddings are scaled up, so that they do not dominate."""

    def modules(self, encoder: "PositionEncoder") -> dict[str, nn.Module]:
        """What it trains. Each module becomes an attribute of `encoder`."""
        return {}

    def offsets(self, tokens: Tokens, encoder: "PositionEncoder") -> Tensor | None:
        """Vectors to add to the embeddings: (batch or 1, 1, length, encoder.dim)."""
        return None

    def angles(self, tokens: Tokens, encoder: "PositionEncoder") -> Tensor | None:
        """To rotate queries and keys by: (batch or 1, 1, length, n). Channels i and n + i pair."""
        return None

    def bias(self, q: Tokens, k: Tokens, head: Tensor, encoder: "PositionEncoder") -> Tensor:
        """What to add to the scores, from elementwise operations and table look-ups."""
        raise NotImplementedError

    def resample(
        self, weight: Tensor, source: "PositionEncoder", encoder: "PositionEncoder"
    ) -> Tensor | None:
        """A weight that was trained at `source`, fitted to another length or image size."""
        return None

    def kept_from(self, trained: "Position", length: int | None) -> dict[str, Any]:
        """The options that it takes over from a model that was `trained` at this `length`."""
        return {}

    def conflict(self, stack: LayerOptions) -> str | None:
        """Why it has no meaning in such a stack, if so. The config is then refused."""
        return None

    @property
    def rotation_gain(self) -> float:
        """Multiplies the channels of queries and keys that `angles` rotate."""
        return 1.0

    @property
    def biases_scores(self) -> bool:
        return overrides(self, Position, "bias")

    @property
    def adds_offsets(self) -> bool:
        return overrides(self, Position, "offsets")


class PositionEncoder(nn.Module):
    """A position scheme in one stack: the sizes that it serves, and its weights.

    Where the layers have several schemes, this is the first, and it holds the rest in `others`.
    """

    roles: ClassVar[dict[str, str]] = {"*": "embedding"}
    others: nn.ModuleList | None

    def __init__(
        self,
        stack: Any,
        causal: bool,
        dim: int,
        max_length: int | None,
        grid: tuple[int, int] | None = None,
        scheme: Position | None = None,
    ) -> None:
        super().__init__()
        first, *rest = [scheme] if scheme else stack.distinct_positions
        self.scheme: Position = first
        self.causal, self.dim, self.grid = causal, dim, grid
        self.heads = stack.heads
        self.head_dim = stack.projection.rotary_width(stack.at_layer(0))
        """The channels of a head that may rotate: all, unless the projection sets some apart."""
        self.max_length = max_length or DEFAULT_MAX_LENGTH
        with seeded("position"):
            for name, module in self.scheme.modules(self).items():
                self.add_module(name, module)
        others = [PositionEncoder(stack, causal, dim, max_length, grid, each) for each in rest]
        self.others = nn.ModuleList(others) if others else None

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Adds each scheme's offsets to the embeddings `x`."""
        for other in self.others or ():
            x = other(x, tokens)
        offsets = self._at(tokens, self.scheme.offsets)
        return x if offsets is None else x + offsets[:, 0].to(x.dtype)

    @property
    def tables(self) -> list[str]:
        """The embeddings that int8 rounds. A table of biases is tiny, and read entry by entry."""
        found = [name for name, it in self.named_children() if isinstance(it, nn.Embedding)]
        return [] if self.scheme.biases_scores else found

    def each(self) -> "list[PositionEncoder]":
        """One encoder for each distinct scheme of the stack."""
        return [self, *(self.others or ())]  # type: ignore[list-item]

    def rotation(self, tokens: Tokens, dtype: torch.dtype) -> Rotation | None:
        """What rotates the queries and keys of these tokens, if the scheme has angles."""
        angles = self._at(tokens, self.scheme.angles)
        return None if angles is None else Rotation(angles, dtype, self.scheme.rotation_gain)

    def _at(self, tokens: Tokens, hook: Callable[..., Tensor | None]) -> Tensor | None:
        """A scheme is shown the whole document, since it may go by its length."""
        if not isinstance(tokens.layout, Subset):
            return hook(tokens, self)
        whole = hook(tokens.layout.whole, self)
        if whole is None:
            return None
        # Unlike indexing, this adds up the gradients of a trained table in a fixed order.
        return F.embedding(tokens.layout.index, whole[0, 0])[:, None]

    def score_bias(self, device: torch.device) -> Bias | None:
        """The scheme's bias for one forward pass, if it has one."""
        if not self.scheme.biases_scores:
            return None
        own = (it for name, it in self.named_parameters() if not name.startswith("others."))
        trained = torch.is_grad_enabled() and any(it.requires_grad for it in own)
        heads = torch.arange(self.heads, device=device)
        by_distance = declares(self.scheme, "by_distance")
        return Bias(
            lambda q, k, head: self.scheme.bias(q, k, head, self), heads, trained, by_distance
        )

    def inherit(self, name: str, weights: Mapping[str, Tensor], source: nn.Module) -> Tensor | None:
        """resampled"""
        if name in weights and isinstance(source, PositionEncoder):
            return self.scheme.resample(weights[name], source, self)
        return None


def phases(position: Tensor, count: int, base: float, step: float) -> Tensor:
    """`position / base ** (i * step)` for i below `count`, in float32 whatever the model's type."""
    return position[..., None] * frequencies(count, base, step, position.device)


def frequencies(count: int, base: float, step: float, device: torch.device) -> Tensor:
    return 1 / base ** (torch.arange(count, device=device, dtype=torch.float32) * step)
