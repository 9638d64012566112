"""What the kernels are written in: Numba, with bfloat16, addresses and OpenMP's thread numbers."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from llvmlite.binding import add_symbol, get_host_cpu_name
from numba import carray, cfunc, njit, types
from numba.extending import intrinsic, overload
from xxhash import xxh64_hexdigest

from tzoo.ops.native.threads import openmp

# NumPy has no bfloat16, so its bits are held as uint16.
HELD_AS = {
    torch.float32: np.float32,
    torch.bfloat16: np.uint16,
    torch.int8: np.int8,
    torch.bool: np.uint8,
}
# Sums may be reordered, which lets them use vectors. Infinities and NaN keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_SIGNATURE = types.void(types.CPointer(types.int64))

inlined: Any = njit(forceinline=True, **_OPTIONS)
typeless_intrinsic: Any = (
    intrinsic  # its callers pass no typing context, which its own type overlooks
)


def kernel(function: Callable[[Any], None], exact: bool = False) -> Any:
    """Compiles a function of a pointer to its integer arguments. Keep the result to call it.

    An `exact` one rounds as it is written.
    """
    # Numba files its cache by name. Processes that add to one file at once may mix its entries up.
    variant = [cell.cell_contents for cell in function.__closure__ or ()], get_host_cpu_name()
    function.__qualname__ += f"_{xxh64_hexdigest(repr(variant).encode())}"
    options: dict[str, Any] = _OPTIONS | ({"fastmath": False} if exact else {})
    compiled = partial(cfunc, _SIGNATURE, **options)
    try:
        return compiled(cache=True)(function)
    except Exception:  # Numba has no folder to keep it in, or a damaged file there
        return compiled()(function)


def _from_openmp(name: str, signature: Any) -> Any:
    add_symbol(f"tzoo_{name}", ctypes.cast(getattr(openmp(), name), ctypes.c_void_p).value)
    return types.ExternalFunction(f"tzoo_{name}", signature)


_thread = _from_openmp("omp_get_thread_num", types.int32())
_threads = _from_openmp("omp_get_num_threads", types.int32())
barrier = _from_openmp("GOMP_barrier", types.void())
_in_parallel = _from_openmp(
    "GOMP_parallel", types.void(types.voidptr, types.voidptr, types.uint32, types.uint32)
)


@inlined
def share(count: int) -> tuple[int, int]:
    """Where this thread's part of `count` items starts and ends."""
    return count * _thread() // _threads(), count * (_thread() + 1) // _threads()


@typeless_intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate


@typeless_intrinsic
def _call_alone(_: Any, kernel: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [values[1].type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(kernel, arguments), generate


@inlined
def call(kernel: int, arguments: int, threads: int) -> None:
    """Runs another kernel, which is given by its address and that of its arguments."""
    if threads > 1:
        _in_parallel(_pointer(kernel), _pointer(arguments), threads, 0)
    else:
        _call_alone(kernel, _pointer(arguments))


@inlined
def array(address: int, shape: Any, dtype: Any) -> Any:
    return carray(_pointer(address), shape, dtype)


def load(values: Any, index: int) -> Any:
    """`values[index]` as float32."""


def store(values: Any, index: int, value: Any) -> None:
    """Sets `values[index]` to the nearest value that it can hold."""


@overload(load, jit_options={"forceinline": True})
def _load(values: Any, index: Any) -> Any:
    def bfloat16(values: Any, index: Any) -> Any:
        return np.uint32(np.uint32(values[index]) << 16).view(np.float32)

    def other(values: Any, index: Any) -> Any:
        return np.float32(values[index])

    return bfloat16 if values.dtype == types.uint16 else other


@overload(store, jit_options={"forceinline": True})
def _store(values: Any, index: Any, value: Any) -> Any:
    def bfloat16(values: Any, index: Any, value: Any) -> Any:
        bits = np.float32(value).view(np.uint32)
        nearest_even = np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        values[index] = 0x7FC0 if value != value else nearest_even

    def other(values: Any, index: Any, value: Any) -> Any:
        values[index] = value

    return bfloat16 if values.dtype == types.uint16 else other


# The Taylor series of 2 ** x, from its last term. Between -0.5 and 0.5 it is exact in float32.
_SERIES = tuple(np.cumprod([1, *(np.log(2) / np.arange(1, 8))])[::-1].astype(np.float32))
_LOG2_E, _HALF, _LIMIT = np.float32(np.log2(np.e)), np.float32(0.5), np.float32(126)


@inlined
def exp(x: Any) -> Any:
    """Unlike the C library's, it runs on vectors. It is 0 or infinite from 2 ** ±126 on."""
    power = x * _LOG2_E
    whole = np.floor((power if abs(power) < _LIMIT else _LIMIT) + _HALF)
    total = np.float32(0)
    for term in _SERIES:
        total = total * (power - whole) + term
    total *= np.int32((np.int32(whole) + 127) << 23).view(np.float32)
    return np.float32(0) if power <= -_LIMIT else np.float32(np.inf) if power >= _LIMIT else total
