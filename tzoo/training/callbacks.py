"""Makes the loggers and callbacks that a run names, and refuses those that cannot work."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch import callbacks as shipped

from tzoo.core.errors import TzooError, suggest
from tzoo.training.averaging import CallbackAverage, Ema, WeightAverage
from tzoo.training.settings import Plugin, Train
from tzoo.training.setup import Setup

_ONE_EPOCH = "it goes by epochs, and Lightning sees a whole run as one"
_CANNOT_WORK: dict[type, str] = {
    shipped.StochasticWeightAveraging: f"{_ONE_EPOCH}. Use train.ema, or WeightAveraging",
    shipped.BaseFinetuning: f"{_ONE_EPOCH}. Use train.freeze, then a further run `from:` this one",
    shipped.GradientAccumulationScheduler: f"{_ONE_EPOCH}. Use train.accumulate",
    shipped.ModelPruning: f"{_ONE_EPOCH}. Prune the model that the run saves",
    shipped.BatchSizeFinder: "the run fixes the batch. Set train.batch_size and train.accumulate",
    shipped.LearningRateFinder: "the run fixes the rate. Search for it with `tune` in a comparison",
    shipped.BasePredictionWriter: "training never predicts. Use `tzoo predict`",
}
_NEED_CODE = (
    *(shipped.Callback, shipped.Checkpoint, shipped.ProgressBar),
    *(shipped.LambdaCallback, shipped.ThroughputMonitor),
)
_IDLE_IN_FORMAT_1 = (
    *(shipped.StochasticWeightAveraging, shipped.BasePredictionWriter),
    *(shipped.Callback, shipped.LambdaCallback),
)
_SHIPPED = {getattr(shipped, name) for name in shipped.__all__}


def make_loggers(train: Train, folder: Path) -> list[Any]:
    def make(plugin: Plugin) -> Any:
        local = plugin.type.lower().startswith(("tensorboard", "csv"))
        # One version, so that a resumed run continues its curves.
        place = {"save_dir": folder, "name": "logs", "version": plugin.type.lower()}
        return _make("loggers", plugin, **(place if local else {}))

    return list(map(make, train.loggers))


def make_callbacks(
    setup: Setup, given: Sequence[Any] = ()
) -> tuple[list[pl.Callback], WeightAverage | None]:
    """The run's callbacks and those `given`; and apart from them, the run's weight average."""
    train = setup.run.train
    for each in given:
        if not isinstance(each, pl.Callback):
            raise TzooError(f"callbacks: expected objects of lightning.Callback, not {each!r}.")
    plugins = train.callbacks
    if setup.run.format == 1:  # release 0.1 let these do nothing, and its runs must resume
        plugins = tuple(p for p in plugins if _find("callbacks", p) not in _IDLE_IN_FORMAT_1)
    callbacks = [*map(_make_callback, plugins), *given]
    averaging = [each for each in callbacks if isinstance(each, shipped.WeightAveraging)]
    averages = [*([Ema(train.ema)] if train.ema else []), *map(CallbackAverage, averaging)]
    if len(averages) > 1:
        raise _refusal(type(averaging[-1]), "the run has a weight average already. Keep one")
    for each in averaging:
        if each.should_update(epoch_idx=0) or getattr(each, "update_starting_at_epoch", None):
            raise _refusal(type(each), f"{_ONE_EPOCH}. Have it go by steps")
    return [each for each in callbacks if each not in averaging], next(iter(averages), None)


def check_callbacks(callbacks: Sequence[Any], setup: Setup, trainer: pl.Trainer) -> None:
    """Refuses what would do nothing, fail after the first step, or make the result untrue."""
    for each in callbacks:
        _check_class(type(each))
        if isinstance(each, shipped.LearningRateMonitor | shipped.DeviceStatsMonitor):
            if not trainer.loggers:
                raise _refusal(type(each), "it needs a logger. Add train.loggers=csv")
            if getattr(each, "logging_interval", None) == "epoch":
                raise _refusal(type(each), f"{_ONE_EPOCH}. Set logging_interval to step")
        if isinstance(each, shipped.ModelCheckpoint) and (each.every_n_epochs or 0) > 1:
            raise _refusal(type(each), f"{_ONE_EPOCH}. Set every_n_train_steps")
        if isinstance(each, shipped.EarlyStopping) and "val" not in setup.data.splits:
            raise _refusal(type(each), "it acts after a validation, and data.val is not set")
    # A user's own callback may log further metrics.
    if all(type(each) in _SHIPPED - {shipped.LambdaCallback} for each in callbacks):
        known = {"lr", "train/loss", "train/grad_norm", "step", "epoch", *_validated(setup)}
        for each in callbacks:
            if (name := getattr(each, "monitor", None)) and name not in known:
                raise _refusal(type(each), f"training logs no '{name}'. {suggest(name, known)}")


def check_resumable(callbacks: Sequence[Any]) -> None:
    """Refuses what would keep a run folder from resuming."""
    for each in callbacks:
        if isinstance(each, shipped.OnExceptionCheckpoint):
            reason = "a run resumes from its own checkpoints. Set train.checkpoint_every"
            raise _refusal(type(each), reason)
        state, stream = each.state_dict(), io.BytesIO()
        if not state:
            continue
        try:
            torch.save(state, stream)
            torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError):
            reason = (
                "a checkpoint never holds code. Keep its state_dict to tensors and plain values"
            )
            raise _refusal(type(each), reason) from None


def check_trainers_average(trainer: pl.Trainer, averages: bool, shards: bool) -> None:
    """A `WeightAveraging` on a user's own trainer runs as Lightning wrote it, where that works."""
    for each in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(each, shipped.WeightAveraging):
            if averages:
                raise _refusal(type(each), "the run has a weight average already. Keep one")
            if shards or trainer.precision in ("bf16-true", "16-true"):
                reason = "it cannot average sharded or 16-bit weights. Use train.ema"
                raise _refusal(type(each), reason)


