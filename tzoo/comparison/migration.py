"""Reuses the trials of a comparison that release 0.1 stored."""

from dataclasses import replace
from pathlib import Path

from tzoo.comparison import identity
from tzoo.comparison.assessing import assess_trial
from tzoo.comparison.experiment import TUNING_SEED
from tzoo.comparison.plan import Plan, Stage
from tzoo.comparison.trials import Trial
from tzoo.training.folder import RunFolder
from tzoo.training.record import RunRecord


def inherited_name(
    out: Path, released: Plan, key: str, record: RunRecord, before: list[Stage]
) -> str | None:
    """The name under which release 0.1 trained this run, after the stages `before`.

    The names of release 0.1 hash its source files, so at first runs are matched by config and data.
    After that they are matched by the current key, so that any later edit invalidates them.
    """
    if released.inherited:
        return released.inherited.get(key)
    names = [stage.name for stage in before]
    for recipe in released.recipes:
        if [stage.name for stage in recipe.stages[:-1][: len(names)]] != names:
            continue
        stage = recipe.stages[len(names)]
        folders = (RunFolder(out / stage.folder(seed)) for seed in [*released.seeds, TUNING_SEED])
        if stored := next(filter(None, (folder.record() for folder in folders)), None):
            train = stored.run["train"] | {"seed": record.run["train"]["seed"]}
            stored = replace(stored, run=stored.run | {"train": train})
            alike = identity.speed_settings(stored) == identity.speed_settings(record)
            if alike and not stored.changes(record):
                return stage.name
    return None


def score_stored_models(out: Path, plan: Plan) -> None:
    """Release 0.1 kept no records, so each finished model is scored once more."""
    for recipe in plan.recipes:
        for seed in plan.seeds:
            trial = Trial.read(out, recipe, seed)  # afresh, since recipes may share a folder
            lengths = [int(length) for length in trial.outcome.lengths]
            due = {"", *trial.outcome.lengths} - {*trial.outcome.assessed}
            if trial.finished and trial.outcome.inherited and due:
                assess_trial((out / trial.folder).resolve(), trial.outcome, lengths)
