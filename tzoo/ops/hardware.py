"""What the machine at hand is good at."""

import ctypes
import os
import platform
from functools import cache

import torch
from torch import Tensor

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # from glibc's malloc.h


@cache
def has_fast_bf16(device: torch.device | str) -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is far slower than float32."""
    kind = torch.device(device).type
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities() if kind == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matrix product of `x` runs, under autocast or not."""
    kind = x.device.type
    if kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def keep_freed_memory() -> None:
    """Makes this process reuse the memory of freed tensors.

    By default glibc hands each large block back to the system, so that every training step pays
    again for the page faults of all its activations.
    """
    # oneDNN keeps a megabyte for each of its last 1,024 shapes: gigabytes, once lengths vary.
    for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache_size, "192")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_TOP_PAD, 2**24)
