"""The tables that only a ladder has. Without scales they are empty."""

from dataclasses import replace

from tzoo.comparison.report.cells import Cell, Table, estimate_cell
from tzoo.comparison.report.formats import MISSING, Scale, count, listed, ratio, ratio_interval
from tzoo.comparison.results import Results
from tzoo.comparison.scaling_law import EXPONENTS
from tzoo.comparison.statistics import Estimate
from tzoo.comparison.trends import HOLDING, Fit, Multiplier

_SYMBOLS = {"flops": "C", "parameters": "N", "tokens": "D"}


def leads_table(results: Results) -> Table:
    scale = Scale.of(results)
    rows = []
    for lead in results.scaling.leads if results.scaling else []:
        multiplier = _multiplier(lead.multiplier)
        if lead.multiplier and not multiplier.note:
            multiplier = replace(multiplier, note=f"at {listed(lead.multiplier.scales)}")
        rows.append(
            [
                _named(results, lead.variant),
                Cell(lead.trend, note=f"lead of {lead.leader}" if lead.leader else ""),
                estimate_cell(scale, lead.change, "+"),
                multiplier,
                Cell(str(lead.seeds or MISSING)),
            ]
        )
    note = (
        "The change is how far the difference from the baseline moves from the smallest rung to "
        "the largest, on a line fitted against the log of compute. A lead holds if that is surely "
        f"less than {HOLDING:.0%} of its mean size. The multiplier is the compute that the "
        "baseline needs to match a variant, over the variant's own: the geometric mean over the "
        "scales at which the baseline was measured on both sides. Intervals cover the luck of "
        "training and of the held-out sample, and are corrected for the number of variants. "
        "Nothing beyond the largest rung was measured."
    )
    header = ["variant", "trend", "change", "compute multiplier", "seeds"]
    return Table("Across scales", header, rows, frozenset({2, 3, 4}), note)


def multipliers_table(results: Results) -> Table:
    rows = [
        [
            _named(results, lead.variant),
            Cell(rung.scale),
            Cell(count(rung.flops)),
            _multiplier(lead.multipliers.get(rung.scale)),
        ]
        for scaling in filter(None, [results.scaling])
        for lead in scaling.leads
        for rung in scaling.curves[lead.variant]
        if lead.multipliers
    ]
    note = (
        "Each is read off the baseline's curve between its rungs, and each interval holds on its "
        "own. An extrapolated one rests on the baseline's law, up to ten times past its last rung, "
        "and is no measurement. There is none further out, or where the baseline does no better "
        "than at a cheaper scale."
    )
    header = ["variant", "scale", "training FLOPs", "compute multiplier"]
    return Table("Compute multipliers", header, rows, frozenset({2, 3}), note)


def laws_table(results: Results) -> Table:
    scale, fits = Scale.of(results), results.scaling.fits if results.scaling else []

    def line(fit: Fit) -> list[Cell]:
        assert fit.law
        terms = zip(fit.law.factors, fit.sizes, fit.law.exponents, strict=True)
        law = "".join(f" + {a:.4g} / {_SYMBOLS[size]}^{power:.4f}" for a, size, power in terms)
        cells = [_named(results, fit.variant), Cell(f"{fit.law.floor:.3f}{law}")]
        exponents = dict(zip(fit.sizes, fit.exponents, strict=True))
        cells += [estimate_cell(Scale(3), exponents.get(size)) for size in sizes]
        if not (check := fit.check):
            return [*cells, *[Cell(MISSING)] * 3]
        scores = (Cell(scale.plain(score)) for score in (check.predicted, check.measured))
        return [*cells, *scores, error_cell(check.interval)]

    sizes = list(dict.fromkeys(size for fit in fits for size in fit.sizes))
    header = ["variant", "law", *(f"exponent of {_SYMBOLS[size]}" for size in sizes)]
    header += ["largest predicted", "largest measured", "error"]
    note = (
        "C is compute. These rungs cannot tell the effect of parameters from that of tokens. "
        * ("flops" in sizes)
        + "N is parameters and D is tokens. " * ("tokens" in sizes)
        + "The largest rung is predicted by the same law fitted to the others alone. If the "
        "error's interval holds zero, the luck of training and of the held-out sample could "
        "explain it. An exponent's interval takes the law's form for granted, and is open if it "
        f"reaches {EXPONENTS[1]:g}, where the search ends."
        + " Scores are means over the seeds that all rungs have."
        * results.adaptive
    )
    rows = [line(fit) for fit in fits if fit.law]
    return Table("Scaling laws", header, rows, frozenset(range(2, len(header))), note)


MAKERS = {"leads": leads_table, "multipliers": multipliers_table, "laws": laws_table}


def error_cell(error: Estimate) -> Cell:
    ends = (error.mean, error.low, error.high)
    mean, *bounds = (f"{it:+z.1%}".replace("-", "−") for it in ends if it is not None)
    return Cell(mean, f"[{', '.join(bounds)}]" if bounds else "")


def _named(results: Results, name: str) -> Cell:
    return Cell(name, variant=results.names.index(name))


def _multiplier(found: Multiplier | None) -> Cell:
    if not found:
        return Cell(MISSING)
    cell = Cell(ratio(found.mean), ratio_interval(found))
    return replace(cell, note="extrapolated", style="warned") if found.extrapolated else cell
