"""The callback that fills a run folder: it logs each step, saves checkpoints and heeds signals."""

import signal
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback

from tzoo.core.errors import TzooError
from tzoo.training import ranks
from tzoo.training.failures import Interrupted
from tzoo.training.folder import RunFolder
from tzoo.training.memory import PeakMemory, capped
from tzoo.training.progress_bar import ProgressBar

_SECONDS_BETWEEN_CHECKPOINTS = 600


class RunFolderCallback(Callback):
    """`signals` and `kernels` are lists that fill while training goes on."""

    def __init__(
        self,
        folder: RunFolder,
        signals: list[int],
        kernels: list[str],
        memory: PeakMemory,
        bar: ProgressBar | None,
    ) -> None:
        self.folder, self.signals, self.kernels = folder, signals, kernels
        self.memory, self.bar = memory, bar
        self.while_training = ExitStack()
        """Context managers that stay open from the first step until the trainer returns."""

    def around(self, others: Sequence[Callback]) -> list[Callback]:
        """The trainer's callbacks. Others may change weights, so the last save comes after them."""
        return [self, *others, LambdaCallback(on_train_end=self._finish)] if others else [self]

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # Lightning has just set a handler that exits with 0, unsaved, and can hang other ranks.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)
        self._logged_step = self._saved_step = module.progress.step
        self._saved_at = time.monotonic()
        # Only now: a checkpoint that is being read is mapped, which would count against the cap.
        self.while_training.enter_context(capped(module.device))
        if ranks.totals(len(self.signals))[0]:
            self._stop(module)

    def on_before_backward(self, trainer: Trainer, module: Any, loss: Any) -> None:
        self.memory.read()

    def on_train_batch_start(self, trainer: Trainer, module: Any, micro_batch: Any, _: int) -> None:
        # Not at the end of a batch: its validation comes later, and belongs in the same row.
        if micro_batch.opens_step and module.progress.step != self._logged_step:
            self._between_steps(trainer, module, last=False)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.callbacks == [self]:  # type: ignore[attr-defined]
            self._finish(trainer, module)

    def _finish(self, trainer: Trainer, module: Any) -> None:
        progress = module.progress
        progress.stopped = not progress.finished(module.prepared)
        if progress.step != self._saved_step:
            self._between_steps(trainer, module, last=True)

    def _between_steps(self, trainer: Trainer, module: Any, last: bool) -> None:
        progress, every = module.progress, module.settings.checkpoint_every
        row = {key: getattr(progress, key) for key in ("step", "tokens", "seconds")} | module.row
        failure = None
        if trainer.is_global_zero and progress.step != self._logged_step:
            try:
                self.folder.log(row)
            except TzooError as error:
                failure = error
        self._logged_step = progress.step
        overdue = not every and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        # Clocks, signals and disks differ between ranks, which must all act alike.
        overdue, signalled, failed = map(
            bool, ranks.totals(overdue, len(self.signals), bool(failure))
        )
        if failed:
            raise next(error for error in ranks.gathered(failure) if error)
        best = module.settings.keeps_best and progress.best_step == progress.step
        progress.note_trunk(module.prepared)
        if (keep := module.settings.keep_every) and progress.step % keep == 0:
            progress.kept = [*progress.kept, progress.step]
        kept = best or progress.step in (progress.trunk, *progress.kept[-1:])
        if last or overdue or signalled or kept or (every and progress.step % every == 0):
            self._save(trainer, module)
        if self.bar:
            self.bar.update(progress, module.row)
        if signalled:
            self._stop(module)

    def _save(self, trainer: Trainer, module: Any) -> None:
        progress = module.progress
        self.memory.read()
        progress.peak_memory = max(progress.peak_memory, *ranks.gathered(self.memory.peak))
        progress.kernels = list(dict.fromkeys([*progress.kernels, *self.kernels]))
        ranks.on_first(self.folder.sync_log)
        module.gathers_average = False
        trainer.save_checkpoint(self.folder.checkpoints.path(progress.step), weights_only=False)
        module.gathers_average = True
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        module.restart_clock()

    def _stop(self, module: Any) -> None:
        number = next(numbers[0] for numbers in ranks.gathered(self.signals) if numbers)
        raise Interrupted(number, module.progress.step)
