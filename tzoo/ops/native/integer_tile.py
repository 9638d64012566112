"""The inner loop of the int8 product, in LLVM's own vectors.

LLVM does not find these instructions in a plain loop: one that multiplies and adds 32 pairs of
integers, and shuffles that total sixteen vectors at once.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tzoo.ops.native.language import typeless_intrinsic

SIDE = 4
"""A tile has this many rows of weights, and at most as many of inputs."""
STRIDE = 32
"""The values of a row that are read at once."""
_LANES = SIDE * SIDE
_BYTE, _SHORT, _INT, _LONG = map(ir.IntType, (8, 16, 32, 64))
_SUMS = ir.VectorType(_INT, _LANES)


@typeless_intrinsic
def multiply_tile(_: Any, outputs: Any, inputs: Any, weights: Any, width: Any, ahead: Any) -> Any:
    """Writes `inputs @ weights.T` in float32. Each is a tuple with the address of its rows.

    Weights are int8 and inputs int16. `ahead` is an address and a step, by which memory that
    comes next is fetched meanwhile.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        targets, xs, ws, (next_address, pace) = (
            cgutils.unpack_tuple(builder, values[at]) for at in (0, 1, 2, 4)
        )
        sums = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in range(len(xs) * SIDE)]
        with cgutils.for_range(builder, builder.udiv(values[3], _LONG(STRIDE))) as loop:
            _prefetch(builder, builder.add(next_address, builder.mul(pace, loop.index)))
            left = [_read(builder, it, _SHORT, loop.index) for it in xs]
            right = [_read(builder, it, _BYTE, loop.index) for it in ws]
            for at, total in enumerate(sums):
                pairs = _add_pairs(builder, builder.mul(left[at // SIDE], right[at % SIDE]))
                builder.store(builder.add(builder.load(total), pairs), total)
        floats = ir.VectorType(ir.FloatType(), _LANES)
        totals = [builder.sitofp(builder.load(it), floats) for it in sums]
        totals += [floats(None)] * (_LANES - len(totals))
        while len(totals) > 1:  # each sum is added up in the same order, wherever it lies
            halves = zip(totals[::2], totals[1::2], strict=True)
            totals = [builder.fadd(*_deinterleaved(builder, *pair)) for pair in halves]
        for row, target in enumerate(targets):
            found = _picked(builder, totals[0], totals[0], range(row * SIDE, (row + 1) * SIDE))
            builder.store(found, builder.inttoptr(target, found.type.as_pointer()), align=4)

    return types.void(outputs, inputs, weights, width, ahead), generate


def _read(builder: Any, address: Any, kind: Any, index: Any) -> Any:
    row = builder.inttoptr(address, ir.VectorType(kind, STRIDE).as_pointer())
    return builder.sext(
        builder.load(builder.gep(row, [index]), align=1), ir.VectorType(_INT, STRIDE)
    )


def _picked(builder: Any, first: Any, second: Any, places: range) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(places))(list(places)))


def _deinterleaved(builder: Any, first: Any, second: Any) -> list[Any]:
    return [_picked(builder, first, second, range(start, 2 * _LANES, 2)) for start in (0, 1)]


def _add_pairs(builder: Any, products: Any) -> Any:
    return builder.add(*_deinterleaved(builder, products, products))


def _prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, _BYTE.as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, _INT(0), _INT(3), _INT(1)])  # to read data, and keep it near
