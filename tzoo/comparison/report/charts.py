"""Which charts a comparison gets, and what is in them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from tzoo.comparison.experiment import TOLERANCE
from tzoo.comparison.report import findings, frames
from tzoo.comparison.report.axes import Axis, Chart, Forest, Interval, Line, Mark
from tzoo.comparison.report.formats import count, duration, milliseconds, size
from tzoo.comparison.results import Results, Row
from tzoo.comparison.statistics import Estimate, pareto_front

MOST_POINTS = 60
FEWEST_TOKENS = 500
EARLY = 0.2
"""The y-axis ignores this first share of training, so that the end stays readable."""

_SPENT = {"tokens": "training tokens", "flops": "training FLOPs", "seconds": "training time"}
_COSTS = {
    "flops": ("flops", "training FLOPs", count),
    "flops_per_token": ("flops-per-token", "training FLOPs per token", count),
    "seconds": ("time", "training time", duration),
    "parameters": ("parameters", "parameters", count),
    "peak_memory_bytes": ("memory", "peak memory", size),
    "disk_bytes": ("disk", "size on disk", size),
    "latency_seconds": ("latency", "latency for one example", milliseconds),
}


@dataclass(frozen=True)
class Charts:
    """Each list is empty where there is nothing to show."""

    differences: list[Forest] = field(default_factory=list)
    effects: list[Forest] = field(default_factory=list)
    curves: list[Chart] = field(default_factory=list)
    lengths: list[Chart] = field(default_factory=list)
    positions: list[Chart] = field(default_factory=list)
    costs: list[Chart] = field(default_factory=list)
    scaling: list[Chart] = field(default_factory=list)
    rungs: list["Charts"] = field(default_factory=list)
    """In a ladder, the further charts of each scale."""

    @property
    def all(self) -> list[Chart | Forest]:
        """With the names of their files, which for a scale's begin with its number."""
        own = [chart for name, group in vars(self).items() if name != "rungs" for chart in group]
        return own + [
            replace(chart, name=f"scale{number}-{chart.name}")
            for number, rung in enumerate(self.rungs, 1)
            for chart in rung.all
        ]


def of(results: Results) -> Charts:
    names, metric = results.names, findings.metric_in_words(results.metric)
    intervals = [
        Interval(it.variant.title, it.difference, it.differences, it.verdict, names.index(it.name))
        for it in sorted(results.challengers, key=lambda row: names.index(row.name))
    ]
    title = f"difference in {metric} from {results.baseline.name}"
    differences = _forest(results, "differences", title, intervals)
    if not results.scaling:
        return replace(_of_one_scale(results), differences=differences)
    rungs = list(map(_of_one_scale, results.rungs))
    return Charts(differences, scaling=_against_compute(results, title), rungs=rungs)


def _of_one_scale(results: Results) -> Charts:
    effects = [
        Interval(f"{it.factor}: {it.level} against {it.reference}", it.difference, it.differences)
        for it in results.effects
    ]
    metric = findings.metric_in_words(results.metric)
    return Charts(
        effects=_forest(results, "effects", f"difference in {metric}", effects),
        curves=learning_curves(results),
        lengths=_by_length(results),
        positions=_by_position(results),
        costs=cost_charts(results),
    )


def _against_compute(results: Results, difference: str) -> list[Chart]:
    """Each variant's score, and its difference from the baseline, through the measured rungs."""
    assert results.scaling
    rows = {(row.name, row.variant.scale): row for row in results.rows}
    scores, differences = [], []
    for index, (name, rungs) in enumerate(results.scaling.curves.items()):
        # A score's own interval is mostly the held-out sample's luck, which all rungs share.
        spans = [Estimate(it.mean, min(it.scores.values), max(it.scores.values)) for it in rungs]
        leads = [rows[name, rung.scale].difference for rung in rungs]
        scores.append(_through(index, [rung.flops for rung in rungs], spans))
        differences.append(_through(index, [rung.flops for rung in rungs], leads))
    if not (spent := [x for line in scores for x in line.x]):
        return []
    span = max(spent) / min(spent)
    digits = (1,) if span > 300 else (1, 3) if span > 30 else (1, 2, 5)
    ticks = [digit * 10**power for power in range(30) for digit in digits]
    x, charts = Axis.of_ratios("training FLOPs", ticks, spent, count), []
    for name, title, every, zero in (
        ("scaling", findings.metric_in_words(results.metric), scores, []),
        ("leads", difference, differences, [0.0]),
    ):
        if lines := [line for line in every if len(line.x)]:
            y = Axis.over(title, np.concatenate([zero, *(it.by_seed.ravel() for it in lines)]))
            marks = [
                Mark(it.variant, *at) for it in lines for at in zip(it.x, it.mean, strict=True)
            ]
            guide = ([x.start, x.end], zero * 2) if zero else None
            charts.append(Chart(name, x, y, lines, marks, guide))
    return charts


