"""A ladder's results in words: its conclusion, and what to beware of."""

from collections import Counter
from collections.abc import Callable

from tzoo.comparison.report.formats import Scale, count, listed, ratio, ratio_interval
from tzoo.comparison.report.scaling_tables import error_cell
from tzoo.comparison.results import Results
from tzoo.comparison.scaling_law import NO_FLOOR
from tzoo.comparison.trends import Lead

MOST_DESCRIBED = 3
GOOD_PREDICTION = 0.02
MOST_EPOCHS = 1.01
COUNTED = (
    "Parameters are all of the model's: embeddings, the output layer and every expert included, "
    "and a tied matrix once. Compute is the counted FLOPs of training, attention included."
)


def conclusion(results: Results, metric: str, mark: Callable[[str], str]) -> str:
    assert results.scaling
    leads, baseline = results.scaling.leads, mark(results.baseline.name)
    if not leads:
        return _of_one_variant(results, metric, baseline)
    if len(leads) <= MOST_DESCRIBED:
        words = " ".join(_of_lead(results, lead, mark) for lead in leads)
    else:
        largest = max(results.rungs, key=lambda rung: rung.baseline.costs["flops"] or 0)
        verdicts = Counter(row.verdict or "without a verdict" for row in largest.challengers)
        counts = listed(f"{n} {'is' if n == 1 else 'are'} {it}" for it, n in verdicts.items())
        words = f"of {len(leads)} variants at the largest scale {counts}."
    return f"Against {baseline} on {metric}, {words}"


def _of_lead(results: Results, lead: Lead, mark: Callable[[str], str]) -> str:
    name, baseline = mark(lead.variant), mark(results.baseline.name)
    verdicts = Counter(row.verdict for row in results.rows if row.name == lead.variant)
    kinds = [f"{it or 'without a verdict'} at {n}" for it, n in verdicts.items()]
    standing = f"{listed(kinds)} of {len(results.rungs)} scales"
    if len(verdicts) == 1:
        standing = f"{next(iter(verdicts)) or 'without a verdict'} at every scale"
    leaders = {lead.variant: "its lead", results.baseline.name: f"the lead of {baseline}"}
    whose = leaders.get(lead.leader or "", "a lead")
    trends = {
        "no lead": "",
        "cannot tell": f"; the data cannot tell whether {whose} grows, holds or fades",
    }
    words = (
        f"{name} is {standing}{trends.get(lead.trend, f', and {whose} {lead.trend} with compute')}."
    )
    if (found := lead.multiplier) and not found.extrapolated and (found.low or found.high):
        amount = f"{ratio(found.mean)} {ratio_interval(found)}"
        everywhere = len(found.scales) == len(results.rungs)
        where = "these sizes" if everywhere else listed(map(mark, found.scales))
        words += f" To match it at {where}, {baseline} needs {amount} the compute."
    return words


def _of_one_variant(results: Results, metric: str, name: str) -> str:
    assert results.scaling
    if not (rungs := results.scaling.curves[results.baseline.name]):
        return "There is no curve, because scores are missing: see the table."
    scale = Scale.of(results)
    ends = [f"{scale.plain(it.mean)} at {count(it.flops)} FLOPs" for it in (rungs[0], rungs[-1])]
    words = (
        f"With nothing to compare it to, {name} has a {metric} of {listed(dict.fromkeys(ends))}."
    )
    if check := results.scaling.fits[0].check:
        words += (
            f" The smaller rungs predict the largest with an error of {error_cell(check.interval)}."
        )
    return words


def cautions(results: Results) -> list[str]:
    assert results.scaling
    scaling, who = results.scaling, dict[str, list[str]]()
    notes = [(lead.note, lead.variant) for lead in scaling.leads]
    for note, variant in notes + [(fit.note, fit.variant) for fit in scaling.fits]:
        if note:
            who.setdefault(note, []).append(variant)
    found = [f"For {listed(names)}, {note}." for note, names in who.items()]
    for reason in dict.fromkeys(scaling.left_out.values()):
        titles = [title for title, its in scaling.left_out.items() if its == reason]
        found.append(f"Left out of the curves, for {reason}: {listed(titles)}.")
    found += [
        f"The compute multiplier of {lead.variant} is an extrapolation: all its scores lie outside "
        "the range of the baseline's. Add a larger or a smaller scale to measure it."
        for lead in scaling.leads
        if lead.multiplier and lead.multiplier.extrapolated
    ]
    found += [
        f"The law of {fit.variant} misses its largest rung by {error_cell(fit.check.interval)}, so "
        "do not extrapolate with it."
        for fit in scaling.fits
        if fit.check and abs(fit.check.error) > GOOD_PREDICTION
    ]
    if floorless := [fit.variant for fit in scaling.fits if fit.law and fit.law.floor < NO_FLOOR]:
        found.append(
            f"For {listed(floorless)}, the curve does not flatten yet. A law without a floor holds "
            "only near its rungs."
        )
    if repeating := [row for row in results.rows if (row.recipe.epochs or 0) > MOST_EPOCHS]:
        scales = listed(dict.fromkeys(row.variant.scale for row in repeating))
        most = max(row.recipe.epochs or 0 for row in repeating)
        found.append(
            f"At {scales} the training data is repeated, up to {most:.3g} times. Repeated data "
            "teaches less, which bends the curves."
        )
    return found
