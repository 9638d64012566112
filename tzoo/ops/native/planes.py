"""`tzoo.ops.int8_planes`, with each of its steps in one pass.

They give the same bits as torch's dozen passes, so no result depends on which of the two ran.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tzoo.ops.int8_planes import LARGEST_INPUT, OFFSET, TINY
from tzoo.ops.native.language import array, kernel, share
from tzoo.ops.native.threads import Call

_LARGEST_INPUT, _OFFSET, _TINY = map(np.float32, (LARGEST_INPUT, OFFSET, TINY))
_VALUES_FOR_THREADS = 2**13


@partial(kernel, exact=True)
def _split(given: Any) -> None:
    count, width = given[0], given[1]
    rows, bits = (
        array(given[2], (count, width), np.float32),
        array(given[2], (count, width), np.int32),
    )
    planes, steps = array(given[3], (2, count, width), np.uint8), array(given[4], count, np.float32)
    start, end = share(count)
    for row in range(start, end):
        x, words, low, high, top = rows[row], bits[row], planes[0, row], planes[1, row], np.int32(0)
        for i in range(width):  # as integers, sizes keep their order, and NaN is the greatest
            top = max(top, np.int32(words[i] & 0x7FFFFFFF))
        size = np.int32(top).view(np.float32)
        step = steps[row] = (_TINY if size < _TINY else size) / _LARGEST_INPUT
        for i in range(width):
            whole = np.int32(x[i] / step + _OFFSET)
            low[i], high[i] = whole & 255, whole >> 8


@partial(kernel, exact=True)
def _join(given: Any) -> None:
    count, width, has_bias = given[0], given[1], given[4] != 0
    sums, steps = array(given[2], (2, count, width), np.float32), array(given[3], count, np.float32)
    bias = array(given[4], width, np.float32)
    start, end = share(count)
    for row in range(start, end):
        low, high, step = sums[0, row], sums[1, row], steps[row]
        for i in range(width):
            value = (low[i] + np.float32(256) * high[i]) * step
            low[i] = value + bias[i] if has_bias else value


def split(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The two planes of these float32 rows, one after the other, and each row's step."""
    rows = rows.contiguous()
    count, width = rows.shape
    planes, steps = rows.new_empty(2 * count, width, dtype=torch.uint8), rows.new_empty(count, 1)
    arguments = count, width, rows.data_ptr(), planes.data_ptr(), steps.data_ptr()
    Call(_split.address, arguments, count * width >= _VALUES_FOR_THREADS)()
    return planes, steps


def join(sums: Tensor, steps: Tensor, bias: Tensor | None) -> Tensor:
    """The result of the whole rows, written over that of their low plane."""
    sums, bias = sums.contiguous(), None if bias is None else bias.float().contiguous()
    count, width = len(steps), sums.shape[1]
    addresses = sums.data_ptr(), steps.data_ptr(), 0 if bias is None else bias.data_ptr()
    Call(_join.address, (count, width, *addresses), count * width >= _VALUES_FOR_THREADS)()
    return sums[:count]
