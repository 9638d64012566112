"""Tensors that may be sharded as FSDP2 shards them: by rows, over the last axis of a mesh."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F


def is_sharded(tensor: Tensor) -> bool:
    # Not isinstance(tensor, DTensor): importing that class takes longer than a small run.
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """If it is sharded, all ranks must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def wholes(tensors: Sequence[Any]) -> list[Tensor]:
    """`whole` of each of these sharded tensors, in one exchange and without gradients."""
    if not tensors:
        return []
    group = tensors[0].device_mesh.get_all_groups()[-1]
    sizes = [-(-len(it) // group.size()) * it.shape[1:].numel() for it in tensors]
    rows = (it.detach().to_local().flatten() for it in tensors)
    own = torch.cat([F.pad(it, (0, size - len(it))) for it, size in zip(rows, sizes, strict=True)])
    pieces = own.new_empty(group.size(), len(own))
    dist.all_gather(list(pieces), own, group)
    return [
        padded.flatten()[: it.numel()].view(it.shape).to(it.dtype)
        for it, padded in zip(tensors, pieces.split(sizes, dim=1), strict=True)
    ]


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def own_part(like: Any, tensor: Tensor) -> Tensor:
    """The rows of `tensor`, which is whole or sharded, that this rank holds of `like`."""
    if is_sharded(tensor) or not is_sharded(like):
        return local(tensor)
    return _own_rows(tensor, like.device_mesh)


def from_part(like: Any, part: Tensor) -> Tensor:
    """The tensor that is sharded as `like` is, and of which this rank holds `part`."""
    return _assembled(part, like.device_mesh, like.shape) if is_sharded(like) else part


def sharded(tensor: Tensor, mesh: Any) -> Tensor:
    """Keeps a copy of this rank's rows, on its device. A scalar has none, and stays whole."""
    if not tensor.ndim:
        return tensor.detach()
    rows = _own_rows(tensor.detach(), mesh)
    rows = rows.to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    return _assembled(rows, mesh, tensor.shape)


def _own_rows(tensor: Tensor, mesh: Any) -> Tensor:
    width, place = -(-len(tensor) // mesh.size(mesh.ndim - 1)), mesh.get_coordinate()[-1]
    return tensor[place * width : (place + 1) * width]


def _assembled(rows: Tensor, mesh: Any, shape: torch.Size) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, placements, shape=shape, stride=stride)
