"""The Lightning trainer that `tzoo.train` uses."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.spike import TrainingSpikeException

from tzoo.models.base import Model
from tzoo.ops.attention.dispatch import kernels_used
from tzoo.ops.hardware import keeping_freed_memory
from tzoo.training import ranks, tensor_files  # noqa: F401 (a comparison's trials fork from here)
from tzoo.training.budget import Progress
from tzoo.training.callbacks import check_callbacks, check_resumable, make_callbacks, make_loggers
from tzoo.training.checkpoint_io import RunCheckpointIO
from tzoo.training.choices import Choices
from tzoo.training.datamodule import RunDataModule
from tzoo.training.failures import Diverged, noting_signals
from tzoo.training.folder import RunFolder
from tzoo.training.folder_callback import RunFolderCallback
from tzoo.training.lightning import RunModule
from tzoo.training.memory import PeakMemory
from tzoo.training.progress_bar import ProgressBar
from tzoo.training.scoring import Scores
from tzoo.training.setup import Setup
from tzoo.training.strategies import placement


class Fitted(NamedTuple):
    progress: Progress
    model: Model
    """A model without FSDP's hooks, to load the chosen checkpoint into."""
    validated: Scores | None
    """The validation of that checkpoint, if it is known to be true of the model that is saved."""


def fit(
    setup: Setup,
    device: torch.device,
    choices: Choices,
    folder: RunFolder,
    start: int,
    memory: PeakMemory,
    shown: bool,
    loggers: Sequence[Any],
    callbacks: Sequence[Any],
) -> Fitted:
    """Trains from the checkpoint of step `start`, or from 0, to the end, and saves there."""
    train = setup.run.train
    loggers = [*make_loggers(train, folder.path), *loggers]
    callbacks, average = make_callbacks(setup, callbacks)
    check_resumable(callbacks)
    module = RunModule(setup, choices.compile, average)
    module.logs_to_lightning = bool(loggers or callbacks)
    bar = ProgressBar(setup, start) if shown and ranks.rank() == 0 else None
    signals: list[int] = []
    with ExitStack() as stack:
        stack.enter_context(_quiet())
        stack.enter_context(noting_signals(signals))
        if bar:
            stack.enter_context(bar)
        if device.type == "cpu":
            stack.enter_context(keeping_freed_memory())
        kernels = stack.enter_context(kernels_used(training=True))
        recorder = RunFolderCallback(folder, signals, kernels, memory, bar)
        stack.enter_context(recorder.while_training)
        trainer = pl.Trainer(
            accelerator=device.type,
            precision=choices.precision,  # type: ignore[arg-type]
            max_epochs=1,
            logger=loggers or False,
            log_every_n_steps=1,
            callbacks=recorder.around(callbacks),
            default_root_dir=folder.path,
            num_sanity_val_steps=0,
            limit_val_batches=1.0 if "val" in setup.data.splits else 0,
            enable_checkpointing=any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
            enable_progress_bar=any(isinstance(c, pl.callbacks.ProgressBar) for c in callbacks),
            enable_model_summary=False,
            **placement(train.shards, device, RunCheckpointIO(folder.checkpoints, module)),
        )
        check_callbacks(callbacks, setup, trainer)
        checkpoint = folder.checkpoints.path(start) if start else None
        try:
            trainer.fit(module, datamodule=RunDataModule(setup), ckpt_path=checkpoint)
        except TrainingSpikeException as spike:
            step = module.progress.step
            raise Diverged(f"step {step}: SpikeDetection stopped the run. {spike}") from None
        except SystemExit as stop:  # which is what Lightning makes of a second Ctrl-C
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
    module.zero_grad()
    progress = module.progress
    # A callback may change weights after a validation, and merging LoRA changes their rounding.
    validated = None if callbacks or train.lora else module.validated.get(progress.kept_step(train))
    return Fitted(progress, module.scored, validated)


@contextmanager
def _quiet() -> Iterator[None]:
    """Without Lightning's banners and tips, which are about settings that the run file makes."""
    logs = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [log.level for log in logs]
    try:
        for log in logs:
            log.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)
