"""Lightning's strategies, with checkpoints that every rank helps to write and to read."""

from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import (
    DDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)

from tzoo.training import ranks
from tzoo.training.checkpoint_io import RunCheckpointIO


class _WithRunCheckpoints(Strategy):
    """Lightning calls its CheckpointIO on rank 0 alone, and under FSDP2 not at all."""

    checkpoint_io: RunCheckpointIO
    # Loading fills the model and the optimizer in place, so both must exist, on their device.
    restore_checkpoint_after_setup = True
    lightning_restore_optimizer = True

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        if self.checkpoint_io.owns(filepath):
            self.checkpoint_io.save_checkpoint(checkpoint, filepath)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=True)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        self.optimizers[0].load_state_dict(checkpoint["optimizer_states"][0])


class SingleDevice(_WithRunCheckpoints, SingleDeviceStrategy):
    pass


class Ddp(_WithRunCheckpoints, DDPStrategy):
    pass


class Fsdp(_WithRunCheckpoints, ModelParallelStrategy):
    pass


def placement(shards: bool, device: torch.device, io: RunCheckpointIO) -> dict[str, Any]:
    """The arguments of a trainer for this process, alone or as a rank of the job it has joined."""
    if not ranks.joined():
        plugins = [io, LightningEnvironment()]
        return {"devices": 1, "strategy": SingleDevice(device), "plugins": plugins}
    local = ranks.local_size()
    return {
        "devices": local,
        "num_nodes": ranks.size() // local,
        "plugins": [io, TorchElasticEnvironment()],
        # A batch may leave parameters unused. Looking for them also keeps DDP from reordering its
        # sums after a process's first step, which would make a resumed run differ in rounding.
        "strategy": Fsdp(data_parallel_size=ranks.size(), tensor_parallel_size=1)
        if shards
        else Ddp(find_unused_parameters=True),
    }
