"""Moves values between the host and a device without making the host wait."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tzoo.ops.hardware import has_float64


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to `device` without waiting. Integers and booleans keep their source for `on_host`."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    if tensor.dtype == torch.float64 and not has_float64(device):
        return with_host_copy(upload(tensor.float(), device), tensor)
    if device.type == "cuda" and not torch.compiler.is_compiling():
        # From pageable memory, CUDA may still wait for the work that is queued.
        moved = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    else:
        moved = tensor.to(device)
    return moved if tensor.is_floating_point() else with_host_copy(moved, tensor)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the CPU. Calling the result waits for it, but not for work queued since."""
    if not tensor.is_cuda:
        return tensor.cpu
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def result() -> Tensor:
        copied.synchronize()
        return copy

    return result


def with_host_copy(tensor: Tensor, copy: Tensor) -> Tensor:
    """Notes on a device's `tensor` that `copy`, on the CPU, has the same values."""
    if not torch.compiler.is_compiling():
        tensor._host_copy = copy, _versions(copy, tensor)  # type: ignore[attr-defined]
    return tensor


def is_on_host(tensor: Tensor) -> bool:
    """Whether `on_host` gives its values without waiting."""
    if tensor.is_cpu:
        return True
    copy, versions = getattr(tensor, "_host_copy", (None, None))
    return copy is not None and versions == _versions(copy, tensor)


def on_host(tensor: Tensor) -> Tensor:
    """The values on the CPU, to be read only. It waits unless `upload` made `tensor`."""
    if tensor.is_cpu or not is_on_host(tensor):
        return tensor.cpu()
    return tensor._host_copy[0]  # type: ignore[attr-defined]


def summed_over_ranks(tensor: Tensor) -> Tensor:
    """Adds up a CPU tensor of every process of a job. NCCL would wait for the device to do it."""
    group = None if "gloo" in dist.get_backend() else _gloo_group(dist.group.WORLD)
    dist.all_reduce(total := tensor.clone(), group=group)
    return total


@lru_cache(1)
def _gloo_group(world: Any) -> Any:
    return dist.new_group(backend="gloo")


def _versions(*tensors: Tensor) -> list[int]:
    """How often each was changed in place. Inference mode does not count."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
