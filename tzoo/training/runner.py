"""Trains a run in a folder, or resumes it there."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

from tzoo.core.errors import TzooError
from tzoo.core.storage import hold, read_json, write_json
from tzoo.models import storage
from tzoo.models.base import Model
from tzoo.training import launch, ranks
from tzoo.training.adaptation import merge_lora
from tzoo.training.budget import Progress
from tzoo.training.choices import (
    Choices,
    choose,
    count_devices,
    describe_hardware,
    noting_kernels,
    pick_device,
)
from tzoo.training.config import Run, read_run
from tzoo.training.failures import Interrupted, explained
from tzoo.training.folder import FORMAT, RunFolder
from tzoo.training.memory import Gauge, capped, refuse_if_too_big
from tzoo.training.scoring import Scores, score
from tzoo.training.setup import Setup, prepare
from tzoo.training.startup import import_lightning

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    """A finished run."""

    folder: Path
    metrics: dict[str, float]

    @cached_property
    def model(self) -> Model:
        """The saved model, in eval mode."""
        return storage.load(RunFolder(self.folder).model)


def train(
    run: Run,
    out: str | Path,
    progress: bool = True,
    loggers: Sequence[Any] = (),
    callbacks: Sequence[Any] = (),
) -> Result:
    """Trains `run` in `out`, from its latest checkpoint if it has one.

    On Ctrl-C or SIGTERM it saves, then raises KeyboardInterrupt or SystemExit.
    """
    folder = RunFolder(Path(out).absolute())
    try:
        setup = prepare(read_run(run))
        folder.check(setup)
        if not folder.result.exists():
            on_devices(setup, partial(_train, folder, progress, loggers, callbacks))
    except Interrupted as stop:
        number, step = stop.args
        saved = f" and saved at step {step:,}" if step else ""
        print(f"Stopped{saved}. The same command resumes {out}.", file=sys.stderr)
        raise (
            KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        ) from None
    return Result(Path(out), read_json(folder.result, FORMAT)["metrics"])


def on_devices(setup: Setup, work: Callable[[Setup], T]) -> T:
    """Does `work` on every device of the run: here, in new workers, or as one rank of a job."""
    train, job = setup.run.train, launch.outside_job()
    device, (count, total) = pick_device(train), count_devices(train, job)
    refuse_if_too_big(setup, device, train.steps != 0, total, count)
    with explained():
        if job:
            os.environ.update(job)
            launch.join(device.type)
        elif count > 1 or train.strategy == "fsdp":
            return launch.launch(partial(_prepared, setup.run, work), count, device.type)
        return work(setup)


def _prepared(run: Run, work: Callable[[Setup], T]) -> T:
    return work(prepare(run))


def _train(
    folder: RunFolder, shown: bool, loggers: Sequence[Any], callbacks: Sequence[Any], setup: Setup
) -> None:
    device, locks = pick_device(setup.run.train), []

    def begin() -> tuple[Choices, Progress] | None:
        locks.append(hold(folder.path, "another process is training"))
        folder.check(setup)  # again: another process may have been here since
        if folder.result.exists():
            return None
        steps = folder.checkpoints.steps()
        progress = folder.checkpoints.progress(steps[-1]) if steps else Progress()
        choices = folder.start(setup, describe_hardware(device)["device"], choose(setup, device))
        folder.rewind(setup, progress.step)
        return choices, progress

    try:
        if not (begun := ranks.on_first(begin)):
            return
        if not all(ranks.gathered(folder.identity.exists())):
            raise TzooError(f"{folder.path}: not every node sees it. Use a shared file system.")
        choices, progress = begun
        trains = not progress.finished(setup)
        if trains:
            import_lightning()
            from tzoo.training.fitting import fit
        gauge = Gauge(device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            if trains:
                keeping = folder, progress, gauge, shown
                model = fit(setup, device, choices, *keeping, loggers, callbacks)
            else:
                model = setup.build_model()
            _finish(setup, folder, progress, choices, model, gauge)
    finally:
        for lock in locks:
            lock.release()


def _finish(
    setup: Setup,
    folder: RunFolder,
    progress: Progress,
    choices: Choices,
    model: Model,
    gauge: Gauge,
) -> None:
    """Evaluates and saves the chosen checkpoint. Test data is read here and nowhere else."""
    train, device = setup.run.train, pick_device(setup.run.train)
    model.to(torch.float64 if choices.precision == "64-true" else torch.float32)
    step = (progress.best_step if train.keeps_best else None) or progress.step
    chosen = folder.checkpoints.progress(step) if step else progress
    if step:
        folder.checkpoints.load(step, model)
    model.scaffold = None
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    merge_lora(model)
    ranks.on_first(partial(storage.save, model, folder.model))

    scores = {}
    if chosen.scored_step == step:
        scores["val"] = Scores(chosen.scores, chosen.signatures)
    for split in ("val", "test"):
        if split in setup.data.splits and split not in scores:
            with capped(device), noting_kernels([] if step else progress.kernels, training=False):
                scores[split] = score(model.to(device), setup, split, choices.precision)
    gauge.read()
    metrics = {f"{split}/{k}": v for split, it in scores.items() for k, v in it.values.items()}
    if progress.step:
        metrics["train/tokens_per_second"] = progress.tokens_per_second
    metrics |= {
        "train/seconds": progress.seconds,
        "train/tokens": progress.tokens,
        "train/steps": progress.step,
        "train/peak_memory_bytes": progress.peak_memory or gauge.peak,
    }
    if train.keeps_best:
        metrics["train/best_step"] = step
    tokenizer = setup.data.tokenizer
    result = {
        "metrics": metrics,
        "signatures": {
            name: it for each in scores.values() for name, it in each.signatures.items()
        },
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "trained_parameters": trained,
        "seed": train.seed,
        "choices": choices._asdict() | {"kernel": "+".join(sorted(progress.kernels)) or None},
        "data": {
            "fingerprint": setup.data.fingerprint,
            "tokenizer": tokenizer and tokenizer.fingerprint,
            "counts": setup.data.counts,
        },
        "versions": {"python": sys.version.split()[0]}
        | {name: version(name) for name in ("tzoo", "torch", "lightning", "tokenizers")},
        "hardware": describe_hardware(device) | {"devices": ranks.size()},
    }

    def publish() -> None:
        write_json(folder.result, result, FORMAT)
        folder.checkpoints.prune(kept=1)

    ranks.on_first(publish)
