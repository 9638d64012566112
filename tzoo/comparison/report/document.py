"""The report's figures unrounded, for programs: results.json, results.csv and the dataframes."""

import csv
import io
from dataclasses import asdict
from statistics import fmean
from typing import Any

from tzoo.comparison.report import findings, notices
from tzoo.comparison.results import Results, Row
from tzoo.comparison.statistics import Estimate, Noise
from tzoo.comparison.trends import Fit, Multiplier
from tzoo.comparison.trials import Trial
from tzoo.core.spreadsheets import inert

FORMAT = 2


def variants(results: Results) -> list[dict[str, Any]]:
    """One flat line for each variant, at each scale."""
    if results.rungs:
        rungs = results.by_scale.items()
        return [{"scale": scale} | line for scale, rung in rungs for line in variants(rung)]
    ranks = {row.name: rank for rank, row in enumerate(results.ranking, 1)}
    shared = notices.gather(results)

    def line(row: Row) -> dict[str, Any]:
        names = dict.fromkeys(name for trial in row.finished for name in trial.outcome.metrics)
        return {
            "name": row.name,
            **row.variant.levels,
            "metric": results.metric,
            **_parts(row.score, ("mean", "low", "high")),
            **_parts(row.difference, _bounded("difference")),
            "verdict": row.verdict,
            "note": row.note,
            "trivial_baseline": notices.trivial_score(results, row),
            "notices": " ".join(str(it) for it in shared if row.name in it.seeds),
            "rank": ranks.get(row.name),
            "seeds": len(row.scores),
            "shared_seeds": len(row.differences) or None,
            "stopped": row.stopped,
            **_noise(row.noise),
            "seeds_needed": row.seeds_needed,
            "sample_needed": row.sample_needed,
            **row.costs,
            **{name: fmean(row.values(name)) for name in names if not name.startswith("train/")},
        }

    return [line(row) for row in results.rows]


def pairs(results: Results) -> list[dict[str, Any]]:
    return [
        {
            "first": pair.first,
            "second": pair.second,
            **_parts(pair.difference, _bounded("difference")),
            "verdict": pair.verdict,
            "seeds": pair.seeds,
            **_noise(pair.noise),
        }
        for pair in results.pairs
    ]


def leads(results: Results) -> list[dict[str, Any]]:
    return [
        {
            "variant": lead.variant,
            "trend": lead.trend,
            "leader": lead.leader,
            **_parts(lead.change, _bounded("change")),
            **_multiplier(lead.multiplier),
            "multiplier_scales": list(lead.multiplier.scales) if lead.multiplier else [],
            "seeds": lead.seeds,
            "note": lead.note,
        }
        for lead in (results.scaling.leads if results.scaling else [])
    ]


def multipliers(results: Results) -> list[dict[str, Any]]:
    return [
        {"scale": scale, "variant": lead.variant, **_multiplier(multiplier)}
        for lead in (results.scaling.leads if results.scaling else [])
        for scale, multiplier in lead.multipliers.items()
    ]


def laws(results: Results) -> list[dict[str, Any]]:
    def line(fit: Fit) -> dict[str, Any]:
        found: dict[str, Any] = {"variant": fit.variant, "law": None}
        if fit.law:
            terms = list(zip(("A", "B"), fit.sizes, ("alpha", "beta"), strict=False))
            formula = "".join(f" + {factor} / {size}^{power}" for factor, size, power in terms)
            found |= {"law": f"E{formula}", "E": fit.law.floor}
            for index, (factor, _, power) in enumerate(terms):
                found[factor] = float(fit.law.factors[index])
                found |= _parts(fit.exponents[index], _bounded(power))
        if check := fit.check:
            found |= {"largest": check.scale, "predicted": check.predicted}
            found |= {"measured": check.measured} | _parts(check.interval, _bounded("error"))
        return found | {"note": fit.note}

    return [line(fit) for fit in (results.scaling.fits if results.scaling else [])]


def whole(results: Results) -> dict[str, Any]:
    """What results.json holds: every figure, and the trials that each comes from."""
    rows = [(rung, row) for rung in results.by_scale.values() for row in rung.rows]
    detailed = [
        {
            **line,
            "changes": {key: own for key, (_, own) in rung.changes(row).items()},
            "tuned": row.search.chosen and row.search.chosen.point,
            "tuned_at_edge": row.search.edges,
            "tuning": [{"point": t.recipe.point, **_trace(t)} for t in row.search.trials],
            "trials": [_trace(trial) for trial in row.trials],
        }
        for (rung, row), line in zip(rows, variants(results), strict=True)
    ]
    return {
        **results.judging.dump(),
        "conclusion": findings.conclusion(results),
        "method": findings.method(results),
        "metric": results.metric,
        "higher_is_better": results.measure.higher_is_better,
        "seeds": seeds(results),
        "baseline": results.baseline.name,
        "variants": detailed,
        **(_of_ladder(results) if results.rungs else _of_one_scale(results)),
        "cautions": findings.cautions(results),
    }


def _of_ladder(results: Results) -> dict[str, Any]:
    return {
        "scales": {
            scale: {"conclusion": findings.conclusion(rung), **_of_one_scale(rung)}
            for scale, rung in results.by_scale.items()
        },
        "leads": leads(results),
        "multipliers": multipliers(results),
        "laws": laws(results),
    }


def _of_one_scale(results: Results) -> dict[str, Any]:
    about = [(it.notice, [*it.seeds]) for it in notices.gather(results)]
    about += [(notice, results.names) for notice in results.notices]
    return {
        "ranking": [row.name for row in results.ranking],
        "pairs": pairs(results),
        "effects": [asdict(effect) for effect in results.effects],
        "fairness": [asdict(condition) for condition in findings.conditions(results)],
        "notices": [asdict(notice) | {"variants": names} for notice, names in about],
    }


def seeds(results: Results) -> list[int]:
    """The seeds that any variant was given. Under `seeds: auto` the plan lists more."""
    used = {seed for row in results.rows for seed in row.seeds}
    return [seed for seed in results.plan.seeds if seed in used or not results.adaptive]


def spreadsheet(results: Results) -> str:
    lines = variants(results)
    columns = list(dict.fromkeys(key for line in lines for key in line))
    stream = io.StringIO()
    cells: list[list[Any]] = [columns, *([line.get(key) for key in columns] for line in lines)]
    csv.writer(stream).writerows([inert(cell) for cell in line] for line in cells)
    return stream.getvalue()


def _parts(found: Estimate | None, names: tuple[str, ...]) -> dict[str, float | None]:
    values = (found.mean, found.low, found.high) if found else (None,) * 3
    return dict(zip(names, values, strict=True))


def _bounded(name: str) -> tuple[str, ...]:
    return name, f"{name}_low", f"{name}_high"


def _multiplier(found: Multiplier | None) -> dict[str, Any]:
    return {**_parts(found, _bounded("multiplier")), "extrapolated": found and found.extrapolated}


def _noise(noise: Noise | None) -> dict[str, Any]:
    values = (noise.seeds, noise.sample, noise.dominant) if noise else (None,) * 3
    return dict(zip(("noise_seeds", "noise_sample", "dominant_noise"), values, strict=True))


def _trace(trial: Trial) -> dict[str, Any]:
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