def _through(variant: int, xs: list[float], ys: Sequence[Estimate | None]) -> Line:
    """A line through the estimates, whose band runs between their bounds."""
    known = [(x, it.mean, it.low, it.high) for x, it in zip(xs, ys, strict=True) if it]
    x, mean, *bounds = np.array(known, float).reshape(-1, 4).T
    return Line(variant, x, np.where(np.isnan(bounds), mean, bounds), mean)


def learning_curves(results: Results) -> list[Chart]:
    """The judged metric during training, or else the nearest one that all variants logged."""
    rows = _comparable(results)
    names = [f"val/{results.measure.name.partition('@')[0]}"]
    if len({row.recipe.scoring["tokenizer"] for row in rows.values()}) == 1:
        names += ["val/loss", "train/loss"]
    logs = {
        index: [frames.log(results.folder, trial, trial.reached, names) for trial in row.finished]
        for index, row in rows.items()
    }
    name, points = "", dict[int, np.ndarray]()
    for fewest, other in itertools.product((4, 2), names):
        found = {index: _side_by_side(seeds, other) for index, seeds in logs.items()}
        found = {index: each for index, each in found.items() if each.shape[1] >= fewest}
        if len(found) > len(points):  # a variant that is only scored has none of them
            name, points = other, found
        if len(points) == len(logs):
            break
    if not points:
        return []
    late = [each[:, int(EARLY * each.shape[1]) :, -1].ravel() for each in points.values()]
    y, charts = Axis.over(findings.metric_in_words(name), np.concatenate(late)), []
    for column, unit in enumerate(frames.UNITS):
        if unit != "seconds" or findings.timings_comparable(results):
            lines = [Line(i, it[..., column].mean(0), it[..., -1]) for i, it in points.items()]
            show = duration if unit == "seconds" else count
            x = Axis.over(_SPENT[unit], [0, 1.02 * max(it.x[-1] for it in lines)], show, 0)
            charts.append(Chart(f"curves-{unit.replace('seconds', 'time')}", x, y, lines))
    return charts


def cost_charts(results: Results) -> list[Chart]:
    """Quality against each cost in which the variants differ."""
    ranked = {row.name for row in results.ranked}
    rows = {index: row for index, row in enumerate(results.rows) if row.name in ranked}
    if len(rows) < 2:
        return []
    scores = [float(np.mean(list(row.scores.values()))) for row in rows.values()]
    losses = [-score if results.measure.higher_is_better else score for score in scores]
    y = Axis.over(findings.metric_in_words(results.metric), scores, padding=0.12)
    costs = [row.costs for row in rows.values()]
    charts: list[Chart] = []
    for key, (name, title, show) in _COSTS.items():
        spent = [each[key] or 0 for each in costs]
        repeats = key == "flops_per_token" and charts  # the training FLOPs say the same
        unfair = key == "seconds" and not findings.timings_comparable(results)
        if max(spent) <= min(spent) * (1 + TOLERANCE) or repeats or unfair:
            continue
        x, front = Axis.over(title, [0, 1.06 * max(spent)], show, 0), pareto_front(spent, losses)
        # A staircase: each point is the best to be had until the next one can be afforded.
        steps = np.repeat([*(spent[i] for i in front), x.end], 2)[1:-1]
        stairs = steps.tolist(), np.repeat([scores[i] for i in front], 2).tolist()
        marks = [Mark(index, spent[i], scores[i], i in front) for i, index in enumerate(rows)]
        charts.append(Chart(f"cost-{name}", x, y, marks=marks, guide=stairs))
    return charts


