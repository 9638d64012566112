"""Seeds as needed, reruns, a chosen baseline and a widened search, on tiny real trials."""

import json

import pytest

import tzoo
from tzoo import TzooError
from tzoo.comparison import runner
from tzoo.comparison.experiment import read_experiment
from tzoo.comparison.job import Job

VARIANTS = {
    "plain": {},
    "faster": {"train.optimizer.lr": 0.03},
    "alike": {"model.position": "alibi"},
}


@pytest.fixture(autouse=True)
def _trains_a_little(base):
    base["data"]["val"] = 0.3
    base["train"] |= {"steps": 6, "optimizer": {"type": "adamw", "lr": 1e-4}}


def outcome(found):
    return [(r.seeds, r.verdict, r.stopped, r.difference) for r in found.results.rows]


def test_auto_adds_seeds_to_the_undecided_whatever_the_order_and_interruptions(
    compare, base, launched, tmp_path, monkeypatch
):
    experiment = {"variants": VARIANTS | {"same": {"model.dim": 16}}, "seeds": {"max": 5}}
    found = compare(**experiment)
    plain, faster, alike, same = found.results.rows
    assert (faster.verdict, faster.stopped) == ("better", "verdict")
    assert (same.verdict, alike.verdict) == ("equivalent", "inconclusive")
    assert len(faster.seeds) < len(alike.seeds) == len(plain.seeds) == 5
    assert len(launched) == 10 + len(faster.seeds)
    written = json.loads(found.paths["json"].read_text())["variants"]
    assert [it["seeds"] for it in written] == [len(row.seeds) for row in found.results.rows]
    assert outcome(compare(**experiment)) == outcome(found) and not launched

    class BackwardsAndInterrupted:
        def run(self, due, shares, at_once):
            for job in reversed(due):
                job()
                launched.append(job)
                yield job, ""
                if len(launched) in (4, 10):
                    raise KeyboardInterrupt

        def close(self):
            pass

    monkeypatch.setattr(runner, "LocalLauncher", BackwardsAndInterrupted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            tzoo.compare({"base": base, **experiment}, tmp_path / "again")
    assert outcome(tzoo.compare({"base": base, **experiment}, tmp_path / "again")) == outcome(found)


def test_under_auto_a_failure_stops_its_variant_alone(compare, launched, monkeypatch):
    def work(job, original=Job._work):
        if job.title == "alike, seed 1":
            raise TzooError("a fault")
        return original(job)

    monkeypatch.setattr(Job, "_work", work)
    _, faster, alike = compare(variants=VARIANTS, seeds={"max": 4}).results.rows
    assert (alike.stopped, alike.verdict, alike.seeds) == ("failed", None, [0, 1, 2])
    assert faster.stopped != "failed"
    assert [job.title for job in launched].count("alike, seed 1") == 1


def test_a_rerun_with_more_seeds_is_a_further_look_and_the_same_command_is_not(compare, tmp_path):
    variants = {name: VARIANTS[name] for name in ("plain", "alike")}
    looks = [compare(variants=variants, seeds=n).results for n in (1, 2, 2, 3, 3)]
    assert [results.look for results in looks] == [1, 1, 1, 2, 2]
    assert runner.report(tmp_path / "out").results.look == 2
    plan = json.loads((tmp_path / "out/plan.json").read_text())
    (tmp_path / "out/plan.json").write_text(json.dumps(plan | {"earlier": []}))
    at_once = runner.report(tmp_path / "out").results
    assert looks[-1].rows[1].noise.seeds > 2 * at_once.rows[1].noise.seeds


def test_a_folder_goes_on_correcting_for_the_variants_that_were_dropped(compare, launched):
    variants = VARIANTS | {"unlike": {"model.position": "sinusoidal"}}
    whole = compare(variants=variants, seeds=2).results
    for kept in (["plain", "alike", "unlike"], ["plain", "alike"], ["plain", "alike"]):
        found = compare(variants={name: variants[name] for name in kept}, seeds=2).results
        assert not launched and found.plan.dropped == 4 - len(kept)
        # Holm's first step, which gave neither a verdict.
        assert found.rows[1].difference == whole.rows[2].difference
        assert found.pairs[0].noise in [pair.noise for pair in whole.pairs]
    assert "corrected for 3 comparisons (Holm), counting 2 that this folder" in found.method
    assert compare(variants={"plain": {}, "new": {"model.dim": 8}}).results.plan.dropped == 3
    assert compare(variants={"other": {"model.dim": 32}}).results.plan.dropped == 0


def test_a_dropped_variant_counts_once_however_it_was_tuned(compare):
    tuning = {"tune": {"train.optimizer.lr": [1e-4, 1e-3]}, "widen": 0}
    compare(grid={"model.dim": [16, 8]}, **tuning)
    assert compare(grid={"model.dim": [16]}, **tuning).results.plan.dropped == 1


def test_a_rerun_under_other_rules_says_so(compare):
    def caution(variants, **rules):
        return " ".join(it for it in compare(variants=variants, **rules).cautions if "Judged" in it)

    two = {name: VARIANTS[name] for name in ("plain", "alike")}
    assert not caution(two)
    for _ in range(2):
        assert "another baseline and metric than" in caution(
            two, metric="accuracy", baseline="alike"
        )
    assert "another baseline than" in caution(dict(reversed(two.items())))
    assert "another margin and confidence than" in caution(two, margin=0.1, confidence=0.9)
    assert not caution({"renamed": {}, "alike": two["alike"]}, metric="val/loss", confidence=0.99)


@pytest.mark.parametrize("seeds", [{}, {"seeds": "auto"}])
def test_models_that_are_only_scored_get_verdicts_from_one_seed(base, launched, tmp_path, seeds):
    good, bad = (
        str(tzoo.train(base, tmp_path / f"{lr}", {"train.optimizer.lr": lr}, progress=False).folder)
        for lr in (0.03, 1e-4)
    )
    base |= {"model": {"from": bad}, "train": {"steps": 0}}
    variants = {"bad": {}, "good": {"model.from": good}}
    found = tzoo.compare({"base": base, "variants": variants, **seeds}, tmp_path / "out").results
    row = found.rows[1]
    assert (len(launched), row.verdict, row.noise.seeds) == (2, "better", 0)
    assert row.difference.low < row.difference.mean < row.difference.high < 0
    records = found.records(row.trials[0])
    loss = sum(r["loss"] for r in records) / sum(r["count"] for r in records)
    assert loss == pytest.approx(row.score.mean)


def test_a_named_baseline_sets_the_budget_and_can_be_changed_when_judging_anew(compare):
    found = compare(grid={"model.dim": [16, 32]}, baseline="dim=32", budget="flops", seeds=2)
    narrow, wide = found.results.rows
    assert found.results.baseline is wide and wide.difference is None
    assert wide.costs["tokens"] == 6 * 64 < narrow.costs["tokens"]
    anew = runner.report(found.folder, {"baseline": "dim=16"}).results
    assert anew.rows[1].difference.high == pytest.approx(-narrow.difference.low)
    (pair,), (effect,) = anew.pairs, anew.effects
    assert abs(pair.difference.mean) == pytest.approx(abs(narrow.difference.mean))
    assert effect.difference.low == pytest.approx(anew.rows[1].difference.low)
    with pytest.raises(TzooError, match=r"no variant named 'dim=61'. Did you mean 'dim=16'"):
        runner.report(found.folder, {"baseline": "dim=61"})


def test_a_search_widens_until_its_best_is_inside_or_at_its_limit(compare, launched):
    tune = {"train.optimizer.lr": [1e-4, 1e-3]}
    search = compare(variants={"a": {}}, tune=tune, widen=1).results.rows[0].search
    assert (search.widened, search.edges) == ({"train.optimizer.lr": [0.01]}, [*tune])
    found = compare(variants={"a": {}}, tune=tune, widen=9)
    search = found.results.rows[0].search
    assert not search.edges
    assert search.chosen.point["train.optimizer.lr"] == search.widened["train.optimizer.lr"][-2]
    shelved = list(found.folder.glob("earlier/*"))
    compare(variants={"a": {}}, tune=tune, widen=9)
    assert not launched and list(found.folder.glob("earlier/*")) == shelved


@pytest.mark.parametrize(
    ("written", "overrides", "most"),
    [
        ("auto", {}, 20),
        ({"max": 8}, {}, 8),
        ("auto", {"seeds.max": 5}, 5),
        (3, {"seeds": "auto"}, 20),
    ],
)
def test_auto_is_written_in_several_ways(base, written, overrides, most):
    found = read_experiment({"base": base, "variants": VARIANTS, "seeds": written}, overrides)
    assert found.adaptive and found.all_seeds == list(range(most))
    assert read_experiment(found.as_written()) == found


@pytest.mark.parametrize(
    ("seeds", "message"), [({"max": 2}, "seeds.max"), ({"mx": 9}, "seeds.mx"), ("all", "auto")]
)
def test_a_wrong_limit_is_refused(base, seeds, message):
    with pytest.raises(TzooError, match=message):
        read_experiment({"base": base, "variants": VARIANTS, "seeds": seeds})
