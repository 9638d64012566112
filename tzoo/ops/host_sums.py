"""Adds up small CPU tensors over the processes of a job, without waiting for their devices."""

import logging
import os
import socket
from functools import lru_cache
from ipaddress import ip_address
from typing import Any

import torch.distributed as dist
from torch import Tensor


def summed_over_ranks(tensor: Tensor) -> Tensor:
    """All ranks must call this together."""
    group = _gloo_group(dist.group.WORLD)
    total = tensor.cuda() if group is None else tensor.clone()
    dist.all_reduce(total, group=group)
    return total.cpu()


@lru_cache(1)
def _gloo_group(world: Any) -> Any:
    """NCCL's sums wait for the device, so gloo runs beside it. None if gloo could not connect."""
    if "gloo" in dist.get_backend():
        return world
    nodes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(nodes, (socket.gethostname(), _has_gloo_address()))
    if len(dict(nodes)) == 1 or all(dict(nodes).values()):
        return dist.new_group(backend="gloo")
    if dist.get_rank() == 0:
        logging.getLogger("tzoo").warning(
            "A node's name leads to no address that the others can reach, so each step waits more "
            "often for the GPU. Set GLOO_SOCKET_IFNAME to the network's interface, such as eth0."
        )
    return None


def _has_gloo_address() -> bool:
    """gloo listens at the address of the node's name, which Debian and Ubuntu set to 127.0.1.1."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return True
    try:
        return not ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:
        return False
