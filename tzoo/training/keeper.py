"""The callback that keeps a run folder: it restores, logs, saves and heeds signals."""

import time
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, Trainer

from tzoo.core.errors import TzooError
from tzoo.training import ranks
from tzoo.training.failures import Interrupted
from tzoo.training.folder import RunFolder
from tzoo.training.memory import Gauge, capped
from tzoo.training.progress_bar import ProgressBar

_SECONDS_BETWEEN_CHECKPOINTS = 600


class Keeper(Callback):
    def __init__(
        self, folder: RunFolder, signals: list[int], gauge: Gauge, bar: ProgressBar | None
    ) -> None:
        self.folder, self.signals, self.gauge, self.bar = folder, signals, gauge, bar
        self.training = ExitStack()
        """What holds from the first step until the trainer returns."""

    def on_fit_start(self, trainer: Trainer, learner: Any) -> None:
        step = self.kept = learner.progress.step
        self.saved_at = time.monotonic()
        if not step:
            return
        extras = self.folder.checkpoints.load(step, learner.model, trainer.optimizers[0])
        for name, holder in _stateful(trainer).items():
            if extras.get(name):
                holder.load_state_dict(extras[name])
        # Loggers, callbacks and the validation interval go by Lightning's own counters.
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop._batches_that_stepped = step
        loop.batch_progress.increment_by(step * trainer.accumulate_grad_batches)

    def on_train_start(self, trainer: Trainer, learner: Any) -> None:
        # Only now: a checkpoint that is being read is mapped, which would count against the cap.
        self.training.enter_context(capped(learner.device))

    def on_before_backward(self, trainer: Trainer, learner: Any, loss: Any) -> None:
        self.gauge.read()

    def on_train_batch_start(
        self, trainer: Trainer, learner: Any, micro_batch: Any, _: int
    ) -> None:
        # Not at the end of a batch: its validation comes later, and belongs in the same row.
        if micro_batch.opens_step:
            self._between_steps(trainer, learner, last=False)

    def on_train_end(self, trainer: Trainer, learner: Any) -> None:
        self._between_steps(trainer, learner, last=True)

    def _between_steps(self, trainer: Trainer, learner: Any, last: bool) -> None:
        progress, every = learner.progress, learner.settings.checkpoint_every
        if progress.step == self.kept:
            return
        self.kept = progress.step
        row = {key: getattr(progress, key) for key in ("step", "tokens", "seconds")} | learner.row
        failure = None
        if trainer.is_global_zero:
            try:
                self.folder.log(row)
            except TzooError as error:
                failure = error
        overdue = not every and time.monotonic() - self.saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        # Clocks, signals and disks differ between ranks, which must all act alike.
        overdue, signalled, failed = map(
            bool, ranks.totals(learner.device, overdue, len(self.signals), bool(failure))
        )
        if failed:
            raise next(error for error in ranks.gathered(failure) if error)
        best = learner.settings.keeps_best and progress.best_step == progress.step
        if last or overdue or signalled or best or (every and progress.step % every == 0):
            self._save(trainer, learner)
        if self.bar:
            self.bar.update(progress, learner.row)
        if signalled:
            number = next(numbers[0] for numbers in ranks.gathered(self.signals) if numbers)
            raise Interrupted(number, progress.step)

    def _save(self, trainer: Trainer, learner: Any) -> None:
        progress = learner.progress
        self.gauge.read()
        progress.peak_memory = max(progress.peak_memory, *ranks.gathered(self.gauge.peak))
        ranks.on_first(self.folder.sync_log)
        extras = {name: holder.state_dict() for name, holder in _stateful(trainer).items()}
        self.folder.checkpoints.save(progress, learner.model, trainer.optimizers[0], extras)
        self.saved_at = time.monotonic()
        learner.restart_clock()


def _stateful(trainer: Trainer) -> dict[str, Any]:
    callbacks = {each.state_key: each for each in trainer.callbacks}  # type: ignore[attr-defined]
    return callbacks | {f"precision {trainer.precision}": trainer.precision_plugin}
