"""Trains a run in a folder, or resumes it there."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.core.storage import hold
from tzoo.core.streams import SafeStream
from tzoo.models.base import Family
from tzoo.models.storage import require_storable
from tzoo.ops.hardware import forked_rng
from tzoo.tasks.benchmarks.suite import Suite
from tzoo.training import benchmarking, continuing, launch, ranks
from tzoo.training.assessment import announce
from tzoo.training.budget import Progress
from tzoo.training.choices import (
    Choices,
    choose,
    count_devices,
    describe_hardware,
    pick_device,
)
from tzoo.training.config import Run, read_run
from tzoo.training.failures import Interrupted, explained
from tzoo.training.finishing import Result, finish
from tzoo.training.folder import RunFolder
from tzoo.training.memory import PeakMemory, refuse_if_too_big
from tzoo.training.relocation import relocated
from tzoo.training.setup import Setup, prepare
from tzoo.training.sharding import mesh_for

T = TypeVar("T")


def train(
    run: Run,
    out: str | Path,
    progress: bool = True,
    loggers: Sequence[Any] = (),
    callbacks: Sequence[Any] = (),
    check: Callable[[Family], Sequence[Notice]] | None = None,
    trunks: Iterable[Path] = (),
    setup: Setup | None = None,
) -> Result:
    """Trains `run` in `out`, from its latest checkpoint if it has one.

    `check` sees the model's options first. It may refuse them, or give notices for the result.
    A new run starts from the latest checkpoint in the run folders `trunks` that lies on its way.
    A caller that has prepared `run` gives its `setup`, so that the data is not held twice.
    On Ctrl-C, SIGTERM, SIGHUP or SIGUSR2 it saves, then raises KeyboardInterrupt or SystemExit.
    """
    folder = RunFolder(Path(out).absolute())
    try:
        suite = Suite(run.benchmarks) if run.benchmarks else None
        setup = setup or _prepared_in(folder, read_run(run, folder=folder.path))
        if suite:
            suite.check(setup.outline)
        if _checked(folder, setup) or not folder.result.exists():
            require_storable(setup.outline.state_dict(), setup.run.train.precision == "64-true")
            if check:
                setup.notices = tuple(check(setup.options))
            if progress and setup.run.train.steps != 0:
                announce([*setup.data.notices, *setup.notices])  # while a stop still costs nothing
            on_devices(setup, partial(_train, folder, list(trunks), progress, loggers, callbacks))
    except Interrupted as stop:
        number, step = stop.args
        saved = f" and saved at step {step:,}" if step else ""
        print(f"Stopped{saved}. The same command resumes {out}.", file=SafeStream(sys.stderr))
        if number == getattr(signal, "SIGUSR2", None) and callable(signal.getsignal(number)):
            signal.raise_signal(number)  # now that the run is saved, submitit may queue it again
        raise (
            KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        ) from None
    if suite and not ranks.rank() and not benchmarking.has_scores(folder, suite):
        benchmarking.add_to_run(folder, suite, setup.run.train)
    return Result.read(Path(out))


def _checked(folder: RunFolder, setup: Setup) -> continuing.Fork | None:
    """Refuses a folder with another run. If only the budget differs, says where to go on from."""
    if not (fork := continuing.extension(folder, setup)):
        folder.check(setup)
    return fork


def _prepared_in(folder: RunFolder, run: Run) -> Setup:
    """A run's own config.yaml names its files where they were before its project moved."""
    try:
        return prepare(run)
    except TzooError:
        # Only the record of earlier work can tell that a file of the same name is the same file.
        if not folder.record() or (moved := relocated(run.dump(), folder.path)) == run.dump():
            raise
    return prepare(read_run(moved))


def on_devices(setup: Setup, work: Callable[[Setup], T]) -> T:
    """Does `work` on every device of the run: here, in new workers, or as one rank of a job."""
    train, job = setup.run.train, launch.outside_job()
    device, (count, total) = pick_device(train), count_devices(train, job)
    refuse_if_too_big(setup, device, train.steps != 0, total, count)
    with explained():
        if job:
            os.environ.update(job)
            launch.join(device.type)
        elif count > 1 or (train.shards and train.steps != 0):
            return launch.launch(
                partial(_prepared, setup.run, setup.notices, work), count, device.type
            )
        return work(setup)


def _prepared(run: Run, notices: tuple[Notice, ...], work: Callable[[Setup], T]) -> T:
    return work(replace(prepare(run), notices=notices))


def _train(
    folder: RunFolder,
    trunks: list[Path],
    shown: bool,
    loggers: Sequence[Any],
    callbacks: Sequence[Any],
    setup: Setup,
) -> None:
    device, locks = pick_device(setup.run.train), []

    def begin() -> tuple[Choices, Progress] | None:
        locks.append(hold(folder.path, "another process is training"))
        hardware, choices = describe_hardware(device)["device"], choose(setup, device)
        if fork := _checked(folder, setup):  # again: another process may have been here since
            folder.go_back(fork.step)
        elif folder.result.exists():
            return None
        elif not folder.has_work():
            fork = continuing.branch(trunks, setup)
        choices = folder.start(setup, hardware, choices, fork.step if fork else None)
        if fork and fork.folder is not folder:
            folder.take_over(*fork, setup)
        progress = folder.checkpoints.latest().under(setup)
        folder.rewind(setup, progress)
        return choices, progress

    try:
        if not (begun := ranks.on_first(begin)):
            return
        if not all(ranks.gathered(folder.identity.exists())):
            raise TzooError(f"{folder.path}: not every node sees it. Use a shared file system.")
        choices, progress = begun
        trains = not progress.finished(setup)
        if trains:
            from tzoo.training.fitting import fit  # only now, since Lightning takes seconds
        memory = PeakMemory(device)  # after the import, whose memory is not the run's
        with forked_rng(device):
            if trains:
                progress, model, validated = fit(
                    setup, device, choices, folder, progress.step, memory, shown, loggers, callbacks
                )
            else:
                model, validated = setup.build_model(mesh_for(setup, device)), None
            finish(setup, folder, progress, choices, model, memory, validated)
    finally:
        for lock in locks:
            lock.release()
