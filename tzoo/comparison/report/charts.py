"""The page's charts in percent, so that they fit any screen with text at one size."""

import csv
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tzoo.comparison.experiment import TOLERANCE
from tzoo.comparison.report import findings, tables
from tzoo.comparison.report.formats import count, duration, milliseconds, size
from tzoo.comparison.results import Results, Row
from tzoo.comparison.statistics import Estimate, pareto_front

MOST_POINTS = 60
EARLY = 0.2
"""The share of training whose steep fall may leave a chart, so that the end can be read."""

Series = tuple[int, np.ndarray, np.ndarray]
"""A variant's index, its x values, and its y values of shape (seeds, points)."""


@dataclass(frozen=True)
class Axis:
    title: str
    start: float
    end: float
    ticks: dict[float, str]
    logarithmic: bool = False

    @classmethod
    def over(
        cls,
        title: str,
        values: Iterable[float],
        show: Callable[[float], str] = "{:g}".format,
        padding: float = 0.07,
    ) -> Self:
        from matplotlib.ticker import MaxNLocator

        least, most = min(values := list(values)), max(values)
        room = (most - least) * padding if most > least else abs(most) / 10 or 1
        start, end = least - room, most + room
        ticks = np.round(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(start, end), 12) + 0
        shown = {t: show(t).replace("-", "−") for t in ticks.tolist() if start <= t <= end}
        return cls(title, start, end, shown)

    @classmethod
    def of_ratios(cls, title: str, ticks: dict[float, str], values: Sequence[float]) -> Self:
        room = max(max(values) / min(values), 2) ** 0.07
        return cls(title, min(values) / room, max(values) * room, ticks, logarithmic=True)

    def at(self, value: float) -> float:
        warp: Callable[[float], float] = math.log if self.logarithmic else float
        share = (warp(value) - warp(self.start)) / (warp(self.end) - warp(self.start))
        return round(100 * min(max(share, -50), 50), 2)


@dataclass
class Chart:
    x: Axis
    y: Axis
    lines: list[tuple[int, str, str]] = field(default_factory=list)
    """A variant's index, the points of its mean, and those of the band around it."""
    marks: list[tuple[int, float, float, bool]] = field(default_factory=list)
    """A variant's index, where it is, and whether it is on the front."""
    front: str = ""

    def path(self, xs: Iterable[float], ys: Iterable[float]) -> str:
        return " ".join(
            f"{self.x.at(x)},{100 - self.y.at(y):g}" for x, y in zip(xs, ys, strict=True)
        )

    def draw(self, series: Iterable[Series]) -> Self:
        for index, xs, ys in series:
            band = self.path([*xs, *xs[::-1]], [*ys.min(0), *ys.max(0)[::-1]])
            self.lines.append((index, self.path(xs, ys.mean(0)), band))
        return self


def interval_axis(results: Results, drawn: Iterable[tuple[Estimate, dict[int, float]]]) -> Axis:
    margin = results.judging.margin or 0
    values = [-margin, margin]
    for difference, by_seed in drawn:
        values += [*by_seed.values(), difference.low or 0, difference.high or 0]
    return Axis.over(findings.metric_in_words(results.metric), values, "{:g}".format)


def learning_curves(results: Results) -> list[Chart]:
    """The judged metric during training, or else the nearest one that training logged."""
    logs = {
        index: [_read_log(results, trial.folder) for trial in row.finished]
        for index, row in enumerate(results.rows)
        if row.finished and not row.obstacle
    }
    names = [f"val/{results.measure.name.partition('@')[0]}"]
    if len({results.rows[index].recipe.scoring["tokenizer"] for index in logs}) == 1:
        names += ["val/loss", "train/loss"]
    for fewest, name in itertools.product((4, 2), names):
        charts: list[Chart] = []
        for unit, show in (("tokens", count), ("seconds", duration)):
            series = [_series(results.rows[i], i, runs, unit, name) for i, runs in logs.items()]
            if not (drawn := [each for each in series if len(each[1]) >= fewest]):
                break
            late = np.concatenate([ys[:, int(EARLY * len(xs)) :].ravel() for _, xs, ys in drawn])
            x = Axis.over(f"training {unit}", [0, *(xs[-1] for _, xs, _ in drawn)], show, 0)
            charts.append(Chart(x, Axis.over(findings.metric_in_words(name), late)).draw(drawn))
        if charts:
            return charts if findings.timings_comparable(results) else charts[:1]
    return []