def _forest(results: Results, name: str, title: str, intervals: list[Interval]) -> list[Forest]:
    margin, drawn = results.judging.margin, [it for it in intervals if it.difference]
    values = [-(margin or 0), margin or 0]
    for interval in intervals:
        if found := interval.difference:
            values += [*interval.by_seed.values(), found.mean, found.low or 0, found.high or 0]
    x = Axis.over(title, values)
    return [Forest(name, x, intervals, margin, results.measure.higher_is_better)] if drawn else []


def _by_length(results: Results) -> list[Chart]:
    metric, lengths = results.metric.partition("@")[0], results.plan.eval_lengths
    lines = []
    for index, row in _comparable(results).items():
        scored = {length: row.values(f"{metric}@{length}") for length in sorted(lengths)}
        if whole := {n: ys for n, ys in scored.items() if len(ys) == len(row.finished)}:
            lines.append(Line(index, np.array(list(whole)), np.array(list(whole.values())).T))
    if not lines:
        return []
    ends = [Mark(line.variant, line.x[-1], line.mean[-1]) for line in lines]
    x = Axis.of_ratios("length", lengths, lengths)
    return [Chart("lengths", x, _over(findings.metric_in_words(metric), lines), lines, ends)]


def _by_position(results: Results) -> list[Chart]:
    """At the training length, and at each of `eval_lengths` that shows something else."""
    tokenizer = results.baseline.recipe.scoring["tokenizer"]
    # Under another tokenizer, both a position and a token's loss mean something else.
    rows = {
        i: r for i, r in _comparable(results).items() if r.recipe.scoring["tokenizer"] == tokenizer
    }
    trained = {row.recipe.stages[-1].config["data"].get("length") for row in rows.values()}
    trained_at = trained.pop() if len(trained) == 1 else None
    charts = []
    for length in [None, *(n for n in results.plan.eval_lengths if n != trained_at)]:
        lines = []
        for index, row in rows.items():
            seeds = [frames.by_position(t, results.plan.split, length) for t in row.finished]
            if all(seeds) and len({len(curve["loss"]) for curve in seeds}) == 1:
                lines.append(_pooled(index, seeds))
        if not (lines := [line for line in lines if len(line.x) > 1]):
            continue
        last = max(line.x[-1] for line in lines)
        title = "tokens read" + (f", in rows of {length:,}" if length else "")
        x = Axis.of_ratios(title, [2**n for n in range(32)], [min(it.x[0] for it in lines), last])
        y = _over(findings.metric_in_words(f"{results.plan.split}/loss"), lines)
        guide = ([trained_at] * 2, [y.start, y.end]) if trained_at and trained_at < last else None
        charts.append(Chart(f"positions{f'-{length}' if length else ''}", x, y, lines, guide=guide))
    return charts


def _pooled(variant: int, seeds: list[dict[str, list[float]]]) -> Line:
    """Merges neighbouring position bins that hold too few tokens for a stable mean."""
    counts = np.array(seeds[0]["count"])
    enough, starts = min(FEWEST_TOKENS, counts.sum() / 8), [0]
    for index in range(1, len(counts)):
        if min(counts[starts[-1] : index].sum(), counts[index:].sum()) >= enough:
            starts.append(index)
    values = np.array([seeds[0]["position"], *(curve["loss"] for curve in seeds)], float)
    means = np.add.reduceat(values * counts, starts, 1) / np.add.reduceat(counts, starts)
    means = means[:, np.isfinite(means).all(0)]
    return Line(variant, means[0], means[1:])


def _comparable(results: Results) -> dict[int, Row]:
    return {i: row for i, row in enumerate(results.rows) if row.finished and not row.obstacle}


def _over(title: str, lines: Iterable[Line]) -> Axis:
    return Axis.over(title, np.concatenate([line.by_seed.ravel() for line in lines]))


def _side_by_side(logs: list[pd.DataFrame], name: str) -> np.ndarray:
    """Stacks the logs as (seeds, points, units and then the metric), cut to the shortest."""
    columns = [*frames.UNITS, name]
    curves = [log.reindex(columns=columns).dropna().to_numpy(float) for log in logs]
    points = np.stack([curve[: min(map(len, curves))] for curve in curves])
    points = points[:, np.isfinite(points).all((0, 2))]
    if points.shape[1] > MOST_POINTS:
        points = np.stack([part.mean(1) for part in np.array_split(points, MOST_POINTS, 1)], 1)
    return points
