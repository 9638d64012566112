"""Scores against the harness's own `hf` model, and intervals against their formulas."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import tzoo
from tests.tasks.benchmarks.conftest import CHOICE, write_task, write_tasks
from tzoo.tasks.benchmarks.options import Benchmark
from tzoo.tasks.benchmarks.suite import Suite


def by_the_harness(model, folder, names, shots, monkeypatch, **options):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.chdir(folder)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # takes seconds
    theirs = HFLM(str(model), batch_size=4, device="cpu", dtype="float32", **options)
    theirs.get_model_info = dict  # it would ask the hub
    manager = TaskManager(include_path=folder, include_defaults=False)
    return simple_evaluate(theirs, None, names, shots, task_manager=manager, bootstrap_iters=0)


def assert_equal_to_the_harness(ours, theirs):
    for name, samples in theirs["samples"].items():
        for record, sample in zip(ours.records[name], samples, strict=True):
            expected = [it[0] if isinstance(it, tuple) else it for (it,) in sample["resps"]]
            assert record["responses"] == pytest.approx(expected, abs=1e-3)
    expected = {
        f"{name}/{key.removesuffix(',none')}": value
        for name, result in theirs["results"].items()
        for key, value in result.items()
        if "," in key and "stderr" not in key
    }
    assert ours == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("shots", [0, 2])
def test_every_kind_of_request_equals_that_of_the_harness(run, tasks, shots, tmp_path, monkeypatch):
    gpt2 = {
        "type": "gpt2",
        "dim": 16,
        "depth": 2,
        "heads": 2,
        "max_length": 64,
        "init": {"std": 0.3},
    }
    tzoo.export(tzoo.build(run | {"model": gpt2}), folder := tmp_path / "exported")
    names = ["quizzes", *([] if shots else ["last_word", "prose", "finish"])]
    asked = [{"name": name, "path": tasks, "num_fewshot": shots} for name in names]
    ours = tzoo.evaluate(f"hf:{folder}", {"benchmarks": asked})
    assert_equal_to_the_harness(ours, by_the_harness(folder, tasks, names, shots, monkeypatch))
    assert ours.keys() == Suite([Benchmark.model_validate(it) for it in asked]).metrics().keys()
    assert ("cut" in {notice.kind for notice in ours.notices}) == bool(shots)


@pytest.mark.slow
def test_gpt2_equals_the_harness(tasks, monkeypatch):
    name, names = "openai-community/gpt2", ["quizzes", "last_word", "prose", "finish"]
    asked = [{"name": it, "path": tasks, "max_length": 32} for it in names]
    ours = tzoo.evaluate(f"hf:{name}", {"benchmarks": asked})
    theirs = by_the_harness(name, tasks, names, 0, monkeypatch, max_length=32)
    assert_equal_to_the_harness(ours, theirs)


@pytest.fixture(scope="module")
def scores(saved, tmp_path_factory):
    folder = write_tasks(tmp_path_factory.mktemp("own") / "tasks")
    metric = {"metric": "perplexity", "aggregation": "median", "higher_is_better": True}
    word = {"output_type": "loglikelihood", "doc_to_text": "question", "doc_to_target": "word"}
    write_task(folder, "median", **word, metric_list=[metric])
    return Suite([Benchmark(path=folder)]).score(tzoo.load(saved))


def variance(scores, name):
    return float(np.square(scores.influences[name].parts).sum())


def test_a_folder_runs_each_of_its_tasks_once(scores):
    assert scores.records.keys() == {"quiz", "short_quiz", "last_word", "prose", "finish", "median"}
    assert scores.intervals.keys() == scores.metrics.keys()
    assert all(low <= scores.metrics[it] <= high for it, (low, high) in scores.intervals.items())


def test_the_variance_of_a_task_and_of_a_group_is_that_of_their_means(scores):
    for metric, weights in (("acc", (12 / 17, 5 / 17)), ("acc_norm", (0.5, 0.5))):
        right = ([it[metric] for it in scores.records[task]] for task in ("quiz", "short_quiz"))
        errors = np.array([stats.sem(each) for each in right])
        assert variance(scores, f"quiz/{metric}") == pytest.approx(errors[0] ** 2) != 0
        expected = np.square(errors * weights).sum()
        assert variance(scores, f"quizzes/{metric}") == pytest.approx(expected)


def test_a_perplexity_has_the_jackknife_of_the_harness_own_figure(scores):
    from lm_eval.api.metrics import weighted_perplexity

    items = [it["byte_perplexity"] for it in scores.records["prose"]]
    without = [weighted_perplexity(items[:n] + items[n + 1 :]) for n in range(12)]
    assert variance(scores, "prose/byte_perplexity") == pytest.approx(11 * np.var(without))


def test_the_intervals_of_f1_and_mcc_stay_within_their_range(saved, tasks):
    two = {"doc_to_choice": ["a", "b"], "metric_list": [{"metric": "f1"}, {"metric": "mcc"}]}
    path = write_task(tasks, "two", **CHOICE | two)
    found = Suite([Benchmark(path=path, limit=4)]).score(tzoo.load(saved)).intervals
    for name, least in (("two/f1", 0), ("two/mcc", -1)):
        assert least <= found[name][0] < found[name][1] <= 1


def test_an_untrained_model_is_said_to_be_no_better_than_chance(scores):
    assert scores.baselines["quiz/acc"] == pytest.approx((1 / 2 + 1 / 3) / 2)
    assert [it.split for it in scores.notices if it.kind == "trivial"] == ["quizzes"]


def test_a_limit_takes_the_first_examples(saved, tasks, scores):
    found = tzoo.evaluate(saved, {"benchmarks": {"path": tasks / "quiz.yaml", "limit": 3}})
    for ours, whole in zip(found.records["quiz"], scores.records["quiz"][:3], strict=True):
        assert ours["responses"] == pytest.approx(whole["responses"], abs=1e-4)


def test_an_answer_may_be_longer_than_the_model_reads_and_draws_repeat(saved, tasks):
    settings = {"until": [], "max_gen_toks": 70, "do_sample": True, "temperature": 1.0}
    task = {"doc_to_text": "question", "doc_to_target": "word", "generation_kwargs": settings}
    asked = {"benchmarks": {"path": write_task(tasks, "long", **task, repeats=2), "limit": 1}}
    first, again = (tzoo.evaluate(saved, asked).records["long"][0]["responses"] for _ in range(2))
    assert first == again and first[0] != first[1]


def test_a_cut_context_blames_no_examples_where_there_are_none(saved, tasks):
    found = Suite([Benchmark(path=tasks / "quiz.yaml", max_length=16)]).score(tzoo.load(saved))
    (cut,) = (it for it in found.notices if it.kind == "cut")
    assert "raise max_length" in cut.text and "num_fewshot" not in cut.text


def test_text_that_the_vocabulary_lacks_is_noted(run, tasks):
    model = tzoo.build(run | {"data": run["data"] | {"tokenizer": "char"}})
    path = write_task(tasks, "foreign", **CHOICE, description="¿")
    scores = Suite([Benchmark(path=path, limit=2)]).score(model)
    assert "5 of 5 requests hold text that the vocabulary lacks" in scores.notices[-1].text
    assert model.training


def test_a_block_can_be_swapped_and_a_precision_asked_for(saved, tasks):
    def total(**overrides):
        asked = {"benchmarks": str(tasks / "prose.yaml")} | overrides
        return tzoo.evaluate(saved, asked)["prose/bits_per_byte"]

    usual, narrow = total(), total(model={"attention": {"type": "sliding_window", "window": 2}})
    rounded = total(train={"precision": "bf16-true"})
    assert usual != narrow and usual != rounded and math.isclose(usual, rounded, rel_tol=0.01)
    assert not torch.is_autocast_enabled("cpu")
