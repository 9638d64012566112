from torch import Tensor

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.layers.base import Block, Layer


class Parallel(Block):
    """All branches read the layer's input, and are added at once (Wang and Komatsuzaki, 2021)."""

    shared_norm: bool = False
    """One norm serves all branches, as in GPT-J and PaLM. GPT-NeoX has one for each."""

    def build(self, stack: LayerOptions) -> Layer:
        return ParallelLayer(stack, self.shared_norm)


class ParallelLayer(Layer):
    tokenwise = True

    def __init__(self, stack: LayerOptions, shared_norm: bool) -> None:
        super().__init__(stack)
        self.shared_norm = shared_norm
        for name in self.branch_names[1:] if shared_norm else ():
            delattr(self, f"{name}_norm")

    def branches(self, x: Tensor, context: Context) -> Tensor:
        total, shared = x, self.norm("attention")(x) if self.shared_norm else None
        for name in self.branch_names:
            normed = self.norm(name)(x) if shared is None else shared
            total = total + self.drop(self.branch(name, normed, context), context)
        return total
