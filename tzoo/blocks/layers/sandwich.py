from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.layers.base import Block, Layer


class Sandwich(Block):
    """A norm before each branch and another after it, as in Gemma (Ding et al., 2021)."""

    def build(self, stack: LayerOptions) -> Layer:
        return SandwichLayer(stack)


class SandwichLayer(Layer):
    tokenwise = True

    def __init__(self, stack: LayerOptions) -> None:
        super().__init__(stack)
        norms = {name: stack.norm.build(stack.dim, stack.bias) for name in self.branch_names}
        self.output_norms = nn.ModuleDict(norms)

    def branches(self, x: Tensor, context: Context) -> Tensor:
        for name in self.branch_names:
            update = self.branch(name, self.norm(name)(x), context, self.output_norms[name])
            x = x + self.drop(update, context)
        return x
