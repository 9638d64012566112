"""FSDP2, and tensors that may be sharded by it: split along their first dimension, by rank."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from tzoo.training import ranks

if TYPE_CHECKING:
    from tzoo.models.base import Model


def shard(model: "Model", mesh: Any) -> None:
    """Shards the model in place, so that a device holds one whole block at a time."""
    from torch.distributed.fsdp import fully_shard

    for module in [*model.blocks(), model]:
        fully_shard(module, mesh=mesh)


def is_sharded(tensor: Tensor) -> bool:
    # Not isinstance(tensor, DTensor): importing that class takes longer than a small run.
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def own_part(like: Tensor, tensor: Tensor) -> Tensor:
    """The rows of `tensor`, which is whole or sharded, that this rank holds of `like`."""
    if is_sharded(tensor) or not is_sharded(like):
        return local(tensor)
    width = -(-len(like) // ranks.size())
    return tensor[ranks.rank() * width : (ranks.rank() + 1) * width]


def from_part(like: Any, part: Tensor) -> Tensor:
    """The tensor that is sharded as `like` is, and of which this rank holds `part`."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(part, mesh, placements, shape=like.shape, stride=like.stride())
