"""Moves values between the host and a device without making the host wait."""

from collections.abc import Callable

import torch
from torch import Tensor

from tzoo.ops.hardware import has_float64


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to `device` without waiting. Of integers and booleans it keeps a copy for `on_host`.

    `tensor` may be changed at once, unless it is pinned: the device reads that one in place.
    """
    if not tensor.is_cpu or device.type == "cpu" or torch.compiler.is_compiling():
        return tensor.to(device)
    if tensor.dtype == torch.float64 and not has_float64(device):
        return with_host_copy(upload(tensor.float(), device), tensor.clone())
    if tensor.is_floating_point():
        return _send(tensor, device)[0]
    with torch.inference_mode(False):  # an inference tensor does not count its changes
        return with_host_copy(*_send(tensor, device))


def _send(tensor: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tensor on `device`, and the copy on the host that it was sent from."""
    if device.type != "cuda":
        return tensor.to(device), tensor.clone()
    pinned = tensor.contiguous().pin_memory()  # from pageable memory, CUDA may wait for its queue
    return pinned.to(device, non_blocking=True), pinned


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the CPU. Calling the result waits for it, but not for work queued since."""
    if not tensor.is_cuda:
        return tensor.cpu
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(tensor.device))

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


def _versions(*tensors: Tensor) -> list[int]:
    """How often each was changed in place, or 0 for an inference tensor."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