def _refusal(kind: type, reason: str) -> TzooError:
    ending = "" if reason.endswith((".", "?")) else "."
    return TzooError(f"train.callbacks: {kind.__name__} cannot work here: {reason}{ending}")


def _validated(setup: Setup) -> list[str]:
    """The metrics of a validation during training."""
    run = setup.run
    generates = run.train.watches and run.monitored.costly
    metrics = run.task.metrics if "val" in setup.data.splits else ()
    return [f"val/{each.entry().name}" for each in metrics if generates or not each.costly]


def _check_class(kind: type) -> None:
    for refused, reason in _CANNOT_WORK.items():
        if issubclass(kind, refused):
            raise _refusal(kind, reason)


def _make_callback(plugin: Plugin) -> pl.Callback:
    kind = _find("callbacks", plugin)
    _check_class(kind)
    if kind in _NEED_CODE:
        raise _refusal(kind, "it needs code of yours. Pass it as tzoo.train(callbacks=[...])")
    if kind is shipped.Timer and (plugin.model_extra or {}).get("interval") == "epoch":
        raise _refusal(kind, f"{_ONE_EPOCH}. Set interval to step")
    return _make("callbacks", plugin)


def _find(kind: str, plugin: Plugin) -> type:
    """Only Lightning's own classes can be named: a config never imports code."""

    def plain(name: str) -> str:
        return name.lower().replace("_", "").removesuffix("logger")

    module = getattr(pl, kind)
    known = {plain(name): name for name in module.__all__ if plain(name)}
    if plain(plugin.type) not in known:
        hint = suggest(plain(plugin.type), known)
        raise TzooError(f"train.{kind}: Lightning has none named '{plugin.type}'. {hint}")
    return getattr(module, known[plain(plugin.type)])


def _make(kind: str, plugin: Plugin, **defaults: Any) -> Any:
    found = _find(kind, plugin)
    try:
        return found(**defaults | (plugin.model_extra or {}))
    except Exception as error:
        raise TzooError(f"train.{kind}: cannot make '{plugin.type}': {error}") from error
