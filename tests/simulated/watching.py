"""What a stretch of code did on the simulated device."""

import os
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from tzoo.core.shipped import ROOT
from tzoo.ops import host

_PACKAGE = str(ROOT / "tzoo")


class Attention(NamedTuple):
    """One forward call of an attention kernel."""

    kernel: str
    """`sdpa`, `varlen` or `flex`."""
    backend: str
    """`flash`, `efficient`, `cudnn` or `math`, as torch chose for this card; `triton` for flex."""
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    dtype: torch.dtype
    masked: bool = False
    """It was given a mask or a bias as a tensor."""
    causal: bool = False
    dropout: float = 0.0
    keyless_rows: int = 0
    blocks: tuple[int, int, int] | None = None
    """For flex: how many blocks were full, partly masked and skipped."""


@dataclass
class Seen:
    syncs: Counter[str] = field(default_factory=Counter)
    """Each time that the host waited for the device, as `tzoo/file.py:12 nonzero`."""
    operators: Counter[str] = field(default_factory=Counter)
    """The operators that ran on the device, without views."""
    dtypes: set[torch.dtype] = field(default_factory=set)
    """The types that those operators read."""
    attention: list[Attention] = field(default_factory=list)
    uploaded: Counter[torch.dtype] = field(default_factory=Counter)
    """The bytes that were copied to the device."""

    @property
    def kernels(self):
        """Such as `{"sdpa:flash", "flex:triton"}`."""
        return {f"{call.kernel}:{call.backend}" for call in self.attention}


watchers = []
unreached = set()
"""The events that were recorded since the host last waited."""


@contextmanager
def watch():
    seen = Seen()
    watchers.append(seen)
    try:
        yield seen
    finally:
        watchers.pop()


@contextmanager
def unwatched():
    """For the work of a stand-in, which a real kernel does in one launch."""
    paused, watchers[:] = [*watchers], []
    try:
        yield
    finally:
        watchers[:] = paused


def note_sync(cause):
    unreached.clear()
    for seen in watchers:
        seen.syncs[f"{source_line()} {cause}"] += 1


def note_attention(kernel, backend, q, k, **facts):
    for seen in watchers:
        seen.attention.append(
            Attention(kernel, backend, (*q.shape,), (*k.shape,), q.dtype, **facts)
        )


def source_line():
    """The innermost line of tzoo or of a test that is running, above the helpers that copy."""
    frame = sys._getframe()
    while frame := frame.f_back:
        path = frame.f_code.co_filename
        ours = path.startswith(_PACKAGE) or Path(path).name.startswith("test_")
        if ours and path != host.__file__:
            return f"{os.path.relpath(path, ROOT)}:{frame.f_lineno}"
    return "elsewhere"
