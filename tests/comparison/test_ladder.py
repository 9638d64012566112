"""Experiments with `scales`, on tiny real trials and on invented ones."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

import tzoo
from tzoo import TzooError
from tzoo.comparison import runner
from tzoo.comparison.experiment import TUNING_SEED, read_experiment
from tzoo.comparison.gathering import seeds_wanted
from tzoo.comparison.looks import FIRST_SHARE
from tzoo.comparison.plan import Request
from tzoo.comparison.planning import Planner
from tzoo.comparison.report import notices

SCALES = {"large": {"model.dim": 32}, "small": {"model.dim": 16}}
GATED = {"plain": {}, "gated": {"model.feedforward": "gated"}}


def plan_of(base, **experiment):
    return Planner(read_experiment({"base": base, **experiment}), None, local=True).plan()


def tokens(recipe):
    return recipe.stages[-1].config["train"]["tokens"]


def losses(factor, rungs=4, noise=0.002):
    """Of a variant that is worth `factor` times the compute."""
    luck = noise * np.random.default_rng(int(100 * factor)).normal(size=(rungs, 3))
    return (1.2 + (factor * 4.0 ** np.arange(rungs)[:, None]) ** -0.2 + luck).tolist()


def test_each_scale_has_its_own_budget_and_size_to_match(base):
    scales = SCALES | {
        "even": {"budget": {"tokens_per_parameter": 3, "equal": "flops"}, "model.depth": 2},
        "own": {"budget": "tokens", "train.steps": 5, "variants": {"gated": {"model.heads": 4}}},
    }
    variants = GATED | {"window": {"model.attention": {"type": "sliding_window", "window": 2}}}
    variants["gated"] = {"model.feedforward": {"type": "gated", "hidden": 200}}
    budget = {"tokens_per_parameter": 2}
    plan = plan_of(base, variants=variants, scales=scales, budget=budget, match="parameters")
    large, small, even, own = (plan.recipes[n : n + 3] for n in range(0, 12, 3))
    assert large[0].parameters > 3 * small[0].parameters
    for recipes in (large, small):
        assert recipes[1].parameters == pytest.approx(recipes[0].parameters, rel=0.02)
        assert {tokens(it) for it in recipes} == {2 * recipes[0].parameters}
    flops = [tokens(it) * it.stages[-1].flops_per_token for it in even]
    assert 3 * even[0].parameters == tokens(even[0]) < tokens(even[2])
    assert flops == pytest.approx([flops[0]] * 3, rel=1e-3)
    assert {tokens(it) for it in own} == {5 * 4 * 16}
    assert [it.stages[-1].config["model"]["heads"] for it in own] == [2, 4, 2]


def test_a_fault_names_its_line_and_its_scale(tmp_path):
    text = "base: {model: decoder, task: causal_lm, data: copy}\nscales:\n  a:\n  b: {model.dm: 8}"
    (tmp_path / "ladder.yaml").write_text(text)
    with pytest.raises(TzooError, match=r"ladder.yaml:4: model.dm: .*at the scale 'b'"):
        Planner(read_experiment(tmp_path / "ladder.yaml"), None, local=True).plan()


def test_a_ladder_trains_only_what_a_rerun_adds(compare, launched):
    compare(variants=GATED, scales={"small": SCALES["small"]})
    found = compare(variants=GATED, scales=SCALES)
    assert [job.title for job in launched] == ["plain at large, seed 0", "gated at large, seed 0"]
    frame = found.dataframe.set_index(["scale", "name"])
    for scale in SCALES:
        expected = frame["mean"][scale, "gated"] - frame["mean"][scale, "plain"]
        assert frame["difference"][scale, "gated"] == pytest.approx(expected)
    assert list(found.trials["scale"]) == ["large", "large", "small", "small"]
    assert set(found.curves["scale"]) == set(found.positions["scale"]) == set(SCALES)
    assert any("too few rungs" in caution for caution in found.cautions)
    other = tzoo.report(found.folder, {"baseline": "gated"}, write=False).dataframe
    assert list(other["difference"].dropna()) == pytest.approx(list(-frame["difference"].dropna()))


def test_under_mup_only_the_smallest_scale_is_tuned(compare, launched):
    variants = {"standard": {}, "mup": {"model.parametrization": "mup"}}
    tune = {"train.optimizer.lr": [1e-5, 1e-4]}
    found = compare(variants=variants, scales=SCALES, tune=tune, widen=1)
    searched = {it.title.split(",")[0] for it in launched if it.folder.endswith(str(TUNING_SEED))}
    assert searched == {"standard at large", "standard at small", "mup at small"}
    rates = {it.title: it.config["train"]["optimizer"]["lr"] for it in launched}
    assert rates["mup at large, seed 0"] == rates["mup at small, seed 0"] == pytest.approx(1e-3)
    assert not found.failures and len(found.tuning) == 9
    assert "at small only for mup (muP)" in found.paths["html"].read_text()


def test_four_budgets_share_a_trunk_and_a_raised_one_goes_on(base, compare, launched, tmp_path):
    base["train"]["schedule"] = {"type": "wsd", "warmup": 2}

    def trained():
        results = [job.outcome.result for job in launched]
        return sum(it["metrics"]["train/steps"] - it["continued_from"] for it in results)

    scales = {f"{n}x": {"budget": {"tokens": n * 5 * 64}} for n in (8, 1, 4, 2)}
    found = compare(scales=scales)
    assert 40 < trained() <= 0.65 * 75
    for job in launched:
        alone = tzoo.train(job.config, tmp_path / job.title, progress=False)
        assert alone.metrics["val/loss"] == job.outcome.metrics["val/loss"]
    assert list(found.dataframe["tokens"]) == [n * 5 * 64 for n in (8, 1, 4, 2)]
    assert any("the training data is repeated" in caution for caution in found.cautions)
    compare(variants={"plain": {}}, budget={"tokens": 45 * 64})
    assert trained() == 45 - 32


def test_a_dry_run_counts_a_trunk_once(base, tmp_path, monkeypatch):
    monkeypatch.setattr("tzoo.analysis.cost.timing.estimate_seconds", lambda it, _: it.steps)
    base["train"]["schedule"] = {"type": "wsd", "warmup": 2}
    scales = {str(steps): {"train.steps": steps} for steps in (200, 100)}
    runs = runner.preview({"base": base, "scales": scales, "seeds": 1}, tmp_path / "out").runs
    assert [run["seconds"] - runner.TRIAL_SECONDS for run in runs] == pytest.approx([120, 100])


def test_a_grid_over_the_width_points_to_scales(compare):
    assert any("under 'scales'" in it for it in compare(grid={"model.dim": [8, 16]}).cautions)


def test_the_verdicts_of_all_scales_share_one_error_rate(invented_ladder):
    plain, alike = losses(1), losses(1.01, noise=0.05)
    found = invented_ladder({"plain": plain, "alike": alike})
    assert "corrected for 4 comparisons over all scales" in found.results.method
    for row, own, other in zip(found.results.challengers, alike, plain, strict=True):
        expected = stats.ttest_rel(own, other).confidence_interval(1 - FIRST_SHARE * 0.05 / 4)
        assert (row.difference.low, row.difference.high) == pytest.approx(tuple(expected), abs=1e-5)


def test_auto_adds_seeds_only_at_the_scales_without_a_verdict(invented_ladder):
    other = [losses(3)[0], losses(1.01, noise=0.05)[1]]
    results = invented_ladder({"plain": losses(1, 2), "other": other}).results
    plan = results.plan
    plan.seeds = list(range(6))
    plan.request = Request(plan.seeds, 3, plan.asked.stages)
    assert seeds_wanted(results.folder, plan, results.judging) == [3, 3, 4, 4]


def test_every_format_tells_the_trend_the_multiplier_and_the_check(invented_ladder):
    scales = ["<b>", "=small", "50%_of", "large"]
    found = invented_ladder({"plain": losses(1), "better": losses(2)}, scales)
    assert "its lead fades with compute" in found.conclusion
    assert "To match it at <b>, =small and 50%_of, plain needs" in found.conclusion
    lead = found.leads.iloc[0]
    assert 1.9 < lead.multiplier_low < lead.multiplier < lead.multiplier_high < 2.1
    assert lead.multiplier_scales == scales[:3]
    assert list(found.multipliers["extrapolated"]) == [False, False, False, True]
    assert found.laws["error"].abs().max() < 0.01
    assert (found.laws["error_low"] < 0).all() and (found.laws["error_high"] > 0).all()
    assert (found.laws["alpha_low"] < 0.2).all() and (found.laws["alpha_high"] > 0.2).all()
    for kind in ("html", "markdown", "latex"):
        text = found.paths[kind].read_text()
        for words in ("fades", f"{lead.multiplier:.3g}", "extrapolated", "embeddings", "predicted"):
            assert words in text
        assert "<b>" not in text
    assert "'=small" in found.paths["csv"].read_text()
    stored = json.loads(found.paths["json"].read_text())
    assert stored["leads"][0]["multiplier"] == lead.multiplier and list(stored["scales"]) == scales
    assert [it["verdict"] for it in stored["variants"]] == [None, "better"] * 4


@pytest.mark.parametrize(
    ("rungs", "lacking"),
    [(1, "a trend needs two"), (2, "a multiplier needs three"), (3, "to check the law")],
)
def test_it_says_when_the_rungs_are_too_few(invented_ladder, rungs, lacking):
    found = invented_ladder({"plain": losses(1, rungs), "better": losses(2, rungs)})
    assert any("too few rungs" in it and lacking in it for it in found.cautions)
    assert ("To match" in found.conclusion) == (rungs == 3) and "predicted" not in found.laws


def test_an_extrapolated_multiplier_is_kept_out_of_the_conclusion(invented_ladder):
    found = invented_ladder({"plain": losses(1), "better": losses(100)})
    assert found.leads["extrapolated"][0] and "To match" not in found.conclusion
    assert any("is an extrapolation" in caution for caution in found.cautions)


def test_a_multiplier_that_the_rungs_leave_open_says_so(invented_ladder):
    plain = [[it] * 3 for it in (3.5, 3.4, 3.3, 3.2)]
    noisy = [[it - 1, it, it + 1] for it in (3.45, 3.35, 3.25, 3.15)]
    found = invented_ladder({"plain": plain, "noisy": noisy})
    assert found.leads["multiplier_low"][0] == 0 and "To match" not in found.conclusion
    assert "0, ∞" in found.paths["markdown"].read_text()


def test_rungs_that_failed_or_cannot_be_compared_stay_out_of_the_curves(invented_ladder):
    plain, better = losses(1, 6), losses(2, 6)
    better[4][1] = "diverged"
    found = invented_ladder({"plain": plain, "better": better}, scoring={"s5": {"val": "other"}})
    assert [it.scale for it in found.results.scaling.curves["better"]] == ["s0", "s1", "s2", "s3"]
    assert "Left out of the curves, for missing scores: better at s4." in found.cautions
    assert any("other held-out data: plain at s5 and better at s5" in it for it in found.cautions)
    assert found.failures[0]["scale"] == "s4" and found.dataframe["verdict"].iloc[-1] == "better"


def test_a_ladder_that_has_not_begun_has_a_report(invented_ladder):
    found = invented_ladder({name: [["pending"] * 3] * 3 for name in ("plain", "other")})
    assert "without a verdict at every scale" in found.conclusion and len(found.failures) == 18


def test_a_law_that_misses_the_largest_rung_is_not_to_be_trusted(invented_ladder):
    found = invented_ladder({"plain": [*losses(1, 3), [1.5] * 3]})
    assert "predict the largest with an error of" in found.conclusion
    assert any("do not extrapolate" in caution for caution in found.cautions)


def test_a_curve_that_steepens_is_said_to_have_no_floor(invented_ladder):
    found = invented_ladder({"plain": [[3.0] * 3, [2.8] * 3, [2.4] * 3], "bent": losses(1, 3)})
    assert any(it.startswith("For plain, the curve does not flatten") for it in found.cautions)


def test_the_ranges_of_several_scales_merge_into_one():
    texts = ["A loss of 3.7 to 4.1 in 2 rows.", "A loss of 4.4 in 2 rows."]
    assert notices.with_ranges(texts) == "A loss of 3.7 to 4.4 in 2 rows."


@pytest.mark.slow
def test_the_figures_are_drawn_and_the_tables_compile(invented_ladder, drawing):
    found = invented_ladder({"plain": losses(1), "better": losses(2), "worse": losses(0.5)})
    assert {"scaling.pdf", "leads.svg", "scale4-curves-flops.pdf"} <= found.figures.keys()
    if shutil.which("pdflatex"):
        text = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        (found.folder / "paper.tex").write_text(text + r"\input{results}\end{document}")
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=found.folder, check=True)
