"""The three hooks through which a stack learns where its tokens are."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from tzoo.blocks.tokens import Tokens
from tzoo.core.options import Part
from tzoo.ops.attention.scores import Bias

if TYPE_CHECKING:
    from tzoo.blocks.options import StackOptions

DEFAULT_MAX_LENGTH = 1024


class Position(Part):
    """No position signal. A scheme overrides any of `offsets`, `angles` and `bias`."""

    kind: ClassVar[str] = "position"
    needs_grid: ClassVar[bool] = False
    """It reads the rows and columns of image patches."""
    bounded: ClassVar[bool] = False
    """It knows only `max_length` positions."""
    unit_offsets: ClassVar[bool] = False
    """Its offsets are fixed and large, so embeddings are scaled up to be heard beside them."""

    def modules(self, site: "Site") -> dict[str, nn.Module]:
        """What it trains. Each module becomes an attribute of `site`."""
        return {}

    def offsets(self, tokens: Tokens, site: "Site") -> Tensor | None:
        """Vectors to add to the embeddings: (batch or 1, 1, length, site.dim)."""
        return None

    def angles(self, tokens: Tokens, site: "Site") -> Tensor | None:
        """Turns of queries and keys: (batch or 1, 1, length, n), with channel i paired to n + i."""
        return None

    def bias(self, q: Tokens, k: Tokens, head: Tensor, site: "Site") -> Tensor:
        """What to add to the scores, from elementwise operations and table look-ups."""
        raise NotImplementedError

    def resample(self, weight: Tensor, source: "Site", site: "Site") -> Tensor | None:
        """A weight that was trained at `source`, fitted to another length or image size."""
        return None

    def conflict(self, stack: "StackOptions") -> str | None:
        """Why it has no meaning in such a stack, if so. The config is then refused."""
        return None

    @property
    def biases_scores(self) -> bool:
        return type(self).bias is not Position.bias


class Site(nn.Module):
    """A position scheme in one stack: the sizes that it serves, and its weights."""

    roles: ClassVar[dict[str, str]] = {"*": "embedding"}

    def __init__(
        self,
        stack: "StackOptions",
        causal: bool,
        dim: int,
        max_length: int | None,
        grid: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.scheme = stack.position
        self.causal, self.dim, self.grid = causal, dim, grid
        self.heads, self.head_dim = stack.heads, stack.head_width
        self.max_length = max_length or DEFAULT_MAX_LENGTH
        for name, module in self.scheme.modules(self).items():
            self.add_module(name, module)

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        offsets = self.scheme.offsets(tokens, self)
        return x if offsets is None else x + offsets[:, 0].to(x.dtype)

    def score_bias(self, device: torch.device) -> Bias | None:
        """The scheme's bias for one forward pass, if it has one."""
        if not self.scheme.biases_scores:
            return None
        trained = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        heads = torch.arange(self.heads, device=device)
        return Bias(lambda q, k, head: self.scheme.bias(q, k, head, self), heads, trained)

    def inherit(self, name: str, weights: Mapping[str, Tensor], source: nn.Module) -> Tensor | None:
        """resampled"""
        if name in weights and isinstance(source, Site):
            return self.scheme.resample(weights[name], source, self)
        return None


def phases(position: Tensor, count: int, base: float, step: float) -> Tensor:
    """`position / base ** (i * step)` for i below `count`, in float32 whatever the model's type."""
    exponents = torch.arange(count, device=position.device, dtype=torch.float32) * step
    return position[..., None] * (1 / base**exponents)
