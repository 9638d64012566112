from typing import ClassVar

import torch
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.modifiers.base import Modifier

_FIRST = "value_residual.first"


class ValueResidual(Modifier):
    """Each layer mixes its values with those of the first (Zhou et al., 2024).

    The two shares are trained, and start at one half.
    """

    points: ClassVar[tuple[str, ...]] = ("qkv",)

    def build(self, stack: LayerOptions, point: str) -> nn.Module:
        mixing_blocks = {stack.block_of(layer) for layer in _layers_with_values(stack)[1:]}
        return MixedValues(trained=stack.block_of(stack.layer) in mixing_blocks)

    def conflict(self, stack: LayerOptions) -> str | None:
        if len(_layers_with_values(stack)) == 1:
            return "it needs two layers with values; add an attention layer"
        return None


def _layers_with_values(stack: LayerOptions) -> list[int]:
    return [n for n in range(stack.depth) if "qkv" in stack.at_layer(n).mixer.points]


class MixedValues(nn.Module):
    def __init__(self, trained: bool) -> None:
        """The first layer only passes its values on, so it has nothing that is `trained`."""
        super().__init__()
        if trained:
            self.shares = nn.Parameter(torch.full((2,), 0.5))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, ...]:
        if _FIRST not in context.state:
            context.pass_on(_FIRST, v)
            return q, k, v
        first, own = self.shares.to(v.dtype).unbind()
        return q, k, torch.addcmul(own * v, first, context.state[_FIRST])
