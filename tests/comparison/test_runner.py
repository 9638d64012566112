import json
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from PIL import Image

import tzoo
from tzoo import TzooError
from tzoo.comparison import runner
from tzoo.comparison.experiment import TUNING_SEED
from tzoo.core.documents import read_yaml
from tzoo.training import runner as training

WINDOW = {"model.attention": {"type": "sliding_window", "window": 2}}
EXPLOSIVE = {"type": "sgd", "lr": 1e30}


def test_each_figure_traces_to_a_run_that_can_be_repeated_on_its_own(compare, tmp_path):
    found = compare(variants={"dense": {}, "window": WINDOW}, seeds=[3, 5])
    window = json.loads(found.paths["json"].read_text())["variants"][1]
    trial = window["trials"][1]
    config = found.folder / trial["folder"] / "config.yaml"
    assert trial["seed"] == read_yaml(config)["train"]["seed"] == 5
    assert trial["data"]["fingerprint"]
    assert trial["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    again = tzoo.train(config, tmp_path / "again", progress=False).metrics["val/loss"]
    assert window["mean"] == (window["trials"][0]["metrics"]["val/loss"] + again) / 2
    assert window["changes"] == {
        "model.attention.type": "sliding_window",
        "model.attention.window": "2",
    }
    assert list(found.dataframe["mean"]) == [variant["mean"] for variant in found.variants]
    assert all(path.stat().st_size for path in found.paths.values())
    assert found.conclusion in repr(found)


def test_a_rerun_trains_only_what_is_new(compare, launched):
    compare(variants={"a": {}})
    compare(variants={"renamed": {}})
    assert not launched
    compare(variants={"a": {}, "b": WINDOW}, seeds=2)
    assert [job.title for job in launched] == ["b, seed 0", "a, seed 1", "b, seed 1"]


def test_identical_variants_share_their_runs_and_are_equivalent(compare, launched):
    found = compare(variants={"a": {}, "b": {"model.dim": 16}}, seeds=2)
    assert len(launched) == 2
    assert (found.variants[1]["verdict"], found.variants[1]["difference"]) == ("equivalent", 0)


def test_names_that_would_give_one_folder_do_not(compare):
    found = compare(variants={"../a": {}, "a/..": WINDOW})
    folders = {(found.folder / it["trials"][0]["folder"]).resolve() for it in found.variants}
    assert {folder.parent for folder in folders} == {found.folder.resolve() / "trials"}
    assert len(folders) == 2


def test_a_failure_stops_nothing_and_is_tried_again_unlike_a_divergence(
    compare, launched, monkeypatch
):
    def failing(run, *arguments, **options):
        if run.model.dim == 8:
            raise KeyError("a bug")
        return train(run, *arguments, **options)

    train, variants = training.train, {"a": {}, "b": {"model.dim": 8}}
    variants["c"] = {"train.optimizer": EXPLOSIVE, "train.steps": 5}
    with monkeypatch.context() as patched:
        patched.setattr(training, "train", failing)
        found = compare(variants=variants)
    failed, diverged = found.failures
    assert (failed["state"], failed["why"]) == ("failed", "KeyError: 'a bug'")
    assert "Traceback" in (found.folder / failed["log"]).read_text()
    assert (diverged["variant"], diverged["state"]) == ("c", "diverged")
    assert compare(variants=variants).failures == [diverged]
    assert [job.title for job in launched] == ["b, seed 0"]


def test_tuning_uses_its_own_seed_and_validation_data_and_flags_an_edge(compare, base, launched):
    base["data"]["test"], base["train"]["steps"] = 0.05, 5
    tune = {"train.optimizer": ["adamw", EXPLOSIVE], "train.clip": [1e-12, 1.0]}
    found = compare(variants={"a": {}}, tune=tune, widen=0)
    (variant,) = found.variants
    assert [job.config["train"]["seed"] for job in launched] == [TUNING_SEED] * 4 + [0]
    best = min(variant["tuning"], key=lambda trial: trial["metrics"].get("val/loss", 1e99))
    assert variant["tuned"] == best["point"] == {"train.optimizer": "adamw", "train.clip": 1.0}
    assert variant["tuned_at_edge"] == ["train.clip"]
    assert variant["mean"] == variant["trials"][0]["metrics"]["test/loss"]
    assert variant["tuning"][-1]["status"] == "diverged"
    assert not found.failures
    assert "at the edge of the search" in found.paths["html"].read_text()


def test_a_stage_that_variants_share_runs_once_and_hands_on_its_weights(compare, launched):
    def stages(last):
        return {"model.position": "alibi", "stages": [{"train.steps": 3}, last]}

    found = compare(variants={"scored": stages({"train.steps": 0}), "tuned": stages(WINDOW)})
    assert len(launched) == 3
    scored, tuned = found.variants
    assert scored["mean"] == launched[0].outcome.metrics["val/loss"]
    assert (scored["tokens"], tuned["tokens"]) == (3 * 64, 5 * 64)
    options = tzoo.load(found.folder / tuned["trials"][0]["folder"]).options.dump()
    assert (options["position"]["type"], options["attention"]["window"]) == ("alibi", 2)


def test_a_budget_of_flops_gives_the_cheaper_model_more_tokens(compare, base):
    base["train"]["steps"] = 20
    large, small = compare(grid={"model.dim": [32, 16]}, budget="flops").variants
    assert large["tokens"] == 20 * 64
    assert small["tokens"] > 3 * large["tokens"]
    assert small["flops"] == pytest.approx(large["flops"], rel=0.02)


def test_a_budget_of_seconds_is_spent(compare):
    (variant,) = compare(variants={"a": {}}, budget={"seconds": 0.05}).variants
    assert variant["seconds"] >= 0.05


def test_further_lengths_are_scored_without_training_again(compare, base):
    base["model"]["max_length"] = 16
    grid = {"model.position": ["alibi", "learned"]}
    first = compare(grid=grid)
    folder = first.folder / first.variants[0]["trials"][0]["folder"]
    trained_at = (folder / "result.json").stat().st_mtime_ns
    found = compare(grid=grid, eval_lengths=[8, 32], metric="loss@32")
    alibi, learned = found.variants
    assert (folder / "result.json").stat().st_mtime_ns == trained_at
    assert alibi["mean"] == pytest.approx(tzoo.evaluate(folder, {"data.length": 32})["val/loss"])
    assert learned["mean"] is None
    assert learned["val/loss@8"]
    assert "too long" in found.paths["markdown"].read_text()


def test_variants_can_score_a_trained_model_with_a_block_swapped(compare, base, tmp_path):
    trained = tzoo.train(base, tmp_path / "trained", progress=False)
    base |= {"model": {"from": str(trained.folder)}, "train": {"steps": 0}}
    found = compare(variants={"as it is": {}, "window": WINDOW}, prompts=["7 times"])
    assert found.variants[0]["mean"] == pytest.approx(trained.metrics["val/loss"])
    assert found.variants[1]["difference"]
    assert "7 times" in found.paths["html"].read_text()


@pytest.mark.parametrize(
    ("family", "task", "data"),
    [
        ("decoder", "causal_lm", {"type": "recall", "length": 32, "val": 4}),
        ("encoder", "masked_lm", None),
        ("encoder", "classification", {"type": "nested", "length": 12, "val": 4}),
        ("seq2seq", "seq2seq", {"type": "copy", "length": 4, "val": 4}),
        ("vit", "classification", {"type": "images", "val": 0.5}),
    ],
)
def test_every_family_gets_a_report_with_samples(
    compare, base, launched, tmp_path, family, task, data
):
    if family == "vit":
        for index in range(8):
            (folder := tmp_path / "images" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), 30 * index).save(folder / f"{index}.png")
        data = data | {"train": str(tmp_path / "images"), "size": 8}
    base |= {"model": base["model"] | {"type": family}, "task": task, "data": data or base["data"]}
    found = compare(variants={"a": {}})
    assert not found.failures
    assert found.variants[0]["flops"]
    for sample in launched[0].outcome.samples or [None]:
        assert sample["expected"]
        assert sample["image" if family == "vit" else "input"]


