"""The trials and their logs as dataframes."""

import io
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pandas as pd

from tzoo.comparison.report import document
from tzoo.comparison.results import Results, Row
from tzoo.comparison.trials import Trial
from tzoo.core.errors import TzooError

UNITS = ("tokens", "flops", "seconds")
"""What a trial spends, summed over its stages."""


def at_each_scale(make: Callable[[Results], pd.DataFrame], results: Results) -> pd.DataFrame:
    """For a ladder, stacks the frames of its scales, with the scale as the first column."""
    if not results.rungs:
        return make(results)
    parts = [make(rung).assign(scale=scale) for scale, rung in results.by_scale.items()]
    whole = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    return whole[["scale", *whole.columns.drop("scale")]]


def pairs(results: Results) -> pd.DataFrame:
    return frame(document.pairs(results), ["first", "second", "difference"])


def trials(results: Results) -> pd.DataFrame:
    lines = [_line(row, trial) for row in results.rows for trial in row.trials]
    return frame(lines, ["variant", "seed", "status"])


def tuning(results: Results) -> pd.DataFrame:
    lines = [
        {"variant": row.name, **trial.recipe.point, "chosen": trial.recipe is row.search.chosen}
        | _line(row, trial)
        for row in results.rows
        for trial in row.search.trials
    ]
    return frame(lines, ["variant", "chosen", "seed", "status"])


def curves(results: Results) -> pd.DataFrame:
    keys = ["variant", "seed", "stage"]
    logs = [
        log(results.folder, trial, stage).assign(variant=row.name, seed=trial.seed, stage=stage + 1)
        for row in results.rows
        for trial in row.trials
        for stage in range(trial.reached + 1)
    ]
    whole = pd.concat([each for each in logs if len(each)] or [pd.DataFrame()], ignore_index=True)
    return whole.reindex(columns=list(dict.fromkeys([*keys, "step", *UNITS, *whole.columns])))


def positions(results: Results) -> pd.DataFrame:
    lines = [
        {"variant": row.name, "seed": trial.seed, "length": length}
        | dict(zip(curve, point, strict=True))
        for row in results.rows
        for trial in row.finished
        for length in [None, *results.plan.eval_lengths]
        for curve in [by_position(trial, results.plan.split, length)]
        for point in zip(*curve.values(), strict=True)
    ]
    columns = ["variant", "seed", "length", "position", "loss", "count"]
    return frame(lines, columns).astype({"length": "Int64"})


def by_position(trial: Trial, split: str, length: int | None) -> dict[str, list[float]]:
    """A language model's loss by position, at one of `eval_lengths` or as it was trained."""
    outcome = trial.outcome
    found = outcome.by_position.get(str(length)) if length else outcome.result.get("by_position")
    return (found or {}).get(split, {})


def log(
    folder: Path, trial: Trial, stage: int, metrics: Collection[str] | None = None
) -> pd.DataFrame:
    """One stage's metrics.csv, with `UNITS` counted from the start of the trial."""
    own = trial.recipe.stages[stage]
    path = folder / own.folder(trial.seed) / "metrics.csv"
    # A trial that runs, or was killed, may have written half of its last line.
    text = path.read_bytes().rpartition(b"\n")[0] if path.exists() else b""
    if b"\n" not in text:
        return pd.DataFrame()
    try:
        rows = pd.read_csv(
            io.BytesIO(text),
            usecols=lambda name: metrics is None or name in UNITS or name in metrics,
            dtype={"step": int, "tokens": int, "seconds": float},
        )
        rows["flops"] = rows["tokens"] * float(own.flops_per_token)
    except (ValueError, KeyError) as error:
        raise TzooError(f"{path}: damaged ({error}). Restore it, or remove it.") from None
    if pace := trial.outcomes[stage].pace:
        rows["seconds"] = rows["tokens"] / pace
    for unit in UNITS:
        rows[unit] += trial.spent(unit, slice(stage))
    return rows


def _line(row: Row, trial: Trial) -> dict[str, Any]:
    outcome = trial.outcome
    figures: dict[str, float] = {"parameters": trial.recipe.parameters}
    if trial.finished:
        figures |= {unit: trial.spent(unit) for unit in UNITS} | outcome.deployment
    levels = dict(row.variant.levels)
    if levels.get("variant", row.name) != row.name:  # under a grid, whose levels the name has too
        levels["variant_level"] = levels["variant"]
    return {
        **levels,
        "variant": row.name,
        "seed": trial.seed,
        "status": outcome.status,
        **outcome.metrics,
        **figures,
        "message": outcome.message,
        "folder": trial.folder,
    }


def frame(lines: list[dict[str, Any]], first: list[str]) -> pd.DataFrame:
    """With the `first` columns in front, and present even if there are no lines."""
    columns = dict.fromkeys([*first, *(key for line in lines for key in line)])
    return pd.DataFrame(lines, columns=list(columns))
