"""Trends, multipliers and laws, on the simulated ladders of experiments/scaling.py."""

import runpy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tzoo.comparison.looks import FIRST_SHARE
from tzoo.comparison.statistics import SeedScores
from tzoo.comparison.trends import Rung, across_scales, fit_law
from tzoo.core.shipped import ROOT

study = SimpleNamespace(**runpy.run_path(str(ROOT / "experiments/scaling.py")))
JUDGE = study.Ladder().judge
FLOPS = study.Ladder().flops


def rungs(scores, flops=FLOPS, verdicts=("better",) * 9):
    """`scores` holds each rung's mean, or its score under each seed, on an endless sample."""
    values = np.broadcast_to(np.reshape(scores, (len(flops), -1)), (len(flops), 3))
    return [
        Rung(str(n), 1, 1, size, SeedScores(values[n], np.zeros((3, 20))), verdicts[n])
        for n, size in enumerate(flops)
    ]


def lead_of(own, baseline, judge=JUDGE):
    return across_scales({"a": baseline, "b": own}, "a", judge).leads[0]


@settings(max_examples=15)
@given(st.floats(0.3, 3.5), st.floats(0.8, 1.25))
def test_a_curve_shifted_by_a_factor_has_that_multiplier(factor, cost):
    own = rungs(study.power_law(factor * cost * FLOPS), cost * FLOPS)
    lead = lead_of(own, rungs(study.power_law(FLOPS)))
    assert lead.multiplier.mean == pytest.approx(factor, rel=1e-3)
    assert not lead.multiplier.extrapolated
    for flops, found in zip(cost * FLOPS, lead.multipliers.values(), strict=True):
        assert found.mean == pytest.approx(factor, rel=1e-3)
        outside = max(FLOPS[0] / (factor * flops), factor * flops / FLOPS[-1])
        assert found.extrapolated == (outside > 1) or outside == pytest.approx(1, abs=1e-3)


def test_a_multiplier_beyond_the_baselines_rungs_is_marked_or_withheld():
    baseline = rungs(study.power_law(FLOPS))
    far = lead_of(rungs(study.power_law(100 * FLOPS)), baseline)
    assert far.multiplier.extrapolated and far.multiplier.scales == ("0", "1")
    unreachable = lead_of(rungs(study.power_law(FLOPS) - 1), baseline)
    assert unreachable.multiplier is None and "does not come near" in unreachable.note


def test_a_metric_that_rises_has_a_multiplier_and_no_law():
    judge, curve = replace(JUDGE, higher_is_better=True), lambda flops: np.log(flops) / 50
    lead = lead_of(rungs(curve(2 * FLOPS)), rungs(curve(FLOPS)), judge)
    assert (lead.trend, lead.multiplier.mean) == ("holds", pytest.approx(2, rel=1e-3))
    assert "falls towards a floor" in fit_law("a", rungs(curve(FLOPS)), judge).note


@pytest.mark.parametrize(
    ("differences", "verdicts", "trend", "leader"),
    [
        ([-0.1, -0.2, -0.3, -0.4], "bbbb", "grows", "b"),
        ([0.0, -0.1, -0.2, -0.3], "ibbb", "grows", "b"),
        ([-0.4, -0.3, -0.2, 0.0], "bbbi", "fades", "b"),
        ([0.1, 0.2, 0.3, 0.4], "wwww", "grows", "a"),
        ([0.4, 0.3, 0.2, 0.1], "wwww", "fades", "a"),
        ([-0.3, -0.3, -0.3, -0.3], "bbbb", "holds", "b"),
        ([-0.02, -0.02, -0.02, -0.02], "bbbb", "cannot tell", "b"),
        ([-0.2, -0.1, 0.1, 0.2], "bbww", "reverses", "b"),
        ([0, 0, 0, 0], "eeee", "no lead", None),
        ([0, 0, 0, 0], "eeei", "cannot tell", None),
    ],
)
def test_the_trend_of_a_lead(differences, verdicts, trend, leader):
    words = {word[0]: word for word in ("better", "worse", "equivalent", "inconclusive")}
    noise = 0.005 * np.random.default_rng(0).normal(size=(4, 3))
    scores = (study.power_law(FLOPS) + differences)[:, None] + noise
    own = rungs(scores, verdicts=[words[letter] for letter in verdicts])
    lead = lead_of(own, rungs(study.power_law(FLOPS)))
    assert (lead.trend, lead.leader) == (trend, leader)
    changes = np.polyfit([0, 1 / 3, 2 / 3, 1], np.array(differences)[:, None] + noise, 1)[0]
    expected = stats.ttest_1samp(changes, 0).confidence_interval(1 - 0.05 * FIRST_SHARE)
    assert (lead.change.low, lead.change.high) == pytest.approx(tuple(expected))


def test_the_largest_rung_has_no_part_in_its_own_prediction():
    losses = study.power_law(FLOPS)
    fit = fit_law("a", rungs(losses * [1, 1, 1, 0.9]), JUDGE)
    assert fit.sizes == ("flops",) and fit.check.predicted == pytest.approx(losses[-1], rel=1e-4)
    assert fit.check.error == pytest.approx(1 / 0.9 - 1, rel=1e-2)


def test_the_error_of_a_prediction_has_the_interval_of_each_seeds_own_error():
    losses = study.power_law(FLOPS)[:, None] + 1e-3 * np.random.default_rng(0).normal(size=(4, 3))
    a, b, c, largest = losses
    # At equal ratios of compute, the steps of a power law shrink by one factor.
    errors = (c - (b - c) ** 2 / (a - b) - largest) / largest.mean()
    expected = stats.ttest_1samp(errors, 0).confidence_interval(1 - FIRST_SHARE * 0.05)
    found = fit_law("a", rungs(losses), JUDGE).check.interval
    assert (found.low, found.high) == pytest.approx(tuple(expected), rel=0.02)


def test_rungs_that_vary_size_and_tokens_apart_get_chinchillas_law():
    n, d = (it.ravel() for it in np.meshgrid([1e6, 4e6, 16e6], [1e8, 5e8, 25e8]))
    noise = 1e-3 * np.random.default_rng(0).normal(size=(9, 3))
    plain = rungs((1.7 + 400 / n**0.34 + 410 / d**0.28)[:, None] + noise, 6 * n * d)
    sized = [replace(it, parameters=a, tokens=b) for it, a, b in zip(plain, n, d, strict=True)]
    fit = fit_law("a", sized, JUDGE)
    assert fit.sizes == ("parameters", "tokens") and abs(fit.check.error) < 0.002
    for found, truth in zip(fit.exponents, (0.34, 0.28), strict=True):
        assert truth - 0.02 < found.low < truth < found.high < truth + 0.02


def test_only_the_seeds_that_all_rungs_have_are_used():
    rng = np.random.default_rng(0)
    curves = study.Ladder(seeds=5).draw(rng)

    def cut(rung):
        return replace(rung, scores=SeedScores(rung.scores.values[:3], rung.scores.parts[:3]))

    own, baseline = curves["variant"], curves["baseline"]
    uneven = lead_of([cut(own[0]), *own[1:]], baseline)
    assert uneven == lead_of([*map(cut, own)], [*map(cut, baseline)]) and uneven.seeds == 3


@pytest.mark.parametrize("name", ["3 rungs, 3 seeds", "one trunk (correlation 0.9)"])
def test_the_intervals_cover_the_truth(name):
    rates = study.LADDERS[name].coverage(40)
    assert rates.pop("width") < 2.5 and np.nanmin([*rates.values()]) >= 0.87
