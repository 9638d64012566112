"""Runs compiled kernels on torch's own OpenMP threads.

Those threads spin between torch's calls, so a second pool, such as Numba's, would fight them.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.util import find_spec

import torch

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def openmp() -> ctypes.CDLL | None:
    """The runtime that torch is linked with, if it has GNU OpenMP's entry point."""
    library = ctypes.CDLL(torch._C.__file__) if sys.platform == "linux" else None
    if library is None or not hasattr(library, "GOMP_parallel"):
        return None
    library.GOMP_parallel.restype = None
    return library


@cache
def available() -> bool:
    return openmp() is not None and find_spec("numba") is not None


def bind(kernel: int, arguments: Iterable[int], parallel: bool = False) -> Callable[[], None]:
    """A call of the kernel at this address. The caller keeps alive what `arguments` point to."""
    numbers = list(arguments)
    packed = (ctypes.c_int64 * len(numbers))(*numbers)
    if parallel and (library := openmp()) and (threads := torch.get_num_threads()) > 1:
        return partial(library.GOMP_parallel, ctypes.c_void_p(kernel), packed, threads, 0)
    return partial(_Kernel(kernel), packed)
