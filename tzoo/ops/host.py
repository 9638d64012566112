"""Lets the host read a batch's integers, such as its lengths, without waiting for the device."""

import torch
from torch import Tensor

from tzoo.ops.hardware import has_float64


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to `device` without waiting. Integers and booleans keep their source for `on_host`."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    narrowed = tensor.dtype == torch.float64 and not has_float64(device)
    # Only CUDA is known to have read pageable memory by the time that the call returns.
    moved = (tensor.float() if narrowed else tensor).to(device, non_blocking=device.type == "cuda")
    if narrowed or not tensor.is_floating_point():
        moved._uploaded_from = tensor, _versions(tensor, moved)  # type: ignore[attr-defined]
    return moved


def on_host(tensor: Tensor) -> Tensor:
    """The values on the CPU, to be read only. It waits unless `upload` made `tensor`."""
    source, versions = getattr(tensor, "_uploaded_from", (None, None))
    unchanged = source is not None and versions == _versions(source, tensor)
    return source if unchanged else tensor.cpu()


def _versions(*tensors: Tensor) -> list[int]:
    """How often each was changed in place. Inference mode does not count."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
