"""From a plan and the folders of its trials to figures and verdicts."""

import itertools
import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from tzoo.comparison.experiment import Judging
from tzoo.comparison.plan import MetricSpec, Plan, TrialRecipe, Variant
from tzoo.comparison.results import Effect, Pair, Results, Row
from tzoo.comparison.statistics import Estimate, Noise, SeedScores
from tzoo.comparison.trends import Rung, Scaling, across_scales
from tzoo.comparison.trials import Search, Trial, read_influences
from tzoo.comparison.verdicts import Finding, Judge
from tzoo.core.notices import Notice
from tzoo.core.options import parse

MOST_PAIRED = 30
"""With more variants than this, pairs are not judged."""


def gather(folder: Path, plan: Plan, judging: Judging) -> Results:
    scoring = _Scoring(folder, plan, judging)
    results = scoring.results
    for row in results.rows:
        scoring.describe(row)
    for row, finding in zip(scoring.challengers, scoring.findings, strict=True):
        scoring.compare(row, finding)
    for baseline in scoring.baselines.values():
        baseline.note = _shortfall(baseline)
    if (waiting := [row for row in results.rows if row.stopped == "pending"]) and _ended(results):
        for row in waiting:
            row.stopped = "rejudged"
    pairs = scoring.pairs()
    rungs = [
        replace(rung, effects=scoring.effects(rung), pairs=pairs[scale], notices=_notices(rung))
        for scale, rung in scoring.rungs.items()
    ]
    if not any(plan.scales):
        return rungs[0]
    return replace(results, rungs=rungs, scaling=scoring.scaling())


def seeds_wanted(folder: Path, plan: Plan, judging: Judging) -> list[int]:
    """Under `seeds: auto`, how many seeds each variant should have after the next round."""
    scoring = _Scoring(folder, plan, judging)
    counts = dict.fromkeys(scoring.results.rows, 0)
    wanted = {
        row: finding.wanted
        for row, finding in zip(scoring.challengers, scoring.findings, strict=True)
        if finding.wanted and not scoring.is_stuck(row)
    }
    # Add seeds only to the variants with the fewest, since their results may settle others.
    for row, seeds in wanted.items():
        if seeds == min(wanted.values()):
            counts[row] = counts[scoring.baselines[row.variant.scale]] = seeds
    return [max(count, plan.asked.first) for count in counts.values()]


def _ended(results: Results) -> bool:
    """Whether the rules that it was run under want no further trial."""
    wanted = seeds_wanted(results.folder, results.plan, parse(Judging, results.plan.judging))
    return all(
        sum(trial.outcome.status != "pending" for trial in row.trials) >= count
        for row, count in zip(results.rows, wanted, strict=True)
    )


