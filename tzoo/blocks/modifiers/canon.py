from typing import Annotated, ClassVar

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.modifiers.base import Modifier
from tzoo.ops.short_conv import causal_conv


class Canon(Modifier):
    """Adds a short causal convolution of each channel to the branches' inputs (Allen-Zhu, 2025).

    These are the paper's points A and C. It looks back only, also in a bidirectional stack.
    """

    points: ClassVar[tuple[str, ...]] = ("attention_input", "qkv", "feedforward_input")

    size: Annotated[int, Field(ge=2, le=64)] = 4
    """How many tokens the convolution reads, its own included."""
    qkv: bool = False
    """Queries, keys and values get one too, which is the paper's point B."""

    def build(self, stack: LayerOptions, point: str) -> nn.Module | None:
        if point != "qkv":
            return ResidualConv(stack.dim, self.size)
        return HeadsConv(stack, self.size) if self.qkv else None

    def conflict(self, stack: LayerOptions) -> str | None:
        if self.qkv and not any("qkv" in mixer.points for mixer in stack.attention):
            return "no layer has queries, keys and values to convolve; set qkv to false"
        return None


class ResidualConv(nn.Module):
    roles: ClassVar[dict[str, str]] = {"taps": "other"}

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        bound = size**-0.5  # as torch's convolutions start
        self.taps = nn.Parameter(torch.empty(channels, size).uniform_(-bound, bound))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if context.cache is None:
            return x + causal_conv(x, self.taps, None, context.tokens)[0]
        states, key = context.cache.states, (context.layer, self)
        mixed, latest = causal_conv(x, self.taps, None, context.tokens, *states.get(key, ()))
        states[key] = (latest,)
        return x + mixed


class HeadsConv(nn.Module):
    def __init__(self, stack: LayerOptions, size: int) -> None:
        super().__init__()
        self.query = ResidualConv(stack.heads * stack.head_width, size)
        self.key = ResidualConv(stack.key_heads * stack.head_width, size)
        self.value = ResidualConv(stack.key_heads * stack.value_width, size)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, ...]:
        def convolved(conv: nn.Module, heads: Tensor) -> Tensor:
            joined = conv(rearrange(heads, "b h n d -> b n (h d)"), context)
            return rearrange(joined, "b n (h d) -> b h n d", d=heads.shape[-1])

        return convolved(self.query, q), convolved(self.key, k), convolved(self.value, v)
