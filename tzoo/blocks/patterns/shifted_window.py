from torch import Tensor, nn

from tzoo.blocks.attention import SelfAttention
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.limits import CountOrZero, ImageSide
from tzoo.blocks.patterns.neighbourhood import Neighbourhood
from tzoo.ops.tokens import Tokens


class ShiftedWindow(Neighbourhood):
    """Patches attend within square windows, which move from layer to layer (Liu et al., 2021).

    Windows at the border are cut short, which is what Swin's cyclic shift and mask compute.
    """

    size: ImageSide = 7
    """The side of a window, in patches."""
    shift: CountOrZero | None = None
    """Moves the windows down and right. If unset, by half of `size` in every second such layer."""

    def mark(self, tokens: Tokens, causal: bool, keys: Tensor | None) -> Tokens:
        def corner(axis: Tensor) -> Tensor:
            return axis - (axis - (self.shift or 0)) % self.size

        return tokens.marked(top=corner(tokens["row"]), left=corner(tokens["column"]))

    def build(self, stack: LayerOptions) -> nn.Module:
        if self.shift is not None:
            return SelfAttention(self, stack)
        earlier = stack.cycled(stack.attention)[: stack.block_of(stack.layer)].count(self)
        shift = earlier % 2 * (self.size // 2)
        return SelfAttention(self.model_copy(update={"shift": shift}), stack)

    def conflict(self, stack: LayerOptions, causal: bool) -> str | None:
        if self.shift is None and stack.cycled(stack.attention).count(self) < 2:
            return "its windows move between two distinct layers; add one, or set shift"
        return None
