"""The tables of a report as cells of text, and the same figures unrounded for programs."""

from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from tzoo.comparison.changes import describe
from tzoo.comparison.report import findings
from tzoo.comparison.report.formats import MISSING, Scale, count, duration, milliseconds, size
from tzoo.comparison.results import Results, Row
from tzoo.comparison.statistics import Estimate, estimate
from tzoo.comparison.trials import Trial

COSTS = {
    "parameters": ("parameters", count),
    "flops": ("FLOPs", count),
    "forward_flops_per_token": ("FLOPs/token", count),
    "seconds": ("time", duration),
    "tokens_per_second": ("tokens/s", count),
    "peak_memory_bytes": ("peak memory", size),
    "disk_bytes": ("on disk", size),
    "latency_seconds": ("latency", milliseconds),
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def main_table(results: Results) -> Table:
    scale = Scale.of(results)
    # Models that are only scored have no costs of training.
    costs = [key for key in COSTS if any(row.costs[key] for row in results.rows)]
    if "flops" in costs:
        costs.remove("forward_flops_per_token")
    header = ["variant", results.metric, "difference", "verdict", *(COSTS[k][0] for k in costs)]
    rows = []
    for row in results.rows:
        verdict = "baseline" if row is results.rows[0] else row.verdict or "none"
        rows.append(
            [
                row.name,
                scale.score(row.score),
                scale.difference(row.difference),
                f"{verdict} ({row.note})" if row.note else verdict,
                *(COSTS[key][1](row.costs[key]) for key in costs),
            ]
        )
    return Table("Results", header, rows)


def effects_table(results: Results) -> Table:
    scale = Scale.of(results)
    rows = [
        [e.factor, e.level, e.reference, scale.difference(e.difference)] for e in results.effects
    ]
    return Table("Main effects", ["factor", "level", "against", "difference"], rows)


def by_length(results: Results, row: Row) -> dict[int, list[float]]:
    """The judged metric of each finished seed at each of `eval_lengths`."""
    metric = results.metric.partition("@")[0]
    return {length: row.values(f"{metric}@{length}") for length in results.plan.eval_lengths}


def lengths_table(results: Results) -> Table:
    scale, lengths = Scale.of(results), results.plan.eval_lengths

    def cell(row: Row, values: list[float]) -> str:
        if not values:
            return "too long" if row.finished else MISSING
        return scale.score(estimate(values, results.judging.confidence))

    rows = [
        [row.name, *(cell(row, values) for values in by_length(results, row).values())]
        for row in results.rows
        if lengths
    ]
    return Table("By length", ["variant", *(f"{length:,}" for length in lengths)], rows)


def tuning_table(results: Results) -> Table:
    scale = Scale.of(results)

    def cell(row: Row, trial: Trial, score: float | None) -> str:
        edge = ", at the edge" if row.search.edges else ""
        chosen = f" (chosen{edge})" if trial.recipe is row.search.chosen else ""
        return trial.outcome.status if score is None else scale.plain(score) + chosen

    points = [describe(trial.recipe.point) for trial in results.rows[0].search.trials]
    rows = [
        [row.name, *(cell(row, *p) for p in zip(row.search.trials, row.search.scores, strict=True))]
        for row in results.rows
        if points
    ]
    return Table("Tuning", ["variant", *points], rows)


def failures_table(results: Results) -> Table:
    rows = [
        [row.name, str(trial.seed), trial.outcome.status, trial.outcome.message, trial.log]
        for row, trial in results.failures
    ]
    return Table("Unfinished trials", ["variant", "seed", "state", "why", "log"], rows)


def fairness_table(results: Results) -> Table:
    rows = [[c.what, "yes" if c.equal else "no", c.detail] for c in findings.conditions(results)]
    return Table("What was equal", ["what", "equal", "detail"], rows)


def summary_tables(results: Results) -> list[Table]:
    """Those that have anything to show."""
    makers = (main_table, effects_table, lengths_table, tuning_table, failures_table)
    return [table for make in makers if (table := make(results)).rows]


def figures(results: Results, row: Row) -> dict[str, Any]:
    """One variant's line of results.csv and of the dataframe."""

    def parts(found: Estimate | None, names: tuple[str, ...]) -> dict[str, float | None]:
        return dict(zip(names, asdict(found).values() if found else [None] * 3, strict=True))

    names = dict.fromkeys(name for trial in row.finished for name in trial.outcome.metrics)
    return {
        "name": row.name,
        **row.variant.levels,
        "metric": results.metric,
        **parts(row.score, ("mean", "low", "high")),
        **parts(row.difference, ("difference", "difference_low", "difference_high")),
        "verdict": row.verdict,
        "note": row.note,
        "seeds": len(row.scores),
        "seeds_needed": row.seeds_needed,
        **row.costs,
        **{name: fmean(row.values(name)) for name in names if not name.startswith("train/")},
    }


def document(results: Results) -> dict[str, Any]:
    """What results.json holds: every figure, and the trials that each comes from."""

    def trace(trial: Trial) -> dict[str, Any]:
        outcome = trial.outcome
        return {
            "seed": trial.seed,
            "status": outcome.status,
            "message": outcome.message,
            "folder": trial.folder,
            "stages": [stage.folder(trial.seed) for stage in trial.recipe.stages],
            "metrics": outcome.metrics,
            **{key: outcome.result.get(key) for key in ("choices", "data", "versions", "hardware")},
        }

    variants = [
        {
            **figures(results, row),
            "changes": {key: own for key, (_, own) in results.changes(row).items()},
            "tuned": row.search.chosen and row.search.chosen.point,
            "tuned_at_edge": row.search.edges,
            "tuning": [{"point": t.recipe.point, **trace(t)} for t in row.search.trials],
            "trials": [trace(trial) for trial in row.trials],
        }
        for row in results.rows
    ]
    return {
        **results.judging.dump(),
        "conclusion": findings.conclusion(results),
        "metric": results.metric,
        "higher_is_better": results.measure.higher_is_better,
        "seeds": results.plan.seeds,
        "baseline": results.rows[0].name,
        "variants": variants,
        "effects": [asdict(effect) for effect in results.effects],
        "fairness": [asdict(condition) for condition in findings.conditions(results)],
        "cautions": findings.cautions(results),
    }
