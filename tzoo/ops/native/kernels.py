"""The kernels of a decoding step, each compiled for the types that it is given.

A kernel takes a pointer to integers: sizes and addresses, in the order of its first line. Most end
in a table with the address of each operand for each row, so they need no strides and no shapes.
All arithmetic is in float32.
"""

from functools import cache
from typing import Any

import numpy as np

from tzoo.ops.native.language import array, call, exp, inlined, kernel, load, share, store

COPY, ADD, MULTIPLY, ADD_PRODUCT, RELU, SILU, TANH_GELU = range(7)
_ZERO, _ONE = np.float32(0), np.float32(1)
_LOWEST = np.finfo(np.float32).min
_MASKED = np.float32(-1e30)  # no score survives being added to a term below this
_GELU_SCALE, _GELU_CUBIC = np.float32(np.sqrt(8 / np.pi)), np.float32(0.044715)


@kernel
def sequence(given: Any) -> None:
    """Each row is a call: its kernel, its arguments and its threads."""
    for at in range(1, 1 + 3 * given[0], 3):
        call(given[at], given[at + 1], given[at + 2])


@inlined
def _apply(operation: int, x: Any, y: Any, z: Any) -> Any:
    if operation == ADD:
        return x + y
    if operation == MULTIPLY:
        return x * y
    if operation == ADD_PRODUCT:
        return x + y * z
    if operation == RELU:
        return _ZERO if x < 0 else x
    if operation == SILU:
        return x / (_ONE + exp(-x))
    if operation == TANH_GELU:
        return x / (_ONE + exp(-_GELU_SCALE * (x + _GELU_CUBIC * x * x * x)))
    return x


@cache
def elementwise(operation: int, out_type: Any, x_type: Any, y_type: Any, y_step: int) -> Any:
    """With a `y_step` of 0, y has one value for each row. z has the type of y."""

    def run(given: Any) -> None:
        width, rows = given[0], given[1]
        for at in range(2, 2 + 4 * rows, 4):
            out, x = array(given[at], width, out_type), array(given[at + 1], width, x_type)
            y, z = array(given[at + 2], width, y_type), array(given[at + 3], width, y_type)
            for i in range(width):
                store(out, i, _apply(operation, load(x, i), load(y, i * y_step), load(z, i)))

    return kernel(run)


@cache
def norm(dtype: Any, centres: bool, has_bias: bool) -> Any:
    """A layer norm if it `centres`, else an RMS norm."""

    def run(given: Any) -> None:
        eps, width, rows = array(given[0], 1, np.float32)[0], given[1], given[2]
        for at in range(3, 3 + 4 * rows, 4):
            out, x = array(given[at], width, dtype), array(given[at + 1], width, dtype)
            weight, bias = array(given[at + 2], width, dtype), array(given[at + 3], width, dtype)
            total = squares = _ZERO
            for i in range(width if centres else 0):
                total += load(x, i)
            mean = total / np.float32(width)
            for i in range(width):
                squares += (load(x, i) - mean) ** 2
            inverse = _ONE / np.sqrt(squares / np.float32(width) + eps)
            for i in range(width):
                scaled = (load(x, i) - mean) * inverse * load(weight, i)
                store(out, i, scaled + load(bias, i) if has_bias else scaled)

    return kernel(run)


@cache
def scatter(dtype: Any) -> Any:
    """Copies each row to `step` bytes times its index past its target, if that is below `size`."""

    def run(given: Any) -> None:
        step, size, width, rows = given[0], given[1], given[2], given[3]
        for at in range(4, 4 + 3 * rows, 3):
            index, x = array(given[at + 2], 1, np.int64)[0], array(given[at + 1], width, dtype)
            out = array(given[at] + index * step, width, dtype)
            for i in range(width if 0 <= index < size else 0):
                out[i] = x[i]

    return kernel(run)


@cache
def product(weight_type: Any, dtype: Any, has_scales: bool, has_bias: bool) -> Any:
    """`weight @ x * scales + bias` of a vector x in float32."""

    def run(given: Any) -> None:
        outputs, inputs = given[0], given[1]
        out, x = array(given[2], outputs, dtype), array(given[3], inputs, np.float32)
        weight = array(given[4], (outputs, inputs), weight_type)
        scales, bias = array(given[5], outputs, dtype), array(given[6], outputs, dtype)
        start, end = share(outputs)
        # Memory delivers several distant streams much faster than one.
        gap, last = (end - start + 3) // 4, end - 1
        for first in range(start, start + gap):
            second, third = min(first + gap, last), min(first + 2 * gap, last)
            fourth = min(first + 3 * gap, last)
            w0, w1, w2, w3 = weight[first], weight[second], weight[third], weight[fourth]
            s0 = s1 = s2 = s3 = _ZERO
            for i in range(inputs):
                s0 += load(w0, i) * x[i]
                s1 += load(w1, i) * x[i]
                s2 += load(w2, i) * x[i]
                s3 += load(w3, i) * x[i]
            for row, total in ((first, s0), (second, s1), (third, s2), (fourth, s3)):
                scaled = total * load(scales, row) if has_scales else total
                store(out, row, scaled + load(bias, row) if has_bias else scaled)

    return kernel(run)


@cache
def attention(dtype: Any, key_width: int, value_width: int) -> Any:
    """Each row is one query of one head. A masked key is not even read."""

    def run(given: Any) -> None:
        scale, keys = array(given[0], 1, np.float32)[0], given[1]
        key_step, value_step = given[2], given[3]
        start, end = share(given[4])
        for at in range(5 + 6 * start, 5 + 6 * end, 6):
            out, q = array(given[at], value_width, dtype), array(given[at + 1], key_width, dtype)
            k, v, term = given[at + 2], given[at + 3], array(given[at + 4], keys, np.float32)
            scratch = array(given[at + 5], keys + value_width, np.float32)
            weights, mixed, top, total = scratch[:keys], scratch[keys:], _LOWEST, _ZERO
            for j in range(keys):
                score = _ZERO
                if term[j] > _MASKED:
                    key = array(k + j * key_step, key_width, dtype)
                    for i in range(key_width):
                        score += load(q, i) * load(key, i)
                weights[j] = score * scale + term[j]
                top = max(top, weights[j])
            for j in range(keys):
                weights[j] = exp(weights[j] - top)
                total += weights[j]
            mixed[:] = 0
            for j in range(keys):
                if weights[j] != 0:
                    value, weight = array(v + j * value_step, value_width, dtype), weights[j]
                    for i in range(value_width):
                        mixed[i] += weight * load(value, i)
            for i in range(value_width):
                store(out, i, mixed[i] if mixed[i] == 0 else mixed[i] / total)

    return kernel(run)
