"""The LightningModule and its data module. They are exact under any `lightning.Trainer`."""

import copy
import math
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.models.base import Model
from tzoo.ops.hardware import keep_freed_memory
from tzoo.training import ranks, shards
from tzoo.training.adaptation import recompute_blocks
from tzoo.training.budget import Progress
from tzoo.training.config import NO_ACCUMULATION, Run, read_run
from tzoo.training.failures import Diverged
from tzoo.training.feed import EvaluationFeed, MicroBatch, Steps, TrainingFeed
from tzoo.training.memory import refuse_if_too_big
from tzoo.training.scoring import Scorer
from tzoo.training.setup import Setup, prepare


class Learner(LightningModule):
    """Trains `model` as its run says, and stops the trainer when the run's budget is spent."""

    def __init__(self, setup: Setup, compiles: bool = False, announces: bool = True) -> None:
        super().__init__()
        self.plan, self.settings, self.compiles = setup, setup.run.train, compiles
        self.announces = announces
        self.model: Model = setup.build_model()
        self.progress = Progress()
        self.row: dict[str, float] = {}
        """What was measured at the latest step."""
        self.twin: list[Model] = []  # in a list, so that it is no submodule
        """Where a sharded model's weights are gathered, since ranks evaluate at their own pace."""
        self._configured = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def setup(self, stage: str) -> None:
        strategy = self.trainer.strategy
        if isinstance(strategy, DDPStrategy):
            # A batch may leave parameters unused. This also keeps DDP from reordering its sums
            # after a process's first step, which would make a resumed run differ in rounding.
            strategy._ddp_kwargs.setdefault("find_unused_parameters", True)

    def configure_model(self) -> None:
        if self._configured:
            return
        self._configured = True
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            if self.device_mesh["tensor_parallel"].size() > 1:  # type: ignore[index]
                raise TzooError(
                    "tzoo shards by data, not by tensor. Pass ModelParallelStrategy("
                    "data_parallel_size=<all devices>, tensor_parallel_size=1)."
                )
            self.trainer.precision_plugin.convert_module(self.model)
            self.twin = [copy.deepcopy(self.model).eval()]
            shards.shard(self.model, self.device_mesh["data_parallel"])  # type: ignore[index]
        if self.settings.activation_checkpointing:
            recompute_blocks(self.model)
        if self.compiles:
            self.model.compile_blocks()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = self.settings.optimizer.build(self.model)
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
        # Makes Lightning unscale float16 gradients before they are clipped, fused or not.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        return optimizer

    def transfer_batch_to_device(
        self, micro_batch: MicroBatch, device: torch.device, _: int
    ) -> MicroBatch:
        return micro_batch.to(device)

    def on_train_start(self) -> None:
        if self.device.type == "cpu":
            keep_freed_memory()
        self._cold = True
        self.trainer.should_stop |= self.progress.finished(self.plan)
        self.restart_clock()

    def restart_clock(self) -> None:
        """What happened since the last step does not count as training time."""
        self._clock = _time_without_compilation()

    def training_step(self, micro_batch: MicroBatch, index: int) -> Tensor:
        if micro_batch.opens_step:
            self._count, self._tokens = ranks.totals(
                self.device, micro_batch.count, micro_batch.tokens
            )
            self._losses: list[Tensor] = []
        torch.default_generator.manual_seed(micro_batch.seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(micro_batch.seed)
        aux_losses: list[Any] = []
        weight = min(len(micro_batch.rows), 1)
        done = self.progress.step / max(self.progress.expected_steps(self.plan), 1)
        loss = self.plan.run.task.at(done).loss(self.model, micro_batch.batch, aux_losses)
        loss = loss * (weight / max(self._count, 1))
        self._losses.append(loss.detach())
        for aux_loss in aux_losses:
            loss = loss + weight * aux_loss.share(ranks.summed(weight * aux_loss.totals))
        # Lightning averages over passes and devices, but these shares are to be added.
        return loss * (self.trainer.accumulate_grad_batches * self.trainer.world_size)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        moved = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        self._norm = torch.nn.utils.get_total_norm([p.grad for p in moved], foreach=True)
        limit = self.settings.clip if gradient_clip_val is None else gradient_clip_val
        if limit and gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(moved, limit)
        elif limit and not (self._norm.is_cpu and shards.whole(self._norm) <= limit):
            torch.nn.utils.clip_grads_with_norm_(moved, limit, self._norm, foreach=True)

    def optimizer_step(self, epoch: int, index: int, optimizer: Any, closure: Any = None) -> None:
        progress = self.progress
        factor = self.settings.schedule.factor(progress.step, progress.expected_steps(self.plan))
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        optimizer.step(closure=closure)

        norm, loss = float(shards.whole(self._norm)), float(sum(self._losses))
        seconds = (_time_without_compilation() - self._clock) / self.trainer.world_size
        self.restart_clock()
        loss, seconds = ranks.totals(self.device, loss, seconds)
        # With float16 an overflowing gradient is routine: the scaler skips that step.
        if not math.isfinite(loss + (0 if self.trainer.precision == "16-mixed" else norm)):
            raise Diverged.at(progress.step + 1, loss, norm)
        progress.step += 1
        progress.tokens += int(self._tokens)
        progress.seconds += seconds
        if self._cold:
            progress.cold_tokens += int(self._tokens)
            progress.cold_seconds += seconds
            self._cold = False
        lr = optimizer.param_groups[0]["lr"]
        self.row = {"lr": lr, "train/loss": loss, "train/grad_norm": norm}
        self.trainer.should_stop |= progress.finished(self.plan)
        self.announce(self.row)

    def announce(self, values: dict[str, float]) -> None:
        """Gives values, which all ranks agree on, to Lightning's loggers and callbacks."""
        if self.announces:  # which takes as long as a small model's optimizer step
            self.log_dict(values, prog_bar=True, batch_size=1, sync_dist=not self.trainer.training)

    def on_validation_epoch_start(self) -> None:
        costly = self.settings.watches and self.plan.run.monitored.costly
        self._start_scoring("val", final=costly or self.trainer.state.fn != "fit")

    def on_test_epoch_start(self) -> None:
        self._start_scoring("test", final=True)

    def validation_step(self, micro_batch: MicroBatch, index: int) -> None:
        self._scorer.add(micro_batch)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        scores, progress = self._scorer.scores(), self.progress
        named = {f"{self._scorer.split}/{name}": value for name, value in scores.values.items()}
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.row = self.row | named
            if self._scorer.final or not any(m.costly for m in self.plan.run.task.metrics):
                progress.scores, progress.signatures = scores.values, scores.signatures
                progress.scored_step = progress.step
            if self.settings.watches:
                progress.judge(self.plan.run, scores.values)
                self.trainer.should_stop |= progress.finished(self.plan)
        del self._scorer
        for twin in self.twin:
            twin.cpu()
        self.announce(named)
        self.restart_clock()

    on_test_epoch_end = on_validation_epoch_end

    def _start_scoring(self, split: str, final: bool) -> None:
        for twin in self.twin:
            copies = twin.to(self.device).state_dict()
            for name, value in self.model.state_dict().items():
                copies[name].copy_(shards.whole(value))
        self._scorer = Scorer(self.unsharded, self.plan, split, self.trainer.precision, final)

    @property
    def unsharded(self) -> Model:
        """The model, or if it is sharded a whole copy as of the latest evaluation."""
        return self.twin[0] if self.twin else self.model

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["progress"] = asdict(self.progress)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress = Progress(**checkpoint["progress"])
        if self._trainer and "loops" in checkpoint:
            # Lightning counts passes, and their number in a step may have changed.
            passes = self.progress.step * self.trainer.accumulate_grad_batches
            counts = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            for key in ("total", "current"):
                counts[key] = dict.fromkeys(counts[key], passes)


class Feeds(LightningDataModule):
    """The run's data, split for whatever devices and accumulation the trainer has."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.plan = setup

    def setup(self, stage: str) -> None:
        """Lightning calls this before it sets up callbacks, which read these settings."""
        trainer, train = self.trainer, self.plan.run.train
        if stage != "fit" or not trainer:
            return
        if trainer.accumulate_grad_batches == 1:
            rows = math.ceil((train.batch_size or train.batch_tokens or 1) / trainer.world_size)
            trainer.accumulate_grad_batches = min(train.accumulate, rows)  # more would be empty
        coupled = self.plan.options.couples_batch or self.plan.run.task.couples_batch
        if coupled and trainer.accumulate_grad_batches > 1:
            raise TzooError(f"accumulate_grad_batches: {NO_ACCUMULATION}.")
        if (size := train.batch_size) and size < trainer.world_size:
            raise TzooError(
                f"train.batch_size: a batch of {size} cannot be split over {trainer.world_size} "
                "devices. It counts examples over all devices: raise it, or use fewer devices."
            )
        by_epoch = isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1
        if by_epoch and "val" in self.plan.data.splits:
            trainer.val_check_interval = self.plan.eval_every * trainer.accumulate_grad_batches
            trainer.check_val_every_n_epoch = None

    def train_dataloader(self) -> TrainingFeed:
        trainer, workers = self.trainer, self.plan.run.train.workers
        if not trainer:
            steps = Steps(self.plan, 0, 1, self.plan.run.train.accumulate)
            return TrainingFeed(steps, lambda: 0, 0, False)
        on_gpu = trainer.strategy.root_device.type == "cuda"
        if workers == "auto":
            workers = min(4, (psutil.cpu_count() or 1) // trainer.num_devices - 1) if on_gpu else 0
        steps = Steps(self.plan, *self._place(), trainer.accumulate_grad_batches)
        learner: Any = trainer.lightning_module
        return TrainingFeed(steps, lambda: learner.progress.step, max(workers, 0), on_gpu)

    def val_dataloader(self) -> Any:
        return self._evaluation("val")

    def test_dataloader(self) -> Any:
        return self._evaluation("test")

    def _evaluation(self, split: str) -> Any:
        known = split in self.plan.data.splits
        return EvaluationFeed(self.plan, split, *self._place()) if known else []

    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)


def build_lightning(run: Run | str | Path | dict[str, Any]) -> tuple[Learner, Feeds]:
    """The module and data module of a run. The trainer decides on devices and precision."""
    setup = prepare(read_run(run))
    refuse_if_too_big(setup, torch.device("cpu"), trains=False)
    return Learner(setup, compiles=setup.run.train.compile is True), Feeds(setup)


def _time_without_compilation() -> float:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return time.perf_counter() - (dynamo.calculate_time_spent()["total_wall_time"] if dynamo else 0)
