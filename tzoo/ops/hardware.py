"""What the machine at hand is good at."""

import ctypes
import gc
import math
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from tzoo.core.process import environment

# oneDNN keeps a kernel for each of its last 1,024 shapes: gigabytes, once lengths vary. They also
# lie scattered over the heap, so freed tensors cannot merge.
# A step needs 25 to 70 of them, and compiles them all again if even one does not fit.
_ONEDNN_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96", "LRU_CACHE_CAPACITY": "64"}
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4  # from glibc's malloc.h
_MALLOC_VARIABLES = {
    f"MALLOC_{name}_" for name in ("TRIM_THRESHOLD", "TOP_PAD", "MMAP_THRESHOLD", "MMAP_MAX")
}
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 2**24}
# glibc's defaults, with the two thresholds that it reaches by itself once large blocks are freed.
_RETURNING = {_MMAP_MAX: 2**16, _TOP_PAD: 2**17, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
_WITHOUT_FLOAT64 = {"mps"}
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_malloc: dict[int, int] = {}  # the settings in force


def default_device() -> torch.device:
    """A CUDA card that torch has kernels for, or Apple's GPU, or else the CPU."""
    if torch.cuda.is_available():
        if not (problem := lacking_kernels(0)):
            return torch.device("cuda", 0)
        warnings.warn(f"{problem} Until then, tzoo runs on the CPU.", stacklevel=1)
    return torch.device("mps", 0) if torch.backends.mps.is_available() else torch.device("cpu")


def lacking_kernels(index: int) -> str | None:
    """Why this build of torch cannot use a CUDA card that it sees, and what would, if so."""
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later cards of its own generation, and PTX on all later cards.
    runs = (
        (int(high), int(low)) <= (major, minor) and (kind == "compute" or int(high) == major)
        for kind, high, low in built
    )
    if not built or any(runs):  # AMD's cards have other names
        return None
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(sm_{major}{minor}). Install a build that has, from pytorch.org"
        + (": those for CUDA 12.6 go back to sm_50." if (major, minor) < (7, 5) else ".")
    )


def has_float64(device: torch.device) -> bool:
    return device.type not in _WITHOUT_FLOAT64


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Puts the random state of the CPU and of `device` back as it was."""
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def synchronize(device: torch.device) -> None:
    """Waits for all the work that is queued on `device`."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def usable_cpus() -> int:
    """The logical CPUs that this process may use, under its affinity and a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # there is no such file, or the quota is "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        return min(count or 1, math.ceil(quota / period))
    return count or 1


def has_fast_fp16(device: torch.device) -> bool:
    """Whether it has tensor cores, which came with the V100."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)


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
    """Makes this process reuse the memory of freed tensors, for good. Only for tzoo's own.

    By default glibc hands each large block back to the system, so that every training step pays
    again for the page faults of all its activations.
    """
    os.environ.update(_unset(_ONEDNN_CACHES))
    _tune_malloc(_KEEPING)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """`keep_freed_memory` while it is open. Then the memory goes back to the system."""
    if _malloc == _KEEPING:  # an outer call has done it, and is the one to undo it
        yield
        return
    with small_onednn_caches():
        _tune_malloc(_KEEPING)
        try:
            yield
        finally:
            _tune_malloc(_RETURNING)
            release_freed_memory()


def small_onednn_caches() -> AbstractContextManager[None]:
    """oneDNN sizes each cache of compiled shapes when it is first used. Use it first in here."""
    return environment(_unset(_ONEDNN_CACHES))


def release_freed_memory() -> None:
    """Hands back to the system the pages that freed tensors left."""
    if libc := _glibc():
        libc.malloc_trim(0)


def collect_garbage() -> None:
    """Frees what only cycles hold, such as a finished trainer with its tensors and open files."""
    gc.collect()
    release_freed_memory()


def _unset(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in os.environ}


def _tune_malloc(settings: dict[int, int]) -> None:
    # Settings cannot be read back, so those that the user made must never be overwritten.
    tuned = _MALLOC_VARIABLES & os.environ.keys() or "malloc" in os.getenv("GLIBC_TUNABLES", "")
    if not tuned and (libc := _glibc()):
        for parameter, value in settings.items():
            libc.mallopt(parameter, value)
    _malloc.clear()
    _malloc.update(settings)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
