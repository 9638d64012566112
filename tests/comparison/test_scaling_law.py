import runpy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tzoo
from tzoo import TzooError
from tzoo.core.shipped import ROOT

study = SimpleNamespace(**runpy.run_path(str(ROOT / "experiments/scaling.py")))
N, D = (it.ravel() for it in np.meshgrid([1e6, 1e7, 1e8, 1e9], [1e8, 1e9, 1e10]))


def test_it_gives_the_published_fit_of_chinchilla(public_data):
    runs = pd.read_csv(public_data / "chinchilla/runs.csv")
    runs = runs.nsmallest(len(runs) - 5, "loss")  # as Besiroglu et al. (2024) do
    sizes = runs["Model Size"]
    law = tzoo.scaling_law(sizes, runs["Training FLOP"] / (6 * sizes), runs["loss"])
    for name, published in study.CHINCHILLA.items():
        low, high = law.intervals[name]
        assert low < getattr(law, name) == pytest.approx(published, rel=0.002) and published < high


@settings(max_examples=15)
@given(st.floats(0.5, 3), st.floats(0.15, 0.8), st.floats(0.15, 0.8))
def test_it_recovers_an_exact_law_and_predicts_beyond_the_runs(floor, alpha, beta):
    def loss(n, d):
        return floor + (n / 1e7) ** -alpha + 2 * (d / 1e9) ** -beta

    law = tzoo.scaling_law(list(N), list(D), list(loss(N, D)))
    assert (law.E, law.alpha, law.beta) == pytest.approx((floor, alpha, beta), abs=1e-3)
    assert law.predict(1e11, 1e12) == pytest.approx(loss(1e11, 1e12), rel=1e-3)
    assert law.predict(N, 1e9) == pytest.approx(loss(N, 1e9), rel=1e-3)


def test_one_run_that_went_wrong_hardly_moves_the_fit():
    losses = 1.7 + 400 / N**0.34 + 410 / D**0.28
    losses[5] *= 1.5
    law = tzoo.scaling_law(N, D, losses)
    assert (law.alpha, law.beta) == pytest.approx((0.34, 0.28), abs=0.005)


@pytest.mark.parametrize("floor", [1.7, -0.5])
def test_it_warns_of_a_law_without_a_floor(floor, caplog):
    law = tzoo.scaling_law(N, D, floor + 400 / N**0.3 + 410 / D**0.28)
    assert ("holds only near them" in caplog.text) == (floor < 0)
    with pytest.raises(TzooError, match="one for each size"):
        law.predict(N, D[:2])


@pytest.mark.parametrize("budgets", [2, 3])
def test_the_intervals_of_few_runs_cover_the_truth(budgets):
    assert min(study.law_coverage(3, budgets, "normal", 50).values()) >= 0.88


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ((N[:5], D[:5], np.ones(5)), "5 runs are too few"),
        ((np.geomspace(1e6, 1e9, 8), np.geomspace(2e7, 2e10, 8), np.ones(8)), "told apart"),
        ((N[:8], D[:8], np.ones(8)), "too few numbers of tokens"),
        ((N, D, N**0.1), "do not fall with parameters"),
        ((N, D, 1 + 100 / N**0.3), "do not fall with tokens"),
        ((N, D, np.ones(3)), "three lists of one length"),
        ((N, D, np.full(12, np.nan)), r"losses: expected finite numbers above 0 \(got nan"),
        ((-N, D, np.ones(12)), "parameters: expected finite"),
        ((N, ["many"] * 12, np.ones(12)), "tokens: expected numbers"),
        ((N, D, np.ones(12), 95), "confidence: expected"),
    ],
)
def test_runs_that_cannot_give_a_law_are_refused(runs, message):
    with pytest.raises(TzooError, match=message):
        tzoo.scaling_law(*runs)
