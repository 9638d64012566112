"""The figures and verdicts of a comparison, as a report reads them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from tzoo.comparison.changes import flatten, label
from tzoo.comparison.experiment import TUNING_SEED, Judging
from tzoo.comparison.plan import MetricSpec, Plan, TrialRecipe, Variant
from tzoo.comparison.statistics import Estimate, Noise
from tzoo.comparison.trends import Scaling
from tzoo.comparison.trials import Search, Trial, records_file
from tzoo.comparison.verdicts import Stop, Verdict
from tzoo.core.notices import Notice


@dataclass(eq=False)
class Row:
    """One variant's figures. Whatever is None was not measured, and `note` says why."""

    variant: Variant
    search: Search
    trials: list[Trial]
    """One for each seed that it has, or is still due."""
    scores: dict[int, float]
    """The judged metric, by seed."""
    score: Estimate | None = None
    obstacle: str | None = None
    """Why its score cannot be ranked against the baseline's."""
    differences: dict[int, float] = field(default_factory=dict)
    difference: Estimate | None = None
    verdict: Verdict | None = None
    noise: Noise | None = None
    seeds_needed: int | None = None
    """How many seeds in all would probably settle it, if the difference is as large as it looks."""
    sample_needed: float | None = None
    """If more seeds would not settle it, the factor by which the held-out data must grow."""
    stopped: Stop | None = None
    """Under `seeds: auto`, why it has no more seeds."""
    lengths: dict[int, Estimate] = field(default_factory=dict)
    """The judged metric at each of `eval_lengths` at which all its seeds were scored."""
    note: str = ""

    @property
    def seeds(self) -> list[int]:
        return [trial.seed for trial in self.trials]

    @property
    def complete(self) -> bool:
        return bool(self.trials) and len(self.scores) == len(self.trials)

    @property
    def name(self) -> str:
        return self.variant.name

    @property
    def recipe(self) -> TrialRecipe:
        return self.search.chosen or self.variant.recipes[0]

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.finished]

    def values(self, metric: str) -> list[float]:
        return [t.outcome.metrics[metric] for t in self.finished if metric in t.outcome.metrics]

    @property
    def costs(self) -> dict[str, float | None]:
        """Means over the finished seeds. Tokens, FLOPs and seconds include every stage."""

        def mean(of: Callable[[Trial], float | None]) -> float | None:
            values = [value for value in map(of, self.finished) if value is not None]
            return fmean(values) if values else None

        return {
            "parameters": self.recipe.parameters,
            "flops_per_token": self.recipe.stages[-1].flops_per_token,
            "forward_flops_per_token": self.recipe.forward_flops_per_token,
            "tokens": mean(lambda t: t.spent("tokens")),
            "flops": mean(lambda t: t.spent("flops")),
            "seconds": mean(lambda t: t.spent("seconds")),
            "tokens_per_second": mean(lambda t: t.outcome.metrics.get("train/tokens_per_second")),
            "peak_memory_bytes": mean(lambda t: t.outcome.metrics.get("train/peak_memory_bytes")),
            "disk_bytes": mean(lambda t: t.outcome.deployment.get("disk_bytes")),
            "latency_seconds": mean(lambda t: t.outcome.deployment.get("latency_seconds")),
        }


@dataclass(frozen=True)
class Effect:
    """What one level of a factor changes from the first level, averaged over the other factors."""

    factor: str
    level: str
    reference: str
    differences: dict[int, float]
    difference: Estimate


@dataclass(frozen=True)
class Pair:
    """Two variants, the one with the better score first."""

    first: str
    second: str
    seeds: int
    difference: Estimate
    verdict: Verdict | None
    noise: Noise | None


