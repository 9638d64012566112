from pydantic import PositiveFloat
from torch import nn

from tzoo.blocks.norms.base import Norm


class LayerNorm(Norm):
    """Centres and scales each token (Ba et al., 2016)."""

    eps: PositiveFloat = 1e-5
    """Added to the variance."""

    def build(self, dim: int, bias: bool) -> nn.Module:
        return nn.LayerNorm(dim, self.eps, bias=bias)
