"""Gives a run another budget: in its own folder, or as a branch of another run's trunk.

A run's trunk is the steps that are the same under any larger budget. Going on from a checkpoint
in it gives the very weights of a run that had the new budget from the start.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tzoo.core.errors import TzooError
from tzoo.core.options import parse
from tzoo.training.budget import Progress
from tzoo.training.folder import RunFolder
from tzoo.training.record import RunRecord
from tzoo.training.settings import BUDGETS, Train
from tzoo.training.setup import Setup


class Fork(NamedTuple):
    """The checkpoint that a run goes on from. Step 0 stands for the start."""

    folder: RunFolder
    step: int


def extension(folder: RunFolder, setup: Setup) -> Fork | None:
    """Where the folder's run goes on from, if `setup` is that run with another budget."""
    if not (stored := folder.record()):
        return None
    now = RunRecord.of(setup)
    if stored.without_budget().changes(now.without_budget()):
        return None
    earlier, train = _as_recorded(setup, stored), setup.run.train
    same_budget = all(getattr(earlier.run.train, key) == getattr(train, key) for key in BUDGETS)
    if same_budget or 0 in (earlier.run.train.steps, train.steps):
        return None
    if not (obstacle := _obstacle(earlier, setup) or _overrun(folder, setup)):
        step = _last_shared_checkpoint(folder, earlier, setup)
        if step or not (obstacle := _why_nothing_is_shared(folder, earlier, setup)):
            return Fork(folder, step)
    changes = "\n  ".join(stored.changes(now))
    raise TzooError(
        f"{folder.path}: its run cannot go on under this budget.\n  {changes}\n{obstacle} "
        "To train from the start, choose another folder with --out."
    )


def branch(trunks: Iterable[Path], setup: Setup) -> Fork | None:
    """The latest checkpoint in these run folders that `setup` would pass through itself."""
    if not setup.run.train.schedule.continues:
        return None
    now, forks = RunRecord.of(setup), []
    for folder in map(RunFolder, trunks):
        with suppress(TzooError, OSError):  # a damaged run is only one that cannot help
            if (stored := folder.record()) and stored.is_sibling(now):
                earlier = _as_recorded(setup, stored)
                if not _obstacle(earlier, setup):
                    forks.append(Fork(folder, _last_shared_checkpoint(folder, earlier, setup)))
    return max((fork for fork in forks if fork.step), key=lambda fork: fork.step, default=None)


def _as_recorded(setup: Setup, stored: RunRecord) -> Setup:
    return _with_train(setup, parse(Train, stored.run["train"]))


def _with_train(setup: Setup, train: Train) -> Setup:
    return replace(setup, run=setup.run.model_copy(update={"train": train}))


def _obstacle(earlier: Setup, setup: Setup) -> str | None:
    """What in the two configs rules out an exact continuation."""
    train = setup.run.train
    for schedule in (earlier.run.train.schedule, train.schedule):
        if not schedule.continues:
            return (
                f"Under the {schedule.entry().name} schedule the rate of a step depends on the "
                "budget, so the steps so far are not those of a longer run. Runs with "
                "train.schedule=wsd or constant can be extended."
            )
    if any(each.type.lower().replace("_", "") == "earlystopping" for each in train.callbacks):
        return (
            "The EarlyStopping callback counts a run's last validation, which a longer run does "
            "not make. Runs with train.early_stopping can be extended."
        )
    if train.watches and setup.run.format == 1:
        return "Release 0.1 did not keep the best validation apart from the last."
    if train.watches and earlier.eval_every != setup.eval_every:
        return (
            "Validations choose its weights or its end, and they would fall on other steps. "
            f"Add train.eval_every={earlier.eval_every} to go on."
        )
    return None


def _overrun(folder: RunFolder, setup: Setup) -> str | None:
    reached = folder.checkpoints.latest()
    before_last = next((it for it in _course(folder) if it.step == reached.step - 1), None)
    if before_last and before_last.spent(setup):
        return f"At step {reached.step:,} it is already past it."
    return None


def _why_nothing_is_shared(folder: RunFolder, earlier: Setup, setup: Setup) -> str | None:
    """None if starting again loses next to nothing."""
    reached, schedule = folder.checkpoints.latest(), earlier.run.train.schedule
    steps = reached.expected_steps(earlier)
    if not reached.step or schedule.is_too_short(steps):
        return None
    if not schedule.warms_up_by_share:
        return (
            "It has kept no checkpoint from before the first step whose rate or loss would "
            "differ. train.keep_every keeps more of them."
        )
    warmup = schedule.warmup_steps(steps)
    warmup = int(warmup) if warmup < 1 or warmup.is_integer() else warmup
    train = setup.run.train
    pinned = train.model_copy(update={"schedule": train.schedule.changed({"warmup": warmup})})
    helps = _last_shared_checkpoint(folder, earlier, _with_train(setup, pinned))
    return "Its warm-up is a share of the budget, so it would now last longer. " + (
        f"Add train.schedule.warmup={warmup} to keep it as it was, and go on."
        if helps
        else "Runs with a warm-up in steps can be extended."
    )


def _last_shared_checkpoint(folder: RunFolder, earlier: Setup, setup: Setup) -> int:
    kept, last = set(folder.checkpoints.steps()), 0
    for progress in _course(folder):
        # A run validates its last step, so it can only end where the earlier one did too.
        if progress.step in kept and (progress.spent(earlier) or not progress.spent(setup)):
            best = folder.checkpoints.progress(progress.step).under(setup).best_step
            if not setup.run.train.keeps_best or best in (None, *kept):
                last = progress.step
        if progress.spent(setup) or _next_step(progress, earlier) != _next_step(progress, setup):
            break
    return last


def _course(folder: RunFolder) -> Iterator[Progress]:
    """The run's progress at its start and after each step."""
    yield Progress()
    for row in folder.rows():
        yield Progress(int(row["step"]), int(row["tokens"]), float(row["seconds"]))


def _next_step(progress: Progress, setup: Setup) -> tuple[float, object]:
    """All that the budget decides about a step: its rate and its loss."""
    steps = progress.expected_steps(setup)
    rate = setup.run.train.schedule.factor(progress.step, steps)
    return rate, setup.run.task.at(progress.step / max(steps, 1))
