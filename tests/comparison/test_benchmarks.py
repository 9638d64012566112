"""A benchmark as the metric of a comparison."""

import pytest

import tzoo
from tzoo.comparison.trials import read_influences
from tzoo.training import runner

pytest.importorskip("lm_eval")

from tests.tasks.benchmarks.conftest import write_tasks
from tzoo.comparison.report import tables

VARIANTS = {"plain": {}, "wide": {"model.dim": 32, "data.val": 0.1}}


@pytest.fixture
def experiment(base):
    base["data"]["tokenizer"] = "byte"
    return {"base": base, "variants": VARIANTS, "seeds": 2}


def test_finished_trials_gain_a_benchmark_and_are_judged_by_it(
    experiment, launched, tmp_path, monkeypatch
):
    out, tasks = tmp_path / "out", write_tasks(tmp_path / "tasks")
    tzoo.compare(experiment, out)
    monkeypatch.setattr(runner, "train", None)
    experiment["base"]["benchmarks"] = [{"path": tasks / "quizzes.yaml"}]
    results = tzoo.compare(experiment | {"metric": "quizzes/acc"}, out).results
    plain, wide = results.rows
    assert results.metric == "quizzes/acc" and wide.verdict and not wide.obstacle
    trial = plain.trials[0]
    right = [it["acc"] for task in ("quiz", "short_quiz") for it in results.records(trial, task)]
    assert plain.scores[trial.seed] == pytest.approx(sum(right) / 17)
    assert len(read_influences(out / trial.folder)["quizzes/acc"].parts) == 17
    assert "quizzes acc" in (out / "report.html").read_text()
    means = [f"{sum(row.values('quiz/acc_norm')) / 2:.4g}" for row in results.rows]
    assert ["quiz/acc_norm", *means] in tables.benchmarks_table(results).texts()
    for name in ("report.html", "report.md", "results.tex"):
        assert "quiz/acc" in (out / name).read_text()
    launched.clear()
    tzoo.compare(experiment | {"metric": "quizzes/acc"}, out)
    assert not launched


def test_tuning_never_sees_a_benchmark(experiment, launched, tmp_path):
    experiment["base"]["benchmarks"] = [{"path": write_tasks(tmp_path / "tasks") / "prose.yaml"}]
    experiment |= {"metric": "prose/bits_per_byte", "seeds": 1, "widen": 0}
    experiment |= {"variants": {"plain": {}}, "tune": {"train.optimizer.lr": [1e-3, 1e-2]}}
    results = tzoo.compare(experiment, tmp_path / "out").results
    assert results.plan.tuned_by == "loss" and not results.measure.higher_is_better
    scored = ["prose/bits_per_byte" in job.outcome.metrics for job in launched]
    assert scored == [False, False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": "quiz/ac"}, "Did you mean 'quiz/acc'"),
        ({"variants": {"a": {}, "b": {"benchmarks": []}}}, "scored on the same"),
    ],
)
def test_a_faulty_experiment_trains_nothing(experiment, launched, tmp_path, changes, message):
    experiment["base"]["benchmarks"] = [{"path": write_tasks(tmp_path / "tasks") / "quiz.yaml"}]
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.compare(experiment | changes, tmp_path / "out")
    assert not launched
