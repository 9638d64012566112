"""What the trials of a plan have left in their folders."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self
from zipfile import BadZipFile

import numpy as np

from tzoo.comparison.experiment import TUNING_SEED
from tzoo.comparison.grid_extension import at_edge
from tzoo.comparison.plan import Plan, TrialRecipe, Variant
from tzoo.core.errors import TzooError
from tzoo.core.storage import read_versioned, replacing, write_json
from tzoo.core.uncertainty import Influence

FILE = "trial.json"
INFLUENCES = "influences.npz"
FORMAT = 2

Status = Literal["finished", "diverged", "failed", "pending"]


@dataclass
class Outcome:
    """How one run ended, with what a comparison adds to the run's own result."""

    status: Status = "pending"
    message: str = ""
    result: dict[str, Any] = field(default_factory=dict)
    """The run's result.json."""
    lengths: dict[str, dict[str, float]] = field(default_factory=dict)
    """Metrics at each further length; none where the model cannot read that far."""
    prompts: list[str] | None = None
    """The prompts of `samples`, or None until samples have been drawn."""
    samples: list[dict[str, str]] = field(default_factory=list)
    queued: float = 0
    """The share of its time that it waited for a core that other programs held."""
    shared_gpu: bool = False
    """Other trials ran on its GPU, so the times in `result` are too long."""
    pace: float | None = None
    """Then these are the tokens a second of a short run that had the GPU to itself."""
    deployment: dict[str, float] = field(default_factory=dict)
    """`disk_bytes` and `latency_seconds`, once they are measured."""
    by_position: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The loss by position at each further length."""
    assessed: list[str] = field(default_factory=list)
    """The lengths whose records are kept; the empty one stands for the run's own."""
    unscored: dict[str, str] = field(default_factory=dict)
    """Why a length could not be scored."""
    inherited: bool = False
    """Release 0.1 trained it."""

    @property
    def metrics(self) -> dict[str, float]:
        found = dict(self.result.get("metrics", {}))
        if self.pace and found:
            found["train/tokens_per_second"] = self.pace
            found["train/seconds"] = found["train/tokens"] / self.pace
        for length, scores in self.lengths.items():
            found |= {f"{name}@{length}": score for name, score in scores.items()}
        return {name: x for name, x in found.items() if x is not None and math.isfinite(x)}

    def without_failures(self) -> Self:
        """As it was before whatever failed, so that it is tried again."""
        failed = self.status == "failed"
        return (
            replace(self, status="pending", message="", unscored={})
            if failed
            else replace(self, unscored={})
        )

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, vars(self), FORMAT)

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / FILE).exists():
            return cls()
        version, content = read_versioned(folder / FILE, FORMAT)
        content.setdefault("inherited", version == 1)
        return cls(**content)


def records_file(folder: Path, split: str, length: int | None = None) -> Path:
    return folder / "records" / f"{split}{f'@{length}' if length else ''}.parquet"


def errors_file(folder: Path, split: str) -> Path:
    return folder / "errors" / f"{split}.parquet"


def write_influences(folder: Path, influences: dict[str, Influence]) -> None:
    """Stores each influence under its metric's full name, such as `val/loss@512`."""
    facts = {name: vars(each) | {"parts": None} for name, each in influences.items()}
    with replacing(folder / INFLUENCES) as draft, draft.open("wb") as file:
        parts = (each.parts for each in influences.values())
        np.savez(file, *parts, format=FORMAT, facts=json.dumps(facts))


def read_influences(folder: Path) -> dict[str, Influence]:
    if not (path := folder / INFLUENCES).exists():
        return {}
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return {
                name: Influence(**facts | {"parts": stored[f"arr_{index}"]})
                for index, (name, facts) in enumerate(json.loads(str(stored["facts"])).items())
            }
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise TzooError(
            f"{path}: damaged ({error}). Delete it and {FILE}, and run the comparison again."
        ) from None


@dataclass(frozen=True)
class Trial:
    """A recipe under one seed."""

    recipe: TrialRecipe
    seed: int
    outcomes: list[Outcome]
    """The outcome of each stage."""

    @classmethod
    def read(cls, out: Path, recipe: TrialRecipe, seed: int) -> Self:
        return cls(recipe, seed, [Outcome.read(out / s.folder(seed)) for s in recipe.stages])

    @property
    def reached(self) -> int:
        """The first stage that has not finished, or else the last."""
        statuses = [outcome.status for outcome in self.outcomes[:-1]]
        return next((i for i, status in enumerate(statuses) if status != "finished"), len(statuses))

    @property
    def outcome(self) -> Outcome:
        return self.outcomes[self.reached]

    @property
    def folder(self) -> str:
        return self.recipe.stages[self.reached].folder(self.seed)

    @property
    def log(self) -> str:
        return self.recipe.stages[self.reached].log(self.seed)

    @property
    def finished(self) -> bool:
        return self.outcome.status == "finished"

    def spent(self, unit: str, stages: slice = slice(None)) -> float:
        """The `tokens`, `flops` or `seconds` of training, summed over stages."""
        return sum(
            outcome.metrics.get("train/tokens", 0) * stage.flops_per_token
            if unit == "flops"
            else outcome.metrics.get(f"train/{unit}", 0)
            for stage, outcome in zip(
                self.recipe.stages[stages], self.outcomes[stages], strict=True
            )
        )


@dataclass(frozen=True)
class Search:
    """A variant's tuning trials, and the recipe that they point to."""

    trials: list[Trial]
    scores: list[float | None]
    chosen: TrialRecipe | None
    """None while a trial is pending, or if none finished."""
    edges: list[str]
    """The keys whose chosen value is the least or the greatest that was tried."""
    widened: dict[str, list[Any]] = field(default_factory=dict)
    """The values that were tried beyond those of the experiment."""

    @classmethod
    def read(cls, out: Path, plan: Plan, variant: Variant) -> Self:
        if not plan.tuned_by:
            return cls([], [], variant.recipes[0], [])
        if variant.tuned_at:
            rungs = (each for each in plan.variants if each.name == variant.name)
            found = cls.read(out, plan, next(it for it in rungs if it.scale == variant.tuned_at))
            for recipe in variant.recipes:
                if found.chosen and recipe.point == found.chosen.point:
                    return cls([], [], recipe, found.edges, found.widened)
            return cls([], [], None, [])
        trials = [Trial.read(out, recipe, TUNING_SEED) for recipe in variant.recipes]
        scores = [t.outcome.metrics.get(f"val/{plan.tuned_by}") for t in trials]
        scored = {index: score for index, score in enumerate(scores) if score is not None}
        if not scored or any(trial.outcome.status == "pending" for trial in trials):
            return cls(trials, scores, None, [])
        name = plan.tuned_by.partition("@")[0]
        higher = next(measure.higher_is_better for measure in plan.measures if measure.name == name)
        chosen = variant.recipes[(max if higher else min)(scored, key=scored.__getitem__)]
        tried = {key: variant.tried(key) for key in plan.tune}
        edges = [key for key, values in tried.items() if at_edge(chosen.point[key], values)]
        added = {
            key: [v for v in values if v not in plan.tune[key]] for key, values in tried.items()
        }
        return cls(trials, scores, chosen, edges, {key: new for key, new in added.items() if new})
