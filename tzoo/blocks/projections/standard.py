from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.linear import Linear
from tzoo.blocks.projections.base import Projection


class StandardProjection(Projection):
    """Queries, keys and values are linear maps of the input (Vaswani et al., 2017)."""

    bias: bool | None = None
    """These three maps have a bias; as the model's other maps if unset."""

    @property
    def is_plain(self) -> bool:  # type: ignore[override]
        return self.bias is None

    def build(self, stack: LayerOptions) -> nn.Module:
        return FusedHeads(stack, [stack.heads, stack.key_heads, stack.key_heads], self.bias)


class FusedHeads(Linear):
    """Several groups of heads, computed by one matrix product."""

    def __init__(self, stack: LayerOptions, heads: list[int], bias: bool | None = None) -> None:
        widths = [count * stack.head_width for count in heads]
        super().__init__(stack.dim, widths, stack.bias if bias is None else bias)
        self.heads, self.width = heads, stack.head_width

    def project(self, x: Tensor, context: Context) -> list[Tensor]:
        """From (batch, length, dim) to (batch, heads, length, width) for each group."""
        heads = context.tokenwise(self, x).view(*x.shape[:2], -1, self.width)
        return [part.transpose(1, 2) for part in heads.split_with_sizes(self.heads, 2)]
