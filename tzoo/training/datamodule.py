"""A run's data for Lightning, split for whatever devices and accumulation the trainer has."""

import math
from typing import Any

from lightning.pytorch import LightningDataModule

from tzoo.core.errors import TzooError
from tzoo.ops.hardware import usable_cpus
from tzoo.training.config import NO_ACCUMULATION
from tzoo.training.loaders import EvaluationLoader, StepDataset, TrainingLoader
from tzoo.training.setup import Setup

_MOST_COPYING, _MOST_DECODING = 4, 16  # workers for each device


class RunDataModule(LightningDataModule):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.prepared = setup

    def setup(self, stage: str) -> None:
        """Lightning calls this before it sets up callbacks, which read these settings."""
        trainer, train = self.trainer, self.prepared.run.train
        if stage != "fit" or not trainer:
            return
        if trainer.accumulate_grad_batches == 1:
            rows = math.ceil((train.batch_size or train.batch_tokens or 1) / trainer.world_size)
            trainer.accumulate_grad_batches = min(train.accumulate, rows)  # more would be empty
        coupled = self.prepared.options.couples_batch or self.prepared.run.task.couples_batch
        if coupled and trainer.accumulate_grad_batches > 1:
            raise TzooError(f"accumulate_grad_batches: {NO_ACCUMULATION}.")
        if (size := train.batch_size) and size < trainer.world_size:
            raise TzooError(
                f"train.batch_size: a batch of {size} cannot be split over {trainer.world_size} "
                "devices. It counts examples over all devices: raise it, or use fewer devices."
            )
        by_epoch = isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1
        if by_epoch and "val" in self.prepared.data.splits:
            trainer.val_check_interval = self.prepared.eval_every * trainer.accumulate_grad_batches
            trainer.check_val_every_n_epoch = None

    def train_dataloader(self) -> TrainingLoader:
        trainer, workers = self.trainer, self.prepared.run.train.workers
        if not trainer:
            steps = StepDataset(self.prepared, 0, 1, self.prepared.run.train.accumulate)
            return TrainingLoader(steps, lambda: 0, 0, False)
        on_gpu = trainer.strategy.root_device.type == "cuda"
        if workers == "auto":
            # A CPU decodes on the trainer's own threads, which workers would only slow down.
            most = _MOST_DECODING if self.prepared.data.splits["train"].is_slow else _MOST_COPYING
            workers = min(most, usable_cpus() // trainer.num_devices - 1) if on_gpu else 0
        steps = StepDataset(self.prepared, *self._place(), trainer.accumulate_grad_batches)
        module: Any = trainer.lightning_module
        return TrainingLoader(steps, lambda: module.progress.step, max(workers, 0), on_gpu)

    def val_dataloader(self) -> Any:
        return self._evaluation("val")

    def test_dataloader(self) -> Any:
        return self._evaluation("test")

    def _evaluation(self, split: str) -> Any:
        known = split in self.prepared.data.splits
        return EvaluationLoader(self.prepared, split, *self._place()) if known else []

    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
