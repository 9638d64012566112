import math
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from tzoo.blocks.heads.base import Head, HeadSizes, Predicts, Readout
from tzoo.blocks.limits import Depth, Heads, Width
from tzoo.blocks.linear import Linear
from tzoo.blocks.options import StackOptions
from tzoo.blocks.positions.base import Position, PositionEncoder
from tzoo.blocks.stack import Stack
from tzoo.core.errors import OptionError
from tzoo.core.options import Choice, as_written
from tzoo.ops.tokens import Subset, Tokens

# The paper's decoder, which is two thirds as wide and as deep as ViT-Base.
_SHARE, _WIDEST, _DEEPEST, _HEAD_WIDTH = 2 / 3, 512, 8, 32


class Pixels(Head):
    """A small Transformer that draws every patch from those that the model saw (He et al., 2022).

    It gives (batch, patches, values), with a patch's values by row, column and channel.
    """

    predicts: ClassVar[Predicts] = "pixels"

    dim: Width | None = None
    """Its width; if unset, two thirds of the model's, up to 512."""
    depth: Depth | None = None
    """Its layers; if unset, two thirds of the model's, up to 8."""
    heads: Heads | None = None
    """Its attention heads; if unset, one for each 32 channels."""
    position: Annotated[Position, Choice("position", "sinusoidal_2d")] = as_written("sinusoidal_2d")
    """How it learns where each patch is."""

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.dim and self.heads and self.dim % self.heads:
            raise OptionError("heads", f"{self.heads} heads do not divide dim {self.dim}")
        return self

    def build(self, sizes: HeadSizes) -> Readout:
        return PixelReadout(self.stack_beside(sizes.stack), sizes.stack)

    def stack_beside(self, model: StackOptions) -> StackOptions:
        """Plain layers whatever the model's are, so that variants are judged by one decoder."""
        unit = math.lcm(_HEAD_WIDTH, self.heads or 1)
        dim = self.dim or unit * math.ceil(min(_SHARE * model.dim, _WIDEST) / unit)
        heads = self.heads or max(dim // _HEAD_WIDTH, 1)
        own = {
            "dim": dim,
            "depth": self.depth or min(max(int(_SHARE * model.depth), 1), _DEEPEST),
            "heads": heads,
            "head_dim": dim // heads,
            "position": self.position,
        }
        shared = ("norm", "parametrization", "kernel")
        return StackOptions.model_validate(own | {key: getattr(model, key) for key in shared})

    def conflict(self, causal: bool, images: bool) -> str | None:
        return None if images else "it draws the patches of an image"


class PixelReadout(Readout):
    roles: ClassVar[dict[str, str]] = {"output.*": "output"}

    def __init__(self, options: StackOptions, vit: Any) -> None:
        super().__init__()
        self.first = int(vit.has_cls)
        self.embed = Linear(vit.dim, options.dim)
        self.mask = nn.Embedding(1, options.dim)
        position = PositionEncoder(options, False, options.dim, vit.patches + self.first, vit.grid)
        self.stack = Stack(options, position)
        self.output = Linear(options.dim, vit.patch_size**2 * (vit.channels or 3))

    def pool(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        x = self.embed(hidden).to(hidden.dtype)  # the residual stream is not autocast
        if isinstance(subset := tokens.layout, Subset):
            tokens = subset.whole
            blank = self.mask.weight.to(x.dtype).expand(x.shape[0], tokens.length, -1)
            x = torch.scatter(blank, 1, subset.index[..., None].expand_as(x), x)
        return self.stack(self.stack.position(x, tokens), tokens)[:, self.first :]
