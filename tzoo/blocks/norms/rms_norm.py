import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from tzoo.blocks.norms.base import Norm


class RmsNorm(Norm):
    """Scales each token by its root mean square (Zhang and Sennrich, 2019)."""

    eps: PositiveFloat = 1e-6
    """Added to the mean square."""

    def build(self, dim: int, bias: bool) -> nn.Module:
        return RootMeanSquare(dim, self.eps)


class RootMeanSquare(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast the input may be narrower than the weight, which the fused kernel refuses.
        return torch.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)
