"""The product of int8 weights and inputs that are rounded to 16 bits, as in `tzoo.ops.int8_planes`.

It reads the weights as they are stored, and a row's result has the same bits in any batch.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import njit
from torch import Tensor

from tzoo.ops.int8_planes import LARGEST_INPUT, TINY
from tzoo.ops.native.integer_tile import SIDE, STRIDE, multiply_tile
from tzoo.ops.native.language import array, barrier, kernel, share
from tzoo.ops.native.threads import Call

_LARGEST_INPUT, _TINY = np.float32(LARGEST_INPUT), np.float32(TINY)
_CACHED_INPUTS = 2**17  # this many stay in a core's cache while all weights pass by
_exact: Any = njit(forceinline=True, error_model="numpy")


@_exact
def _round(x: Any, out: Any) -> Any:
    """Writes a row as multiples of the step that it returns."""
    top = np.int32(0)
    for i in range(len(x)):  # as integers, sizes keep their order, and NaN is the greatest
        top = max(top, np.int32(np.float32(x[i]).view(np.int32) & 0x7FFFFFFF))
    size = np.int32(top).view(np.float32)
    step = (_TINY if size < _TINY else size) / _LARGEST_INPUT
    for i in range(len(x)):
        out[i] = np.int32(np.rint(x[i] / step))
    return step


@_exact
def _rows(address: int, size: int, first: int, last: int) -> tuple[int, ...]:
    """The addresses of a tile's rows, of `size` bytes each. The `last` one fills a short tile."""
    return (
        address + size * first,
        address + size * min(first + 1, last),
        address + size * min(first + 2, last),
        address + size * min(first + 3, last),
    )


@partial(kernel, exact=True)
def _product(given: Any) -> None:
    count, width, outputs, padded = given[0], given[1], given[2], given[3]
    inputs, weights, sums, rounded = given[4], given[5], given[6], given[7]
    scales, bias = array(given[8], outputs, np.float32), array(given[9], outputs, np.float32)
    has_bias, steps = given[9] != 0, array(rounded + 2 * count * width, count, np.float32)
    start, end = share(count)
    for row in range(start, end):
        x = array(inputs + 4 * width * row, width, np.float32)
        steps[row] = _round(x, array(rounded + 2 * width * row, width, np.int16))
    barrier()
    start, end = share(padded // SIDE)
    start, end = start * SIDE, min(end * SIDE, outputs)
    scales, bias = scales[start:end], bias[start:end]
    block = _CACHED_INPUTS // width // SIDE * SIDE
    for first in range(0, count, block):
        last = min(first + block, count) - 1
        # The tiles of one group of weights fetch a later group between them.
        pace = -(-SIDE * STRIDE // ((last - first) // SIDE + 1))
        for column in range(start, end, SIDE):
            w, ahead = _rows(weights, width, column, outputs - 1), (column + 2 * SIDE) * width
            for row in range(first, last + 1, SIDE):
                out = _rows(sums + 4 * column, 4 * padded, row, last)
                xs = _rows(rounded, 2 * width, row, last)
                if last - row < 2:
                    multiply_tile(out[:2], xs[:2], w, width, (weights + ahead, pace))
                else:
                    multiply_tile(out, xs, w, width, (weights + ahead, pace))
                ahead += pace * (width // STRIDE)
        for row in range(first, last + 1):
            line, step = (
                array(sums + 4 * (row * padded + start), end - start, np.float32),
                steps[row],
            )
            for i in range(end - start):
                value = line[i] * scales[i] * step
                line[i] = value + bias[i] if has_bias else value


def product(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear(x, values * scales[:, None], bias)` in float32."""
    x, scales, bias = _floats(x), _floats(scales), None if bias is None else _floats(bias)
    outputs, width = values.shape
    count, padded = x.numel() // width, outputs + -outputs % SIDE
    out = x.new_empty((*x.shape[:-1], padded))
    rounded = x.new_empty(count * (width // 2 + 1))  # 16 bits for each input, and then each step
    operands = x.data_ptr(), values.data_ptr(), out.data_ptr(), rounded.data_ptr()
    vectors = scales.data_ptr(), 0 if bias is None else bias.data_ptr()
    Call(_product.address, (count, width, outputs, padded, *operands, *vectors), True)()
    return out if padded == outputs else out[..., :outputs].contiguous()


def _floats(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous().resolve_neg()
