from typing import ClassVar

from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.layers.base import Block, Layer


class StandardBlock(Block):
    """Attention, then a feed-forward, each added to the residual stream (Vaswani et al., 2017).

    `norm_position` puts each norm before its branch (Xiong et al., 2020) or after the sum.
    """

    takes_norm_position: ClassVar[bool] = True

    first_norm: bool = True
    """The first layer has a norm before its attention. ModernBERT's has the embedding's only."""

    def build(self, stack: LayerOptions) -> Layer:
        layer = StandardLayer(stack)
        if stack.layer == 0 and not self.first_norm:
            layer.attention_norm = nn.Identity()
        return layer

    def conflict(self, stack: LayerOptions) -> str | None:
        if not self.first_norm and (stack.norm_position != "pre" or stack.layer_groups):
            return "first_norm: false needs norm_position: pre, and no layer_groups"
        return None


class StandardLayer(Layer):
    tokenwise = True

    def __init__(self, stack: LayerOptions) -> None:
        super().__init__(stack)
        self.pre_norm = stack.norm_position == "pre"

    def branches(self, x: Tensor, context: Context) -> Tensor:
        for name in self.branch_names:  # attention, cross-attention if any, feed-forward
            norm = self.norm(name)
            if self.pre_norm:
                x = x + self.drop(self.branch(name, norm(x), context), context)
            else:
                x = norm(x + self.drop(self.branch(name, x, context), context))
        return x
