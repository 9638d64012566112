"""An int8 product, whose input rows are rounded to 16 bits and split into two planes of bytes.

With one plane, GPT-2's outliers would leave no resolution for its other channels. Also, the tiny
differences that padding causes would flip roundings, which later layers magnify.
"""

import torch
from torch import Tensor

from tzoo.ops.onednn import ZERO_POINT, int8_product

LARGEST_INPUT = 257 * 127
_OFFSET = 257 * ZERO_POINT + 0.5  # makes both bytes unsigned, and a truncation round
TINY = 1e-30  # stands in for the size of a row of zeros


def product(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear(x, values * scales[:, None], bias)` in float32."""
    rows = x.reshape(-1, x.shape[-1])
    steps = rows.abs().amax(-1, keepdim=True).clamp_min_(TINY).div_(LARGEST_INPUT)
    sums = int8_product(_bytes((rows / steps).add_(_OFFSET)), values, scales.float())
    halves = sums.view(2, -1, sums.shape[1])
    add = Tensor.add if torch.compiler.is_compiling() else Tensor.add_
    out = add(halves[0], halves[1], alpha=256).mul_(steps)
    return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], -1)


def _bytes(numbers: Tensor) -> Tensor:
    """The low bytes of all rows, and then the high ones, of numbers from 0 to 65,535."""
    if torch.compiler.is_compiling():  # ONNX has no cast that wraps around
        high = (numbers / 256).floor()
        return torch.cat([numbers.floor() - 256 * high, high])
    whole, planes = numbers.int(), numbers.new_empty(2, *numbers.shape, dtype=torch.uint8)
    planes[0].copy_(whole)
    planes[1].copy_(whole.bitwise_right_shift_(8))
    return planes.flatten(0, 1)
