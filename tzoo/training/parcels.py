"""Sends a worker's tensors to its parent without /dev/shm, of which Docker gives only 64 MB."""

import mmap
import os
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LARGEST_PIPED = 2**16  # bytes; a pipe holds this much, and is quicker than passing a file


def parcel(tensor: Tensor) -> Any:
    """Stands for `tensor` in a queue of `multiprocessing`, and comes out of it as that tensor."""
    if not (hasattr(os, "memfd_create") and tensor.numel()):
        return tensor
    flat = tensor.detach().contiguous().as_strided([tensor.numel()], [1])
    return _Parcel(flat.view(torch.uint8).numpy(), tensor.dtype, tensor.shape)


@dataclass
class _Parcel:
    content: np.ndarray
    dtype: torch.dtype
    shape: torch.Size

    def __reduce__(self) -> tuple[Any, ...]:
        content, kind = self.content, (self.dtype, self.shape)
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
