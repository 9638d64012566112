from typing import ClassVar

import torch
from einops import rearrange
from pydantic import PositiveFloat
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.limits import Width
from tzoo.blocks.linear import Linear
from tzoo.blocks.norms.rms_norm import RootMeanSquare
from tzoo.blocks.projections.base import Projection


class Latent(Projection):
    """Keys and values are made from one narrow vector, which is cached (DeepSeek-AI, 2024).

    Rotary positions turn only the first channels of a head. In the keys, all heads share those,
    and they are cached beside the latent. A modifier of queries, keys and values, such as
    `value_residual`, makes the cache hold whole keys and values again.
    """

    compresses: ClassVar[bool] = True
    absorbs: ClassVar[bool] = True

    rank: Width | None = None
    """The width of the latent of keys and values; dim / 4 if unset."""
    query_rank: Width | None = None
    """Queries come from a latent of this width; from the input itself if unset."""
    rotary_dim: Width | None = None
    """The channels of a head that positions may rotate; half of them if unset."""
    value_dim: Width | None = None
    """The width of each head's values; as its keys if unset."""
    eps: PositiveFloat = 1e-6
    """Added to the mean square in the norms of the latents."""

    def build(self, stack: LayerOptions) -> nn.Module:
        return LatentHeads(self, stack)

    def value_width(self, stack: LayerOptions) -> int:
        return self.value_dim or stack.head_width

    def rotary_width(self, stack: LayerOptions) -> int:
        return self.rotary_dim or (stack.head_width + 1) // 2

    def conflict(self, stack: LayerOptions) -> str | None:
        if self.rotary_width(stack) >= stack.head_width:
            return "keys need channels beside the shared ones; lower rotary_dim or raise head_dim"
        return None


class LatentHeads(nn.Module):
    def __init__(self, options: Latent, stack: LayerOptions) -> None:
        super().__init__()
        rank, shared = options.rank or max(stack.dim // 4, 1), options.rotary_width(stack)
        self.heads, self.own_widths = stack.heads, [stack.head_width - shared, stack.value_width]
        self.query_down = self.query_norm = None
        if options.query_rank:
            self.query_down = Linear(stack.dim, options.query_rank, stack.bias)
            self.query_norm = RootMeanSquare(options.query_rank, options.eps)
        self.query = Linear(options.query_rank or stack.dim, stack.heads * stack.head_width, False)
        self.down = Linear(stack.dim, [rank, shared], stack.bias)
        self.norm = RootMeanSquare(rank, options.eps)
        self.up = Linear(rank, stack.key_heads * sum(self.own_widths), bias=False)

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, and then the latent and the shared key, each as one head."""
        if context.cache and self not in context.cache.constants:
            context.cache.constants[self] = self._up_matrices(x)
        latent, shared = context.tokenwise(self.down, x)[:, None].split(self.down.sections, -1)
        if self.query_down and self.query_norm:
            x = self.query_norm(context.tokenwise(self.query_down, x))
        q = rearrange(context.tokenwise(self.query, x), "b n (h d) -> b h n d", h=self.heads)
        return q, self.norm(latent), shared

    def expand(self, latent: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        heads = rearrange(self.up(latent), "b 1 n (h d) -> b h n d", d=sum(self.own_widths))
        own, v = heads.split(self.own_widths, -1)
        return torch.cat([shared.expand(-1, own.shape[1], -1, -1), own], -1), v

    def absorb(
        self, q: Tensor, latent: Tensor, shared: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Maps the new queries down, where `expand` would map all cached tokens up."""
        rotary, own = q.split([shared.shape[-1], self.own_widths[0]], -1)
        q = torch.cat([rotary, _by_group(own, self._maps(context)[0])], -1)
        both = torch.cat([shared, latent], -1)
        return q, both, both  # fused kernels want values as wide as keys

    def expand_heads(self, heads: Tensor, context: Context) -> Tensor:
        return _by_group(heads[..., -self.up.in_features :], self._maps(context)[1].mT)

    def _maps(self, context: Context) -> tuple[Tensor, ...]:
        assert context.cache
        return context.cache.constants[self]

    def _up_matrices(self, like: Tensor) -> tuple[Tensor, ...]:
        """The maps to keys and to values, each of shape (key heads, width, rank)."""
        # Read off a call, since the weight may be in int8 or have a LoRA update beside it.
        matrix = self.up(torch.eye(self.up.in_features, dtype=like.dtype, device=like.device))
        heads = rearrange(matrix, "r (h d) -> h d r", d=sum(self.own_widths))
        return tuple(it.contiguous() for it in heads.split(self.own_widths, 1))


def _by_group(heads: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies each head by the matrix of the key head that it shares."""
    grouped = heads.unflatten(1, (matrices.shape[0], -1))
    return torch.einsum("bgsnd,gde->bgsne", grouped, matrices.to(heads.dtype)).flatten(1, 2)
