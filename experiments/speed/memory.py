"""The peak memory of this process."""

import ctypes
import gc
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch


def _status(*fields: str) -> list[int]:
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return [int(lines[field].split()[0]) * 1024 for field in fields]


def whole_peak() -> int:
    """The most bytes that were ever resident, libraries included."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def peak() -> int:
    """The most bytes since `reset_peak`: of tensors on a GPU, else resident and backed by no file.

    Off Linux it is `whole_peak`, which cannot be reset.
    """
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    if sys.platform != "linux":
        return whole_peak()
    highest, of_files = _status("VmHWM", "RssFile")
    return highest - of_files


def reset_peak() -> None:
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def release() -> None:
    """Hands freed memory back to the system, so that it does not count as held."""
    gc.collect()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