def test_a_folder_in_use_or_holding_other_work_is_left_alone(compare, launched, tmp_path):
    with FileLock(tmp_path / "out/.lock"), pytest.raises(TzooError, match="another comparison"):
        compare(variants={"a": {}})
    (tmp_path / "out/report.md").write_text("mine")
    with pytest.raises(TzooError, match=r"would overwrite its report\.md"):
        compare(variants={"a": {}})
    assert not launched
    assert (tmp_path / "out/report.md").read_text() == "mine"


def test_a_tilde_is_the_home_folder(base, launched, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    found = tzoo.compare({"base": base, "variants": {"dense": {}}, "seeds": 1}, "~/out")
    assert found.folder == runner.report("~/out").folder == tmp_path / "home" / "out"


def test_another_experiment_in_the_same_folder_keeps_the_earlier_report(compare):
    first = compare(variants={"a": {}})
    text, trial = first.paths["json"].read_text(), first.variants[0]["trials"][0]["folder"]
    folder = compare(variants={"a": WINDOW}).folder
    assert (folder / "earlier/1/results.json").read_text() == text
    assert (folder / trial / "result.json").exists()


def test_a_preview_times_what_is_left_and_writes_nothing(compare, base, tmp_path):
    folder = compare(variants={"a": {}}).folder
    files = set(folder.rglob("*"))
    variants = {"a": {}, "b": {"train.steps": 1000}, "c": {"train.steps": 100_000}}
    found = runner.preview({"base": base, "variants": variants, "seeds": 1}, folder, jobs=1)
    a, b, c = found.runs
    assert [run["done"] for run in found.runs] == [True, False, False]
    assert a["seconds"] == 0 < b["seconds"] < c["seconds"]
    assert found.seconds == pytest.approx(runner.START_SECONDS + b["seconds"] + c["seconds"])
    assert set(folder.rglob("*")) == files
    tiny = runner.preview({"base": base, "grid": {"model.dim": [8]}, "seeds": 50}, folder, jobs=1)
    assert tiny.seconds > runner.START_SECONDS + 50 * runner.TRIAL_SECONDS
    assert Path(a["folder"]).is_dir()


def test_timings_are_flagged_if_other_programs_held_the_cores(compare, monkeypatch):
    monkeypatch.setattr("tzoo.comparison.job.seconds_queued", lambda: 0)
    assert "unreliable" not in repr(compare(variants={"a": {}}))
    monkeypatch.setattr("tzoo.comparison.job.seconds_queued", lambda: time.monotonic() / 2)
    assert "of a trial's time, so timings are unreliable" in repr(compare(variants={"a": WINDOW}))


def test_pretraining_and_fine_tuning_is_compared_with_training_from_scratch(
    compare, base, tmp_path
):
    rows = "".join(f"{n} times {n},{'even' if n % 2 == 0 else 'odd'}\n" for n in range(20))
    (tmp_path / "rows.csv").write_text("text,label\n" + rows)
    pretraining = {"task": "masked_lm", "data": base["data"]}
    base |= {"model": base["model"] | {"type": "encoder"}, "task": "classification"}
    base["data"] = {"type": "table", "train": str(tmp_path / "rows.csv"), "val": 0.2}
    found = compare(variants={"scratch": {}, "pretrained": {"stages": [pretraining, {}]}})
    scratch, pretrained = found.variants
    assert not found.failures
    assert pretrained["difference"] == pretrained["mean"] - scratch["mean"]
    assert pretrained["changes"]["stage 1: task.type"] == "masked_lm"
    assert pretrained["flops"] > scratch["flops"]