class _Scoring:
    """Reads each variant's trials once, and judges them against the baseline of their scale.

    The verdicts of all scales are one family, and so are their pairs and their main effects.
    """

    def __init__(self, folder: Path, plan: Plan, judging: Judging) -> None:
        measure, substitution = plan.measure(judging)
        self.results = results = Results(folder, plan, judging, measure, substitution, [])
        self.judge = Judge(measure.higher_is_better, plan.looks, judging.confidence, judging.margin)
        self._known: dict[tuple[str, ...], SeedScores] = {}
        results.rows.extend(map(self._row, plan.variants))
        rows = results.rows
        self.rungs = {
            scale: replace(results, rows=[r for r in rows if r.variant.scale == scale], ladder=rows)
            for scale in plan.scales
        }
        self.baselines = {scale: rung.baseline for scale, rung in self.rungs.items()}
        self.challengers = results.challengers
        family = []
        for row in self.challengers:
            baseline = self.baselines[row.variant.scale]
            row.obstacle = _obstacle(row.recipe, baseline.recipe, plan.split, measure)
            family.append(None if row.obstacle else self._between(row, baseline))
        self.findings = self.judge.decide(family, plan.dropped)

    def _row(self, variant: Variant) -> Row:
        folder, plan, metric = self.results.folder, self.results.plan, self.results.metric
        search = Search.read(folder, plan, variant)
        trials = []
        for index, seed in enumerate(plan.seeds if search.chosen else []):
            assert search.chosen
            trial = Trial.read(folder, search.chosen, seed)
            if index >= plan.asked.first and trial.outcome.status == "pending":
                break
            trials.append(trial)
        scored = (t for t in trials if t.finished and metric in t.outcome.metrics)
        return Row(variant, search, trials, {t.seed: t.outcome.metrics[metric] for t in scored})

    def _evidence(self, row: Row, seeds: list[int], metric: str | None = None) -> SeedScores:
        """Cached, so that variants that share trials get the same object and cancel exactly."""
        metric, trials = metric or self.results.metric, [t for t in row.trials if t.seed in seeds]
        if (key := (metric, *(trial.folder for trial in trials))) not in self._known:
            values = [trial.outcome.metrics[metric] for trial in trials]
            found = [read_influences(self.results.folder / t.folder).get(metric) for t in trials]
            self._known[key] = SeedScores.of(values, found, row.recipe.trained)
        return self._known[key]

    def _unbroken(self, row: Row) -> list[int]:
        """Its seeds up to the first without a score."""
        return list(itertools.takewhile(row.scores.__contains__, row.seeds))

    def _between(self, first: Row, second: Row) -> SeedScores | None:
        terms = [(1.0, first), (-1.0, second)]
        if not all(self._unbroken(row) for _, row in terms):
            return None
        return SeedScores.weighted(
            [(w, self._evidence(row, self._unbroken(row))) for w, row in terms]
        )

    def is_stuck(self, row: Row) -> bool:
        """A trial of the row or its baseline has ended unscored, so no further seed can help."""
        return any(
            not each.trials
            or any(t.seed not in each.scores and t.outcome.status != "pending" for t in each.trials)
            for each in (row, self.baselines[row.variant.scale])
        )

    def describe(self, row: Row) -> None:
        results, confidence = self.results, self.results.judging.confidence
        if row.scores:
            row.score = self._evidence(row, list(row.scores)).score(confidence)
        seeds = [trial.seed for trial in row.finished]
        for length in results.plan.eval_lengths:
            metric = f"{results.metric.partition('@')[0]}@{length}"
            if seeds and len(row.values(metric)) == len(seeds):
                row.lengths[length] = self._evidence(row, seeds, metric).score(confidence)

    def compare(self, row: Row, finding: Finding) -> None:
        baseline = self.baselines[row.variant.scale]
        if row.obstacle:
            row.note = f"not comparable: {row.obstacle}"
            return
        shared = [seed for seed in row.scores if seed in baseline.scores]
        row.differences = {seed: row.scores[seed] - baseline.scores[seed] for seed in shared}
        lacking = [seed for seed in row.seeds if seed in baseline.seeds and seed not in shared]
        if lacking or not shared:
            # Ignoring the failed seeds would bias the mean, so there is no verdict.
            row.note = _shortfall(row) or "the baseline is incomplete"
            row.difference = Estimate(fmean(row.differences.values())) if shared else None
            if self.results.adaptive:
                row.stopped = "failed" if self.is_stuck(row) else "pending"
            return
        row.difference = finding.difference or Estimate(fmean(row.differences.values()))
        row.verdict, row.noise = finding.verdict, finding.noise or Noise(None, None)
        if not finding.difference:
            row.note = "the held-out sample's luck is unknown"
            row.stopped = "sample" if self.results.adaptive else None
            return
        evidence = self._between(row, baseline)
        assert evidence
        row.difference = evidence.clipped(finding.difference)
        if self.results.adaptive:
            stuck = finding.stopped == "pending" and self.is_stuck(row)
            row.stopped = "failed" if stuck else finding.stopped
        if row.verdict is None:
            row.note = "one seed"
        elif row.verdict == "inconclusive":
            family = len(self.challengers) + self.results.plan.dropped
            row.seeds_needed, row.sample_needed = self.judge.remedy(evidence, family)
            if row.seeds_needed:
                row.note = f"needs about {row.seeds_needed} seeds"
            elif row.sample_needed:
                row.note = f"needs about {row.sample_needed:g} times the held-out data"
            else:
                row.note = "too close to tell"
        elif finding.decided_at != len(shared):
            row.note = f"decided at {finding.decided_at} seeds"

    def pairs(self) -> dict[str, list[Pair]]:
        """By scale."""
        rankings, dropped = (
            [rung.ranking for rung in self.rungs.values()],
            self.results.plan.dropped,
        )
        paired = (each for each in rankings if len(each) <= MOST_PAIRED)
        rows = [pair for each in paired for pair in itertools.combinations(each, 2)]
        family = [self._between(*pair) for pair in rows]
        size = sum(math.comb(len(each) + dropped, 2) for each in rankings)
        findings = self.judge.decide(family, size - len(rows))
        found: dict[str, list[Pair]] = {scale: [] for scale in self.rungs}
        for (a, b), evidence, it in zip(rows, family, findings, strict=True):
            if evidence and it.difference:
                seeds, difference = (
                    min(len(a.scores), len(b.scores)),
                    evidence.clipped(it.difference),
                )
                pair = Pair(a.name, b.name, seeds, difference, it.verdict, it.noise)
                found[a.variant.scale].append(pair)
        return found

    def scaling(self) -> Scaling:
        results, first = self.results, self.results.baseline.recipe
        curves: dict[str, list[Rung]] = {row.name: [] for row in results.rows}
        left_out = {}
        for row in results.rows:
            costs, scale = row.costs, row.variant.scale
            reason = row.obstacle or _obstacle(
                row.recipe, first, results.plan.split, results.measure
            )
            if not (reason or row.complete):
                reason = "missing scores"
            elif not (reason or costs["flops"]):
                reason = "no training"
            if reason:
                left_out[row.variant.title] = reason
                continue
            sizes = row.recipe.parameters, costs["tokens"] or 0, costs["flops"] or 0
            curves[row.name].append(
                Rung(scale, *sizes, self._evidence(row, row.seeds), row.verdict)
            )
        found = across_scales(curves, results.baseline.name, self.judge, results.plan.dropped)
        return replace(found, left_out=left_out)

    def effects(self, rung: Results) -> list[Effect]:
        rows, plan = rung.rows, rung.plan
        if len(rung.ranked) < len(rows) or not plan.experiment.get("grid"):
            return []
        levels = {
            factor: list(dict.fromkeys(row.variant.levels[factor] for row in rows))
            for factor in rows[0].variant.levels
        }
        contrasts = [(f, level, found[0]) for f, found in levels.items() for level in found[1:]]

        def mean_at(factor: str, level: str, sign: int) -> list[tuple[float, SeedScores]]:
            chosen = [row for row in rows if row.variant.levels[factor] == level]
            return [(sign / len(chosen), self._evidence(row, row.seeds)) for row in chosen]

        effects, family = [], len(contrasts) * len(self.rungs) + plan.dropped
        for factor, level, reference in contrasts:
            evidence = SeedScores.weighted(
                mean_at(factor, level, 1) + mean_at(factor, reference, -1)
            )
            by_seed = dict(zip(plan.seeds, evidence.values.tolist(), strict=False))
            difference = evidence.clipped(self.judge.interval(evidence, family))
            effects.append(Effect(factor, level, reference, by_seed, difference))
        return effects


