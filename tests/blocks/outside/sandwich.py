from torch import nn

from tzoo.blocks.layers import Block, Layer


class Sandwich(Block):
    """A norm before each branch, and another after it (Ding et al., 2021)."""

    def build(self, stack):
        return SandwichLayer(stack)


class SandwichLayer(Layer):
    tokenwise = True

    def __init__(self, stack):
        super().__init__(stack)
        norms = {name: stack.norm.build(stack.dim, stack.bias) for name in self.branch_names}
        self.output_norms = nn.ModuleDict(norms)

    def branches(self, x, context):
        for name in self.branch_names:
            update = self.branch(name, self.norm(name)(x), context)
            x = x + self.drop(self.output_norms[name](update), context)
        return x
