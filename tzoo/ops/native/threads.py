"""Runs compiled kernels on torch's own OpenMP threads.

Those threads spin between torch's calls, so a second pool, such as Numba's, would fight them.
"""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache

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


class Call:
    """Of the kernel at an address. Its maker keeps alive whatever the `arguments` point to."""

    def __init__(self, kernel: int, arguments: Sequence[int], parallel: bool = False) -> None:
        self.kernel, self.threads = kernel, torch.get_num_threads() if parallel else 1
        self.arguments = (ctypes.c_int64 * len(arguments))(*arguments)

    def __call__(self) -> None:
        if self.threads > 1 and (library := openmp()):
            library.GOMP_parallel(ctypes.c_void_p(self.kernel), self.arguments, self.threads, 0)
        else:
            _Kernel(self.kernel)(self.arguments)
