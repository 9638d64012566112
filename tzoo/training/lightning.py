"""The LightningModule of a run. It is exact under any `lightning.Trainer`."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tzoo.core.errors import TzooError
from tzoo.models.base import Model
from tzoo.ops import shards
from tzoo.ops.host import download
from tzoo.training import ranks, sharding
from tzoo.training.adaptation import recompute_blocks
from tzoo.training.averaging import WeightAverage, restore_raw_weights
from tzoo.training.budget import Progress
from tzoo.training.callbacks import check_callbacks, check_trainers_average, make_callbacks
from tzoo.training.config import Run, read_run
from tzoo.training.datamodule import RunDataModule
from tzoo.training.failures import Diverged
from tzoo.training.loaders import MicroBatch
from tzoo.training.lr_scheduler import BudgetLR
from tzoo.training.memory import refuse_if_too_big
from tzoo.training.rounding import CompensatedUpdates
from tzoo.training.scoring import Scorer, Scores
from tzoo.training.setup import Setup, prepare

# The scale starts at 2**16 and halves at each overflow. Below this, no scale will help.
_LEAST_LOSS_SCALE = 2.0**-8


class RunModule(LightningModule):
    """Trains `model` as its run says, and stops the trainer when the run's budget is spent."""

    def __init__(
        self,
        setup: Setup,
        compiles: bool = False,
        average: WeightAverage | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        super().__init__()
        self.prepared, self.settings, self.compiles = setup, setup.run.train, compiles
        self.average, self._callbacks = average, callbacks
        # A model that is to be sharded is built in `setup`, once the ranks have met.
        self.model: Model = setup.outline if self.settings.shards else setup.build_model()
        self.progress = Progress()
        self.row: dict[str, float] = {}
        """What was measured at the latest step."""
        self.validated: dict[int, Scores] = {}
        """By its step, the complete validation of the weights that the run would end with."""
        self.logs_to_lightning = True
        """False without loggers or callbacks: logging takes as long as a small optimizer step."""
        self.gathers_average = True
        """Saves the average whole, since Lightning shards only weights and optimizer state."""
        self._fsdp: sharding.FullySharded | None = None
        self._is_set_up, self._configured, self._format = False, False, setup.run.format

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    @property
    def scored(self) -> Model:
        """The model as a `Scorer` takes it: with the same weights, but without FSDP's hooks."""
        return self._fsdp.plain() if self._fsdp else self.model

    # Setting up

    def configure_callbacks(self) -> Sequence[Callback]:
        trainer = self.trainer
        if trainer.state.fn == "fit":
            check_callbacks([*trainer.callbacks, *self._callbacks], self.prepared, trainer)  # type: ignore[attr-defined]
            sharded = isinstance(trainer.strategy, ModelParallelStrategy)
            check_trainers_average(trainer, self.average is not None, sharded)
        return self._callbacks

    def setup(self, stage: str) -> None:
        self._is_set_up, self._mesh = True, None
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            if self.device_mesh["tensor_parallel"].size() > 1:  # type: ignore[index]
                raise TzooError(
                    "tzoo shards by data, not by tensor. Pass ModelParallelStrategy("
                    "data_parallel_size=<all devices>, tensor_parallel_size=1)."
                )
            self._mesh = sharding.mesh(self.settings, self.device, self.trainer.num_devices)
        # Not in `configure_model`, where Lightning's default type would change the first values.
        if self.settings.shards and not self._configured:
            self.model = self.prepared.build_model(self._mesh)

    def configure_model(self) -> None:
        if not self._is_set_up:  # Lightning's averaging callbacks call this from their own setup
            self.setup("fit")
        # Lightning would convert it only after loading a checkpoint, which would round float64.
        self.trainer.precision_plugin.convert_module(self.model)
        if self._configured:
            return
        self._configured = True
        if self._mesh is not None:
            self._fsdp = sharding.FullySharded(self.model, self._mesh, self.trainer.precision)
        if self.settings.activation_checkpointing:
            recompute_blocks(self.model)
        if self.compiles:
            self.model.compile_blocks(fallback=self.settings.compile == "auto")

    def configure_optimizers(self) -> Any:
        options = self.settings.optimizer
        optimizer = (options.as_format_1() if self._format == 1 else options).build(self.model)
        if hasattr(optimizer, "share_work"):  # every rank has the same gradients
            optimizer.share_work()
        decoupled = [group.pop("decoupled", None) for group in optimizer.param_groups]
        self._compensation = None
        if self.trainer.precision == "bf16-true":
            self._compensation = CompensatedUpdates(optimizer, decoupled, self._format)
        scheduler = {"scheduler": BudgetLR(optimizer, self._lr_factor), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def _lr_factor(self) -> float:
        steps = self.progress.expected_steps(self.prepared)
        return self.settings.schedule.factor(self.progress.step, steps)

    def on_fit_start(self) -> None:
        # A batch may leave parameters unused, which DDP takes for an error unless it is told.
        strategy, ddp = self.trainer.strategy, self.trainer.strategy.model
        if isinstance(ddp, DistributedDataParallel) and not (
            ddp.find_unused_parameters or ddp.static_graph
        ):
            strategy.model = DistributedDataParallel(
                self,
                ddp.device_ids,
                process_group=ddp.process_group,
                broadcast_buffers=ddp.broadcast_buffers,
                gradient_as_bucket_view=ddp.gradient_as_bucket_view,
                find_unused_parameters=True,
            )

    def on_train_start(self) -> None:
        if self.average:
            self.average.start(self.model, self.trainer)
        self._cold, self._in_step, self._stop_asked = True, False, False
        self.trainer.should_stop |= self.progress.finished(self.prepared)
        self.restart_clock()

    # A step

    def restart_clock(self) -> None:
        """What happened since the last step does not count as training time."""
        self._clock = _time_without_compilation()

    def transfer_batch_to_device(
        self, micro_batch: MicroBatch, device: torch.device, _: int
    ) -> MicroBatch:
        return micro_batch.to(device, next(self.model.parameters()).dtype)

    def training_step(self, micro_batch: MicroBatch, index: int) -> Tensor:
        if micro_batch.opens_step:
            self._count, self._tokens = ranks.totals(micro_batch.count, micro_batch.tokens)
            self._losses: list[Tensor] = []
            self._after_step: dict[Callable[[Tensor], None], Tensor] = {}
            self._in_step = True
        torch.default_generator.manual_seed(micro_batch.seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(micro_batch.seed)
        aux_losses: list[Any] = []
        weight = min(len(micro_batch.rows), 1)
        done = self.progress.step / max(self.progress.expected_steps(self.prepared), 1)
        loss = self.prepared.run.task.at(done).loss(self.model, micro_batch.batch, aux_losses)
        loss = loss * (weight / max(self._count, 1))
        self._losses.append(loss.detach())
        for aux_loss in aux_losses:
            totals = ranks.summed(weight * aux_loss.totals)
            loss = loss + weight * aux_loss.share(totals)
            if update := aux_loss.after_step:
                self._after_step[update] = totals + self._after_step.get(update, 0)
        # Lightning averages over passes and devices, but these shares are to be added.
        return loss * (self.trainer.accumulate_grad_batches * self.trainer.world_size)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Lightning leaves it to a fused optimizer to unscale gradients, too late for clipping.
        if self._scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
            self._scaler.unscale_(optimizer)
        moved = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        foreach = self.device.type != "mps"  # which has no such kernels
        norm = torch.nn.utils.get_total_norm([p.grad for p in moved], foreach=foreach)
        # The step's one wait is for these. The device still has the update to do after it.
        self._measured = download(torch.stack([shards.whole(norm), *self._losses]))
        limit = self.settings.clip if gradient_clip_val is None else gradient_clip_val
        if limit and gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(moved, limit)
        elif limit and not (norm.is_cpu and self._measured()[0] <= limit):
            torch.nn.utils.clip_grads_with_norm_(moved, limit, norm, foreach=foreach)
        if self._compensation:  # this is the last hook before the update
            self._compensation.before_update()

    def optimizer_step(self, epoch: int, index: int, optimizer: Any, closure: Any = None) -> None:
        optimizer.step(closure=closure)
        if self._compensation:
            self._compensation.after_update()
        for update, totals in self._after_step.items():
            update(totals)

        norm, *losses = self._measured().tolist()
        seconds = (_time_without_compilation() - self._clock) / self.trainer.world_size
        self.restart_clock()
        loss, seconds = ranks.totals(sum(losses), seconds)
        self._advance(loss, norm, seconds)
        self._in_step = False
        lr = optimizer.param_groups[0]["lr"]
        self.row = {"lr": lr, "train/loss": loss, "train/grad_norm": norm}
        self.trainer.should_stop |= self.progress.finished(self.prepared)
        self._log(self.row)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        scheduler.step()
        # Here Lightning has counted the step, and no callback has yet saved a checkpoint of it.
        if self.average:
            self.average.update(self.trainer)

    def _advance(self, loss: float, norm: float, seconds: float) -> None:
        """Counts the step, unless it has diverged."""
        progress, scaler = self.progress, self._scaler
        # With float16 an overflowing gradient is routine: the scaler skips that step.
        if not math.isfinite(loss + (0 if scaler else norm)):
            raise Diverged.at(progress.step + 1, loss, norm)
        progress.step += 1
        progress.tokens += int(self._tokens)
        progress.seconds += seconds
        if self._cold:
            progress.cold_tokens += int(self._tokens)
            progress.cold_seconds += seconds
            self._cold = False
        if not math.isfinite(norm):
            progress.skipped += 1
            never_moved = progress.skipped == progress.step and progress.finished(self.prepared)
            if never_moved or scaler.get_scale() < _LEAST_LOSS_SCALE:
                raise Diverged.overflowing(progress.step, progress.skipped)
        progress.check_warmup(self.prepared)

    @property
    def _scaler(self) -> Any:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def on_train_batch_end(self, *_: Any) -> None:
        # A callback may ask for a stop between the passes of a step. The step is finished first.
        self._stop_asked |= self.trainer.should_stop
        self.trainer.should_stop = self._stop_asked and not self._in_step

    def on_train_end(self) -> None:
        if self.average:
            self.average.keep()

    def _log(self, values: dict[str, float]) -> None:
        """Gives values, which all ranks agree on, to Lightning's loggers and callbacks."""
        if not self.logs_to_lightning:
            return
        if self.trainer.training:  # Lightning would send a float to the device, and wait to read it
            self.log_dict(
                {name: torch.tensor(it) for name, it in values.items()}, prog_bar=True, batch_size=1
            )
        else:
            self.log_dict(values, prog_bar=True, batch_size=1, sync_dist=True)

    # Validation

    @property
    def _validates_a_step(self) -> bool:
        return self.trainer.state.fn == "fit" and not self.trainer.sanity_checking

    def on_validation_start(self) -> None:
        if self.average and self._validates_a_step:
            self.average.swap_in()

    def on_validation_epoch_start(self) -> None:
        costly = self.settings.watches and self.prepared.run.monitored.costly
        self._start_scoring("val", final=costly or self.trainer.state.fn != "fit")

    def on_test_epoch_start(self) -> None:
        self._start_scoring("test", final=True)

    def _start_scoring(self, split: str, final: bool) -> None:
        self._scorer = Scorer(self.scored, self.prepared, split, self.trainer.precision, final)

    def validation_step(self, micro_batch: MicroBatch, index: int) -> None:
        self._scorer.add(micro_batch)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        scores = self._scorer.scores()
        named = {f"{self._scorer.split}/{name}": value for name, value in scores.values.items()}
        if self._validates_a_step:
            self.row = self.row | named
            self._note_validation(scores)
            if self.average:
                self.average.swap_out()
        del self._scorer
        self._log(named)
        self.restart_clock()

    on_test_epoch_end = on_validation_epoch_end

    def _note_validation(self, scores: Scores) -> None:
        progress, run = self.progress, self.prepared.run
        if self.settings.watches:
            progress.note_validation(run, scores.values)
            self.trainer.should_stop |= progress.finished(self.prepared)
        complete = self._scorer.final or not any(metric.costly for metric in run.task.metrics)
        if complete and (not self.settings.keeps_best or progress.best_step == progress.step):
            self.validated = {progress.step: scores}

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["progress"] = asdict(self.progress)
        if self.average:
            self.average.save(checkpoint, self.gathers_average)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress = Progress.stored(checkpoint["progress"])
        if not self._trainer or self.trainer.state.fn != "fit":
            return
        if stored := checkpoint.get("average"):
            # Under FSDP2, Lightning has already loaded the weights, and has no state dict left.
            state = checkpoint.get("state_dict") or self.state_dict()
            if self.average:
                self.average.restore(stored, state)
            restore_raw_weights(stored, state, self.model)
        if checkpoint.get("lr_schedulers") == []:  # release 0.1 set the rates without a scheduler
            checkpoint["lr_schedulers"] = [{}]
        groups = checkpoint.get("optimizer_states", [{}])[0].get("param_groups", [{}])
        if "peak_lr" in groups[0]:  # a mark of release 0.1, whose groups the optimizer must have
            checkpoint["lr_schedulers"] = [{"base_lrs": [group["peak_lr"] for group in groups]}]
            self._format = 1
        if (
            counts := checkpoint.get("loops", {})
            .get("fit_loop", {})
            .get("epoch_loop.batch_progress")
        ):
            # Lightning counts passes, and their number in a step may have changed.
            passes = self.progress.step * self.trainer.accumulate_grad_batches
            for key in ("total", "current"):
                counts[key] = dict.fromkeys(counts[key], passes)


def build_lightning(run: Run | str | Path | dict[str, Any]) -> tuple[RunModule, RunDataModule]:
    """The module and data module of a run. The trainer decides on devices and precision."""
    setup = prepare(read_run(run))
    refuse_if_too_big(setup, torch.device("cpu"), trains=False)
    callbacks, average = make_callbacks(setup)
    module = RunModule(setup, setup.run.train.compile is True, average, callbacks)
    return module, RunDataModule(setup)


def _time_without_compilation() -> float:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return time.perf_counter() - (dynamo.calculate_time_spent()["total_wall_time"] if dynamo else 0)