@dataclass(frozen=True)
class Results:
    folder: Path
    plan: Plan
    judging: Judging
    measure: MetricSpec
    substitution: str | None
    """Why the metric is not the one that was asked for."""
    rows: list[Row]
    """In the experiment's order."""
    effects: list[Effect] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    """About the comparison as a whole. Each trial's own are in its result."""
    rungs: list["Results"] = field(default_factory=list)
    """In a ladder, the results at each scale. Rankings, pairs and effects are found only there."""
    scaling: Scaling | None = None
    """In a ladder, what its scales show together."""
    ladder: list[Row] = field(default_factory=list)
    """In the results of one scale, the rows of all scales."""

    @property
    def by_scale(self) -> dict[str, "Results"]:
        """Without `scales`, these results themselves under the empty name."""
        return {rung.rows[0].variant.scale: rung for rung in self.rungs} or {"": self}

    @property
    def names(self) -> list[str]:
        """Each variant's name, once."""
        return list(dict.fromkeys(row.name for row in self.rows))

    @property
    def baseline(self) -> Row:
        """In a ladder, that of the first scale."""
        name = self.plan.baseline(self.judging)
        return next(row for row in self.rows if row.name == name)

    @property
    def challengers(self) -> list[Row]:
        baseline = self.baseline.name
        return [row for row in self.rows if row.name != baseline]

    @property
    def adaptive(self) -> bool:
        return self.plan.adaptive

    @property
    def look(self) -> int:
        return self.plan.looks[-1].number

    @property
    def method(self) -> str:
        """How the intervals and the verdicts were made, in sentences."""
        scales, level = len(self.plan.scales), f"{100 * self.judging.confidence:g}%"
        others, where = len(self.plan.variants) - scales, " over all scales" * (scales > 1)
        if not any(row.recipe.trained for row in self.rows):
            words = [f"Nothing is trained, so {level} intervals cover the held-out sample's luck."]
        elif len(self.plan.seeds) == 1:
            return (
                f"With one seed, {level} intervals cover only the luck of the held-out sample, and "
                "a trained model gets no verdict."
            )
        else:
            words = [
                f"Means over seeds, with {level} intervals that cover the luck of training and of "
                "the held-out sample; differences are paired on both."
            ]
        if dropped := self.plan.dropped:
            words.append(
                f"Verdicts are corrected for {others + dropped} comparisons{where} (Holm), "
                f"counting {dropped} that this folder made earlier and the experiment now leaves "
                "out."
            )
        elif others > 1:
            words.append(f"Verdicts are corrected for {others} comparisons{where} (Holm).")
        if self.adaptive:
            words.append(
                f"Seeds were added as needed, up to {len(self.plan.seeds)} (Pocock's boundary)."
            )
        if self.look > 1:
            words.append(f"Intervals are widened for look {self.look} at these variants.")
        if self.judging.margin:
            words.append(f"Within ±{self.judging.margin:g} counts as equivalent.")
        if any(row.seeds_needed or row.sample_needed for row in self.rows):
            words.append(
                "The seeds or data that a variant needs are enough only if the difference is as "
                "large as it looks."
            )
        return " ".join(words)

    def records(
        self, trial: Trial, split: str | None = None, length: int | None = None
    ) -> list[dict[str, Any]] | None:
        """What evaluation kept of each example of a split or a benchmark's task, if anything."""
        from tzoo.tasks.records import load_records, records_name

        name = records_name(split or self.plan.split)
        file = records_file(self.folder / trial.folder, name, length)
        return load_records(file).records if file.exists() else None

    @property
    def title(self) -> str:
        return self.judging.title or self.folder.name

    @property
    def metric(self) -> str:
        return self.measure.on(self.plan.split)

    @property
    def ranked(self) -> list[Row]:
        """The rows that have a score for every seed and are comparable with the baseline."""
        return [row for row in self.rows if not row.obstacle and row.complete]

    @property
    def ranking(self) -> list[Row]:
        """`ranked`, the best first."""
        best_is_high = self.measure.higher_is_better
        return sorted(self.ranked, key=lambda row: fmean(row.scores.values()), reverse=best_is_high)

    @property
    def failures(self) -> list[tuple[Row, Trial]]:
        """Trials that did not finish. Diverged tuning trials are expected, and usually left out."""
        return [
            (row, trial)
            for row in self.rows
            for trial in [*row.search.trials, *row.trials]
            if not trial.finished
            if not (row.trials and (trial.seed, trial.outcome.status) == (TUNING_SEED, "diverged"))
        ]

    def changes(self, row: Row) -> dict[str, tuple[str | None, str | None]]:
        """Each key of the resolved config that differs: the baseline's value, and the row's."""
        before, after = _settings(self.baseline.recipe), _settings(row.recipe)
        pairs = {key: (before.get(key), after.get(key)) for key in after | before}
        changed = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
        # Do not list the options that disappeared because their block was replaced.
        swapped = tuple(key.removesuffix("type") for key in changed if key.endswith(".type"))
        return {k: p for k, p in changed.items() if p[1] is not None or not k.startswith(swapped)}


def _settings(recipe: TrialRecipe) -> dict[str, str]:
    """The last stage's config by dotted key, and where each earlier stage departs from it."""
    last = dict(flatten(recipe.stages[-1].config))
    settings = dict(last)
    for number, stage in enumerate(recipe.stages[:-1], 1):
        own = flatten(stage.config)
        settings |= {f"stage {number}: {key}": v for key, v in own if last.get(key) != v}
    return {key: label(value) for key, value in settings.items()}
