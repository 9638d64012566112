"""The results in words: the conclusion, what was equal, and what to beware of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tzoo.comparison.changes import label
from tzoo.comparison.experiment import TOLERANCE, TUNING_SEED, ladder_advice
from tzoo.comparison.report import notices, scaling_findings
from tzoo.comparison.report.formats import Scale, count, duration, listed
from tzoo.comparison.results import Results, Row

MOST_NAMED = 3
MOST_QUEUED = 0.1
LOW_CONFIDENCE = 0.9


@dataclass(frozen=True)
class Condition:
    """Something that a fair comparison would hold equal."""

    what: str
    equal: bool
    detail: str


def metric_in_words(metric: str) -> str:
    """`val/bits_per_byte@256` as `validation bits per byte at length 256`."""
    if metric.partition("/")[0] not in ("train", "val", "test"):  # a benchmark's own name
        return metric.replace("/", " ")
    words = metric.replace("val/", "validation ").replace("train/", "training ")
    return words.replace("/", " ").replace("_", " ").replace("@", " at length ")


def conclusion(results: Results, mark: Callable[[str], str] = str) -> str:
    """The conclusion in brief. `mark` escapes or highlights each name that the user gave."""
    baseline, others = results.baseline, results.challengers
    metric, scale = mark(metric_in_words(results.metric)), Scale.of(results)
    if results.scaling:
        return scaling_findings.conclusion(results, metric, mark)
    judged = [row for row in others if row.verdict]
    if not judged:
        return _without_verdicts(results, metric, mark)

    def by(row: Row) -> str:
        assert row.difference
        return f"by {scale.nonzero(abs(row.difference.mean))}"

    clauses = []
    for verdict in ("better", "worse", "equivalent", "inconclusive", None):
        rows = [row for row in others if row.verdict == verdict]
        rows.sort(key=lambda row: -abs(row.difference.mean) if row.difference else 0)
        if not rows:
            continue
        state = f"{'is' if len(rows) == 1 else 'are'} {verdict or 'without a verdict'}"
        sized = verdict in ("better", "worse")
        if len(rows) > 2 and len(others) > MOST_NAMED:
            most = f" (most of all {mark(rows[0].name)}, {by(rows[0])})" if sized else ""
            clauses.append(f"{len(rows)} variants {state}{most}")
        else:
            amounts = f" {listed(map(by, rows))}" if sized else ""
            clauses.append(f"{listed(mark(row.name) for row in rows)} {state}{amounts}")
    return f"Against {mark(baseline.name)} on {metric}, {'; '.join(clauses)}."


def _without_verdicts(results: Results, metric: str, mark: Callable[[str], str]) -> str:
    baseline, others = results.baseline, results.challengers
    if others and all(row.obstacle for row in others):
        return f"The variants cannot be ranked: {metric} is measured with {others[0].obstacle}."
    if len(results.ranked) < len(results.rows) - sum(bool(row.obstacle) for row in others):
        return "There is no verdict, because scores are missing: see the table."
    best = results.ranking[0]
    figure = Scale.of(results).estimate(best.score)
    if not others:
        return f"With nothing to compare it to, {mark(baseline.name)} has a {metric} of {figure}."
    why = "One seed gives no verdict" if len(best.scores) == 1 else "There is no verdict"
    extreme = "highest" if results.measure.higher_is_better else "lowest"
    return f"{why}; {mark(best.name)} has the {extreme} {metric}, {figure}."


def method(results: Results) -> str:
    direction = "Higher" if results.measure.higher_is_better else "Lower"
    counted = f" {scaling_findings.COUNTED}" if results.scaling else ""
    return f"{direction} is better. {results.method}{counted}"


def conditions(results: Results) -> list[Condition]:
    rows, plan = [results.baseline, *results.challengers], results.plan

    def amount(what: str, key: str, show: Callable[[float], str]) -> Condition:
        values = [value for row in rows if (value := row.costs[key]) is not None]
        if not values:
            return Condition(what, False, "")
        least, most, reference = min(values), max(values), values[0]
        equal = max(most - reference, reference - least) <= TOLERANCE * reference
        ratio = f" ({most / least:.2f}×)" if least and not equal else ""
        return Condition(what, equal, " to ".join(dict.fromkeys(map(show, (least, most)))) + ratio)

    def same(what: str, values: Iterable[Any], detail: str = "") -> Condition:
        kinds = list(dict.fromkeys(map(str, values)))
        if len(kinds) > 1:
            return Condition(what, False, f"{len(kinds)} kinds" if detail else " or ".join(kinds))
        return Condition(what, bool(kinds), detail or next(iter(kinds), ""))

    outcomes = [trial.outcome for row in rows for trial in row.finished]
    searched = "; ".join(f"{key} in {label(values)}" for key, values in plan.tune.items())
    searched += ", widened at its edges" * any(row.search.widened for row in rows)
    if smallest := {row.variant.tuned_at for row in rows} - {None}:
        who = [row.name for row in rows if row.variant.tuned_at]
        searched += f", at {listed(map(str, smallest))} only for {listed(who)} (muP)"
    of_text = [
        same("tokenizer", (row.recipe.scoring["tokenizer"] for row in rows), "the same vocabulary"),
        same("context length", (row.recipe.context for row in rows)),
    ]
    found = [
        amount("parameters", "parameters", count),
        amount("training tokens", "tokens", count),
        amount("training FLOPs", "flops", count),
        amount("training time", "seconds", duration),
        Condition(
            "tuning",
            all(
                t.outcome.status in ("finished", "diverged") for r in rows for t in r.search.trials
            ),
            f"{searched}, on validation data with seed {TUNING_SEED}" if searched else "none",
        ),
        same("data order", (row.recipe.order for row in rows), "the same batches for each seed"),
        same(
            "held-out data", (row.recipe.scoring[plan.split] for row in rows), "the same examples"
        ),
        same("scored targets", (row.recipe.scoring["task"] for row in rows), "the same task"),
        *(of_text if rows[0].recipe.scoring["tokenizer"] else []),
        same("precision", (outcome.result["choices"]["precision"] for outcome in outcomes)),
        same("compilation", ("on" if o.result["choices"]["compile"] else "off" for o in outcomes)),
        same("hardware", (hardware(outcome.result) for outcome in outcomes)),
        same("software", (outcome.result["versions"] for outcome in outcomes), "the same versions"),
    ]
    return [condition for condition in found if condition.detail]  # the rest were not measured


def hardware(result: dict[str, Any]) -> str:
    used = result["hardware"]
    devices = f"{used['devices']} × " if used["devices"] > 1 else ""
    return f"{devices}{used['device']}, {used['threads']} thread{'s' * (used['threads'] > 1)}"


def timings_comparable(results: Results) -> bool:
    same_hardware = all(c.equal for c in conditions(results) if c.what == "hardware")
    return same_hardware and not _timed_on_a_shared_gpu(results)


def _timed_on_a_shared_gpu(results: Results) -> bool:
    outcomes = (each for row in results.rows for trial in row.finished for each in trial.outcomes)
    return any(it.shared_gpu and it.metrics.get("train/tokens") and not it.pace for it in outcomes)


def cautions(results: Results) -> list[str]:
    """All that a reader must know beside the scores: about the data first, then the comparison."""
    if results.rungs:
        return _of_every_scale(results) + scaling_findings.cautions(results)
    found = [results.substitution] if results.substitution else []
    found += ladder_advice(results.plan.experiment)
    found += map(str, [*notices.gather(results), *results.notices])
    if failures := results.failures:
        found.append(
            f"{len(failures)} of the trials did not finish. A variant that lacks a seed shows the "
            "mean of the others and gets no verdict."
        )
    if changed := results.plan.changed_rules(results.judging):
        found.append(
            f"Judged with another {listed(changed)} than at first. The confidence holds only for "
            "rules that were chosen without looking at the results."
            + " If the scores led to this baseline, go by the verdicts of all pairs."
            * ("baseline" in changed and len(results.rows) > 2)
        )
    if (confidence := results.judging.confidence) < LOW_CONFIDENCE:
        found.append(
            f"At this confidence, up to {1 - confidence:.0%} of experiments name a false winner."
        )
    for key in results.plan.tune:
        if names := [row.name for row in results.rows if key in row.search.edges]:
            who = listed(names) if len(names) <= MOST_NAMED else f"{len(names)} variants"
            found.append(
                f"The best {key} is at the edge of the search for {who}, so a better one may lie "
                "beyond it."
            )
    if _timed_on_a_shared_gpu(results):
        found.append(
            "Some trials shared a GPU and have not been timed alone, so their timings are too "
            "long. Run the comparison again to time them."
        )
    elif not timings_comparable(results):
        found.append("Trials ran on different hardware, so their timings cannot be compared.")
    waits = [trial.outcome.queued for row in results.rows for trial in row.finished]
    if max(waits, default=0) > MOST_QUEUED:
        found.append(
            f"Other programs held the cores for up to {max(waits):.0%} of a trial's time, "
            "so timings are unreliable."
        )
    if results.plan.tune and results.metric.startswith("val/"):
        found.append("Tuning and scoring use the same validation data; add data.test to part them.")
    return found


def _of_every_scale(results: Results) -> list[str]:
    """Each scale's cautions, with those merged that differ only in their numbers."""
    groups: dict[tuple[str, ...], list[tuple[str, str]]] = {}
    for scale, rung in results.by_scale.items():
        for text in cautions(rung):
            groups.setdefault(notices.wording(text), []).append((scale, text))
    found = []
    for group in groups.values():
        scales = list(dict.fromkeys(scale for scale, _ in group))
        where = f"At {listed(scales)}: " if len(scales) < len(results.rungs) else ""
        found.append(where + notices.with_ranges([text for _, text in group]))
    return found
