"""Sends a worker's tensors to its parent without /dev/shm, of which Docker gives only 64 MB."""

import mmap
import os
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any

import torch
from torch import Tensor

_LARGEST_PIPED = 2**16  # bytes; a pipe holds this much, and is quicker than passing a file


def parcel(tensor: Tensor) -> Any:
    """Stands for `tensor` in a queue of `multiprocessing`, and comes out of it as that tensor."""
    return _Parcel(tensor) if hasattr(os, "memfd_create") and tensor.numel() else tensor


@dataclass
class _Parcel:
    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        content = self.tensor.contiguous().view(-1).view(torch.uint8).numpy()
        kind = self.tensor.dtype, self.tensor.shape
        if len(content) <= _LARGEST_PIPED:
            return _from_bytes, (bytearray(content), *kind)
        with os.fdopen(os.memfd_create("batch"), "wb") as file:  # in memory, on no file system
            file.write(content.data)
            file.flush()
            return _from_file, (DupFd(file.fileno()), *kind)


def _from_bytes(content: Any, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape)


def _from_file(descriptor: Any, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    with os.fdopen(descriptor.detach(), "r+b") as file:
        return _from_bytes(mmap.mmap(file.fileno(), 0), dtype, shape)