def length_chart(results: Results) -> Chart | None:
    series = []
    for index, row in enumerate(results.rows):
        scored = tables.by_length(results, row)
        whole = {n: ys for n, ys in scored.items() if ys and len(ys) == len(row.finished)}
        if whole and not row.obstacle:
            series.append((index, np.array(list(whole)), np.array(list(whole.values())).T))
    if not series:
        return None
    lengths = results.plan.eval_lengths
    x = Axis.of_ratios("length", {length: f"{length:,}" for length in lengths}, lengths)
    title = findings.metric_in_words(results.metric.partition("@")[0])
    chart = Chart(x, Axis.over(title, np.concatenate([ys.ravel() for *_, ys in series])))
    chart.marks = [(i, x.at(xs[-1]), chart.y.at(ys[:, -1].mean()), True) for i, xs, ys in series]
    return chart.draw(series)


def cost_charts(results: Results) -> list[Chart]:
    """Quality against each cost in which the variants differ."""
    costs = {
        "flops": ("training FLOPs", count),
        "forward_flops_per_token": ("FLOPs to read a token", count),
        "seconds": ("training time", duration),
        "parameters": ("parameters", count),
        "peak_memory_bytes": ("peak memory", size),
        "disk_bytes": ("size on disk", size),
        "latency_seconds": ("latency for one example", milliseconds),
    }
    if not findings.timings_comparable(results):
        del costs["seconds"]
    rows = {results.rows.index(row): row for row in results.ranked}
    scores = [float(np.mean(list(row.scores.values()))) for row in rows.values()]
    losses = [-score if results.measure.higher_is_better else score for score in scores]
    charts: list[Chart] = []
    for key, (title, show) in costs.items():
        spent = [row.costs[key] or 0 for row in rows.values()]
        repeats = key == "forward_flops_per_token" and charts  # the training FLOPs say the same
        if len(rows) < 2 or max(spent) <= min(spent) * (1 + TOLERANCE) or repeats:
            continue
        x = Axis.over(title, [0, 1.06 * max(spent)], show, 0)
        chart = Chart(x, Axis.over(findings.metric_in_words(results.metric), scores, padding=0.12))
        front = pareto_front(spent, losses)
        # A staircase: each point is the best to be had until the next one can be afforded.
        steps = np.repeat([*(spent[i] for i in front), x.end], 2)[1:-1]
        chart.front = chart.path(steps, np.repeat([scores[i] for i in front], 2))
        for place, index in enumerate(rows):
            chart.marks.append(
                (index, x.at(spent[place]), chart.y.at(scores[place]), place in front)
            )
        charts.append(chart)
    return charts


def _read_log(results: Results, folder: str) -> list[dict[str, str]]:
    path = results.folder / folder / "metrics.csv"
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def _series(row: Row, index: int, logs: list[list[dict[str, str]]], unit: str, name: str) -> Series:
    """Seeds side by side for as long as all of them last, after what earlier stages spent."""
    curves = [[(line[unit], line[name]) for line in log if line.get(name)] for log in logs]
    length = min(map(len, curves))
    points = np.array([curve[:length] for curve in curves], float).reshape(len(curves), length, 2)
    points = points[:, np.isfinite(points).all((0, 2))]
    if points.shape[1] > MOST_POINTS:
        points = np.stack([part.mean(1) for part in np.array_split(points, MOST_POINTS, 1)], 1)
    before = np.mean([trial.spent(unit, slice(-1)) for trial in row.finished])
    return index, before + points[..., 0].mean(0), points[..., 1]
