"""Benchmarks in runs, in the command and in comparisons."""

import json

import pytest
from typer.testing import CliRunner

import tzoo
from tzoo.cli.main import app
from tzoo.tasks.records import load_records
from tzoo.training import benchmarking, runner


def test_a_run_ends_with_its_benchmarks_and_gains_others_untrained(run, tasks, monkeypatch):
    out, quiz = tasks.parent / "out", {"benchmarks": [str(tasks / "quiz.yaml")]}
    result = tzoo.train(run, out, quiz, progress=False)
    records = load_records(out / "records" / "benchmarks" / "quiz.parquet").records
    assert result.metrics["quiz/acc"] == sum(it["acc"] for it in records) / 12
    assert {"val/loss", "quiz/acc"} <= result.intervals.keys() & result.baselines.keys()
    again = tzoo.evaluate(out)
    assert again.records["quiz"] == records and "val/loss" in again
    assert "quiz/acc" not in tzoo.evaluate(out, {"benchmarks": []})

    monkeypatch.setattr(runner, "on_devices", None)
    prose = {"benchmarks": [str(tasks / "prose.yaml")]}
    changed = tzoo.train(run, out, prose, progress=False)
    assert "prose/bits_per_byte" in changed.metrics and "quiz/acc" not in changed.metrics
    assert "quiz" not in {notice.split for notice in changed.notices}
    assert [it.name for it in (out / "records" / "benchmarks").iterdir()] == ["prose.parquet"]
    monkeypatch.setattr(benchmarking, "score", None)
    assert tzoo.train(out / "config.yaml", out, progress=False).metrics == changed.metrics


def test_the_command_needs_no_data_and_prints_no_progress_bar(saved, tasks, monkeypatch):
    monkeypatch.chdir(tasks.parent)
    done = CliRunner().invoke(app, ["eval", str(saved), "benchmarks=tasks/quizzes.yaml", "--json"])
    found = json.loads(done.stdout)
    low, high = found["intervals"]["quizzes/acc"]
    assert low < found["quizzes/acc"] < high
    assert "it/s" not in done.stderr and "examples/s" not in done.stderr


@pytest.mark.slow
def test_a_sharded_model_scores_as_a_whole_one(saved, tasks):
    asked = {"benchmarks": [str(tasks / "quiz.yaml"), str(tasks / "finish.yaml")]}
    whole = tzoo.evaluate(saved, asked).records
    shared = tzoo.evaluate(saved, asked | {"train": {"strategy": "fsdp", "devices": 2}}).records
    assert shared["finish"] == whole["finish"]
    for ours, expected in zip(shared["quiz"], whole["quiz"], strict=True):
        assert ours["responses"] == pytest.approx(expected["responses"], abs=1e-4)
