from torch import Tensor

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.layers.base import Block, Layer


class Reordered(Block):
    """Each branch reads the raw stream, and its output is normalized (Team OLMo, 2025)."""

    def build(self, stack: LayerOptions) -> Layer:
        return ReorderedLayer(stack)


class ReorderedLayer(Layer):
    tokenwise = True

    def branches(self, x: Tensor, context: Context) -> Tensor:
        for name in self.branch_names:
            x = x + self.drop(self.branch(name, x, context, self.norm(name)), context)
        return x
