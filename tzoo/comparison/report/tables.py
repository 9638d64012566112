"""Which tables a comparison gets, and what is in them."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

from tzoo.comparison.changes import describe
from tzoo.comparison.report import findings, notices, scaling_tables
from tzoo.comparison.report.cells import Cell, Table, at_each_scale, estimate_cell
from tzoo.comparison.report.formats import (
    MISSING,
    Scale,
    count,
    duration,
    listed,
    milliseconds,
    size,
)
from tzoo.comparison.results import Pair, Results, Row
from tzoo.comparison.statistics import Estimate

COSTS = {
    "parameters": ("parameters", count),
    "tokens": ("training tokens", count),
    "flops": ("training FLOPs", count),
    "flops_per_token": ("training FLOPs/token", count),
    "seconds": ("time", duration),
    "tokens_per_second": ("tokens/s", count),
    "peak_memory_bytes": ("peak memory", size),
    "disk_bytes": ("on disk", size),
    "latency_seconds": ("latency", milliseconds),
}
STOPS = {
    "verdict": "has a verdict",
    "limit": "reached the limit",
    "sample": "too little held-out data",
    "failed": "a trial failed",
    "pending": "still running",
    "rejudged": "ended under the earlier rules",
}
NOISES = {"seeds": "seeds", "sample": "held-out data", None: MISSING}
STANDINGS = {
    "better than ranks": ("better",),
    "equivalent to": ("equivalent",),
    "undecided against": ("inconclusive", "none"),
}
OPPOSITES = {"better": "worse", "worse": "better"}


@at_each_scale
def quality_table(results: Results) -> Table:
    scale, shared = Scale.of(results), notices.gather(results)
    rows = []
    for row, name in _named(results):
        kinds = ", ".join(notices.kinds_of_score(results, shared, row))
        verdict = "baseline" if row is results.baseline else row.verdict or "none"
        shared_seeds = len(row.differences)
        fewer = 0 < shared_seeds < max(len(row.scores), len(results.baseline.scores))
        basis = f"on {shared_seeds} shared seed{'s' * (shared_seeds > 1)}" if fewer else ""
        rows.append(
            [
                name,
                replace(
                    estimate_cell(scale, row.score), note=kinds, style="warned" if kinds else ""
                ),
                replace(estimate_cell(scale, row.difference, "+"), note=basis),
                Cell(verdict, note=row.note, style=verdict),
            ]
        )
    trivial: dict[str, list[str]] = {}
    for row in results.rows:
        if (score := notices.trivial_score(results, row)) is not None:
            trivial.setdefault(scale.plain(score), []).append(row.name)
    for text, names in trivial.items():
        whose = f"for {listed(names)}" if len(trivial) > 1 else ""
        rows.append([Cell("trivial baseline", note=whose), Cell(text), Cell(""), Cell("")])
    header = ["variant", results.metric, "difference", "verdict"]
    return Table("Quality", header, rows, frozenset({1, 2}))


@at_each_scale
def cost_table(results: Results) -> Table:
    costs = [row.costs for row in results.rows]
    # Models that are only scored have no costs of training.
    keys = [key for key in COSTS if any(each[key] for each in costs)]
    if "flops" in keys:
        keys.remove("flops_per_token")
    if "tokens" in keys and not any(results.plan.scales):
        keys.remove("tokens")
    rows = [
        [name, Cell(str(len(row.scores))), *(Cell(COSTS[key][1](each[key])) for key in keys)]
        for (row, name), each in zip(_named(results), costs, strict=True)
    ]
    return _of_figures("Cost", ["variant", "seeds", *(COSTS[key][0] for key in keys)], rows)


@at_each_scale
def main_table(results: Results) -> Table:
    """Quality and cost side by side."""
    quality, cost = quality_table(results), cost_table(results)
    blank = [Cell("")] * len(cost.header)
    pairs = itertools.zip_longest(quality.rows, cost.rows, fillvalue=blank)
    header = quality.header + cost.header[1:]
    figures = quality.figures | set(range(len(quality.header), len(header)))
    return Table("Results", header, [left + right[1:] for left, right in pairs], figures)


@at_each_scale
def noise_table(results: Results) -> Table:
    def half_width(value: float | None) -> Cell:
        return Cell("unknown" if value is None else f"±{float(f'{value:.2g}'):g}")

    rows = []
    for row, name in _named(results):
        if row is results.baseline:
            continue
        cells = [Cell(MISSING)] * 3
        if noise := row.noise:
            cells = [
                half_width(noise.seeds),
                half_width(noise.sample),
                Cell(NOISES[noise.dominant]),
            ]
        stop = [Cell(STOPS.get(row.stopped or "", MISSING))]
        rows.append([name, *cells, Cell(_remedy(results, row)), *stop * results.adaptive])
    header = ["variant", "from seeds", "from held-out data", "dominant", "what would settle it"]
    note = (
        f"Half of the interval around each difference from {results.baseline.name}, as each kind "
        "of luck would give it alone. More seeds narrow the first, and only more held-out data "
        "the second."
    )
    if noise := next((row.noise for row in results.rows if row.noise and row.noise.units), None):
        note += f" The held-out sample is {noise.units:,} {noise.unit}."
    if any(row.seeds_needed or row.sample_needed for row in results.rows):
        note += " What would settle it holds if the difference is as large as it looks."
    if any(row.seeds_needed for row in results.rows):
        note += (
            " Adding seeds in this folder keeps the stated confidence, since the intervals allow "
            "for it. Starting afresh until a verdict appears does not."
        )
    if results.adaptive:
        header.append("why it stopped")
        note += " The baseline gets seeds for as long as any variant does."
    shown = rows if results.adaptive or any(row.noise for row in results.rows) else []
    return Table("Noise", header, shown, frozenset({1, 2}), note)


def pair_cells(results: Results) -> dict[tuple[str, str], Cell]:
    """For each two names, both ways round: the first's score less the second's, and its verdict."""
    scale, cells = Scale.of(results), {}
    for pair in results.pairs:
        verdict, found = pair.verdict or "none", pair.difference
        bounds = [None if bound is None else -bound for bound in (found.high, found.low)]
        there, back = (
            estimate_cell(scale, it, "+") for it in (found, Estimate(-found.mean, *bounds))
        )
        cells[pair.first, pair.second] = replace(there, style=verdict)
        cells[pair.second, pair.first] = replace(back, style=OPPOSITES.get(verdict, verdict))
    return cells


@at_each_scale
def ranking_table(results: Results) -> Table:
    scale, cells, ranking = Scale.of(results), pair_cells(results), results.ranking
    styles = {cell.style for cell in cells.values()}
    kinds = {title: its for title, its in STANDINGS.items() if styles & set(its)}

    def ranks(row: Row, verdicts: tuple[str, ...]) -> Cell:
        found = {rank: cells.get((row.name, it.name)) for rank, it in enumerate(ranking, 1)}
        return Cell(_ranges(rank for rank, it in found.items() if it and it.style in verdicts))

    names = {row.name: name for row, name in _named(results)}
    rows = [
        [Cell(str(rank)), names[row.name], estimate_cell(scale, row.score)]
        + [ranks(row, verdicts) for verdicts in kinds.values()]
        for rank, row in enumerate(ranking if len(ranking) > 2 else [], 1)
    ]
    note = "Ordered by mean; a place in that order is no verdict."
    if cells:
        dropped = " and those with variants that were dropped" * bool(results.plan.dropped)
        pairs = "pairs at all scales" if any(results.plan.scales) else f"{len(results.pairs)} pairs"
        note += (
            f" Verdicts are corrected for all {pairs}{dropped}, so they are "
            "stricter than those against the baseline."
        )
    return Table("Ranking", ["rank", "variant", results.metric, *kinds], rows, frozenset({2}), note)


@at_each_scale
def pairs_table(results: Results) -> Table:
    cells, names = pair_cells(results), {row.name: name for row, name in _named(results)}

    def line(pair: Pair) -> list[Cell]:
        cell = cells[pair.first, pair.second]
        return [
            names[pair.first],
            names[pair.second],
            replace(cell, style=""),
            Cell(cell.style, style=cell.style),
            Cell(str(pair.seeds)),
            Cell(NOISES[pair.noise.dominant if pair.noise else None]),
        ]

    header = ["variant", "against", "difference", "verdict", "seeds", "dominant noise"]
    rows = [line(pair) for pair in results.pairs] if len(results.pairs) > 1 else []
    return Table("All pairs", header, rows, frozenset({2, 4}))


@at_each_scale
def effects_table(results: Results) -> Table:
    scale = Scale.of(results)
    rows = [
        [
            Cell(it.factor),
            Cell(it.level),
            Cell(it.reference),
            estimate_cell(scale, it.difference, "+"),
        ]
        for it in results.effects
    ]
    note = (
        "Each level against its factor's first, averaged over the other factors. These intervals "
        "are corrected among themselves."
    )
    header = ["factor", "level", "against", "difference"]
    return Table("Main effects", header, rows, frozenset({3}), note)


@at_each_scale
def lengths_table(results: Results) -> Table:
    scale, lengths = Scale.of(results), results.plan.eval_lengths

    def cell(row: Row, length: int) -> Cell:
        if length in row.lengths:
            return estimate_cell(scale, row.lengths[length])
        outcomes = [trial.outcome for trial in row.finished]
        if reasons := [it.unscored[str(length)] for it in outcomes if str(length) in it.unscored]:
            return Cell(reasons[0])
        too_long = any(it.lengths.get(str(length)) == {} for it in outcomes)
        return Cell("too long" if too_long else MISSING)

    rows = [[name, *(cell(row, n) for n in lengths)] for row, name in _named(results) if lengths]
    metric = findings.metric_in_words(results.metric.partition("@")[0])
    note = f"The trained models' {metric}, on the same held-out data in rows of each length."
    return _of_figures("By length", ["variant", *(f"{n:,}" for n in lengths)], rows, note)


@at_each_scale
def benchmarks_table(results: Results) -> Table:
    """A row for each metric, since one group may have dozens of tasks."""

    def mean(row: Row, metric: str) -> Cell:
        values = row.values(metric)
        return Cell(f"{fmean(values):.4g}" if values else MISSING)

    metrics = [it.name for it in results.plan.measures if it.is_benchmark]
    rows = [[Cell(it), *(mean(row, it) for row in results.rows)] for it in metrics]
    note = (
        "Means over the finished seeds, which are no verdicts. For intervals and verdicts, name "
        "one as the metric of tzoo report."
    )
    header = ["task/metric", *(row.name for row in results.rows)]
    return _of_figures("Benchmarks", header, rows, note)


@at_each_scale
def tuning_table(results: Results) -> Table:
    scale = Scale.of(results)
    points = {
        describe(t.recipe.point): t.recipe.point for r in results.rows for t in r.search.trials
    }
    # A search that was widened has its new values at the end.
    numeric = all(type(v) in (int, float) for point in points.values() for v in point.values())
    header = sorted(points, key=lambda name: [*points[name].values()]) if numeric else list(points)

    def cells(row: Row) -> list[Cell]:
        found = dict.fromkeys(header, Cell(MISSING))
        for trial, score in zip(row.search.trials, row.search.scores, strict=True):
            cell = Cell(trial.outcome.status if score is None else scale.plain(score))
            if trial.recipe is row.search.chosen:
                edge = ", at the edge" if row.search.edges else ""
                cell = replace(cell, note=f"chosen{edge}", style="chosen")
            found[describe(trial.recipe.point)] = cell
        return list(found.values())

    rows = [[name, *cells(row)] for row, name in _named(results) if row.search.trials]
    note = "Scores on validation data, under a seed that no other figure uses."
    if any(row.search.widened for row in results.rows):
        note += " A search whose best value lay at an edge was widened there."
    return _of_figures("Tuning", ["variant", *header], rows, note)


@at_each_scale
def failures_table(results: Results) -> Table:
    rows = [
        [row.name, str(trial.seed), trial.outcome.status, trial.outcome.message, trial.log]
        for row, trial in results.failures
    ]
    header = ["variant", "seed", "state", "why", "log"]
    return Table("Unfinished trials", header, [list(map(Cell, row)) for row in rows])


@at_each_scale
def fairness_table(results: Results) -> Table:
    rows = [
        [Cell(it.what), Cell("yes" if it.equal else "no"), Cell(it.detail)]
        for it in findings.conditions(results)
    ]
    return Table("What was equal", ["what", "equal", "detail"], rows)


def further_tables(results: Results) -> list[Table]:
    """Those after quality and cost that have anything to show."""
    makers = (
        failures_table,
        *scaling_tables.MAKERS.values(),
        noise_table,
        ranking_table,
        effects_table,
        lengths_table,
        benchmarks_table,
        tuning_table,
    )
    return [table for make in makers if (table := make(results)).rows]


def _remedy(results: Results, row: Row) -> str:
    if row.verdict == "inconclusive":
        if row.seeds_needed:
            return f"about {row.seeds_needed:,} seeds in all"
        if row.sample_needed:
            too = ", and more seeds" if row.noise and row.noise.dominant == "seeds" else ""
            return f"about {row.sample_needed:g} times the held-out data{too}"
        return "neither: it is too close to tell"
    if row.verdict:
        return "it is settled"
    if row.noise and row.complete and results.baseline.complete and row.noise.seeds is None:
        return "more seeds"
    return MISSING


def _named(results: Results) -> list[tuple[Row, Cell]]:
    return [(row, Cell(row.name, variant=index)) for index, row in enumerate(results.rows)]


def _of_figures(title: str, header: list[str], rows: list[list[Cell]], note: str = "") -> Table:
    return Table(title, header, rows, frozenset(range(1, len(header))), note)


def _ranges(numbers: Iterable[int]) -> str:
    """1, 3, 4, 5 as `1, 3–5`."""
    parts = []
    for _, group in itertools.groupby(enumerate(numbers), lambda it: it[1] - it[0]):
        run = [str(number) for _, number in group]
        parts += run if len(run) < 3 else [f"{run[0]}–{run[-1]}"]
    return ", ".join(parts) or MISSING
