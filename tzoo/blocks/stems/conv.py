import math

from torch import nn

from tzoo.blocks.limits import Few, Width
from tzoo.blocks.stems.base import FeatureProjection, Stem


class Conv(Stem):
    """Strided convolutions, each followed by GroupNorm and ReLU (Xiao et al., 2021).

    There is one for each prime factor of the patch size: 3 x 3 with stride 2 for a factor of 2.
    """

    width: Width = 48
    """Channels for the first factor. Each later one doubles them."""
    depth: Few = 1
    """Convolutions for each factor. All but the last are 3 x 3 with stride 1."""

    def build(self, channels: int, patch_size: int, dim: int) -> nn.Module:
        layers: list[nn.Module] = []
        for number, factor in enumerate(_prime_factors(patch_size) or [1]):
            for stride in [1] * (self.depth - 1) + [factor]:
                width, side = self.width << number, max(stride - 1, 1)
                convolution = nn.Conv2d(channels, width, 2 * side + 1, stride, side, bias=False)
                layers += [convolution, nn.GroupNorm(math.gcd(width, 8), width), nn.ReLU(True)]
                channels = width
        return FeatureProjection(nn.Sequential(*layers), channels, dim)


def _prime_factors(number: int) -> list[int]:
    smallest = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [smallest, *_prime_factors(number // smallest)] if smallest else []
