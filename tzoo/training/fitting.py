"""The Lightning trainer that `tzoo.train` uses."""

import logging
import os
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from tzoo.core.errors import TzooError, suggest
from tzoo.models.base import Model
from tzoo.training import ranks
from tzoo.training.budget import Progress
from tzoo.training.choices import Choices, noting_kernels
from tzoo.training.failures import noting_signals
from tzoo.training.folder import RunFolder
from tzoo.training.keeper import Keeper
from tzoo.training.lightning import Feeds, Learner
from tzoo.training.memory import Gauge
from tzoo.training.progress_bar import ProgressBar
from tzoo.training.settings import Plugin
from tzoo.training.setup import Setup


def fit(
    setup: Setup,
    device: torch.device,
    choices: Choices,
    folder: RunFolder,
    progress: Progress,
    gauge: Gauge,
    shown: bool,
    loggers: Sequence[Any],
    callbacks: Sequence[Any],
) -> Model:
    """Advances `progress` to the end, saves there, and returns a model to load checkpoints into."""
    train = setup.run.train
    loggers = [*(_logger(plugin, folder.path) for plugin in train.loggers), *loggers]
    callbacks = [*(_build("callbacks", plugin) for plugin in train.callbacks), *callbacks]
    signals: list[int] = []
    learner = Learner(setup, choices.compile, announces=bool(loggers or callbacks))
    learner.progress = progress
    bar = ProgressBar(setup, progress.step) if shown and ranks.rank() == 0 else None
    keeper = Keeper(folder, signals, gauge, bar)
    with _quiet(), bar or nullcontext(), noting_signals(signals, signal.SIGINT, signal.SIGTERM):
        trainer = pl.Trainer(
            accelerator=device.type,
            precision=choices.precision,  # type: ignore[arg-type]
            max_epochs=1,
            logger=loggers or False,
            log_every_n_steps=1,
            callbacks=[keeper, *callbacks],
            default_root_dir=folder.path,
            num_sanity_val_steps=0,
            limit_val_batches=1.0 if "val" in setup.data.splits else 0,
            enable_checkpointing=any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
            enable_progress_bar=any(isinstance(c, pl.callbacks.ProgressBar) for c in callbacks),
            enable_model_summary=False,
            **_placement(train.strategy),
        )
        # Lightning's SIGTERM handler exits with 0 and no checkpoint, and can hang other ranks.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        with noting_kernels(progress.kernels, training=True), keeper.training:
            trainer.fit(learner, datamodule=Feeds(setup))
    learner.zero_grad()
    return learner.unsharded


def _placement(strategy: str) -> dict[str, Any]:
    if not ranks.joined():
        return {"devices": 1, "plugins": [LightningEnvironment()]}
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    return {
        "devices": local,
        "num_nodes": ranks.size() // local,
        "plugins": [TorchElasticEnvironment()],
        "strategy": ModelParallelStrategy(data_parallel_size=ranks.size(), tensor_parallel_size=1)
        if strategy == "fsdp"
        else DDPStrategy(),
    }


def _logger(plugin: Plugin, folder: Path) -> Any:
    local = plugin.type.lower().startswith(("tensorboard", "csv"))
    # One version, so that a resumed run continues its curves.
    place = {"save_dir": folder, "name": "logs", "version": plugin.type.lower()}
    return _build("loggers", plugin, **(place if local else {}))


def _build(kind: str, plugin: Plugin, **defaults: Any) -> Any:
    """Only Lightning's own classes can be named: a config never imports code."""

    def plain(name: str) -> str:
        return name.lower().replace("_", "").removesuffix("logger")

    module = getattr(pl, kind)
    known = {plain(name): name for name in module.__all__ if plain(name)}
    if plain(plugin.type) not in known:
        hint = suggest(plain(plugin.type), known)
        raise TzooError(f"train.{kind}: Lightning has none named '{plugin.type}'. {hint}")
    try:
        return getattr(module, known[plain(plugin.type)])(**defaults | (plugin.model_extra or {}))
    except Exception as error:
        raise TzooError(f"train.{kind}: cannot make '{plugin.type}': {error}") from error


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