def _shortfall(row: Row) -> str:
    if not row.search.chosen:
        return "tuning chose nothing"
    statuses = [t.outcome.status for t in row.trials if t.seed not in row.scores]
    words = ["unscored" if status == "finished" else status for status in statuses]
    counts = [f"{words.count(word)} of {len(row.trials)} {word}" for word in dict.fromkeys(words)]
    return ", ".join(counts)


def _notices(results: Results) -> list[Notice]:
    trials = [trial for row in results.rows for trial in row.finished]
    old = {t.seed for t in trials if any(outcome.inherited for outcome in t.outcomes)}
    new = {t.seed for t in trials if not all(outcome.inherited for outcome in t.outcomes)}
    texts = []
    if mixed := sorted(old & new):
        texts.append(
            f"Under seed {', '.join(map(str, mixed))}, some trials were trained by release 0.1 and "
            "others by this one, so their differences hold that of the releases too. Compare in a "
            "new folder to rule that out."
        )
    starts = [t.recipe.stages[0].inputs for t in trials if t.outcomes[0].inherited]
    if any(inputs.get("models") or inputs.get("code") for inputs in starts):
        texts.append(
            "Trials of release 0.1 were kept by their config and data. If your own blocks or the "
            "models that they start from have changed since, compare in a new folder."
        )
    if reasons := [reason for t in trials if (reason := t.outcome.unscored.get(""))]:
        texts.append(
            f"{len(reasons)} stored models could not be scored example by example, so they get no "
            f"verdict: {reasons[0]}"
        )
    return [Notice("changed", "", text) for text in texts]


def _obstacle(
    recipe: TrialRecipe, baseline: TrialRecipe, split: str, measure: MetricSpec
) -> str | None:
    if measure.is_benchmark:  # it asks every model the same, whatever that was trained on
        return None
    reasons = {"task": "other targets", split: "other held-out data"}
    if measure.per_token:
        reasons["tokenizer"] = "another tokenizer"
    differing = (key for key in reasons if recipe.scoring[key] != baseline.scoring[key])
    return next((reasons[key] for key in differing), None)
