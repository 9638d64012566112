import json

import pytest
from typer.testing import CliRunner

from tzoo import TzooError
from tzoo.cli.main import app

EXPERIMENT = """
base:
  model: {type: decoder, dim: 16, depth: 1, heads: 2}
  task: causal_lm
  data: {type: copy, length: 8, val: 4}
  train: {steps: 4, batch_size: 4}
variants:
  "[red]dense": {}
  window: {model.attention: {type: sliding_window, window: 2}}
  explodes: {train.optimizer: {type: sgd, lr: 1e30}}
seeds: 2
"""


@pytest.fixture
def tzoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trial.yaml").write_text(EXPERIMENT)
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_compare_reports_all_trials_and_its_exit_code_tells_of_a_failure(tzoo, tmp_path):
    ran = tzoo("compare", "trial.yaml", "seeds=1")
    assert ran.exit_code == 1
    assert all(word in ran.stdout for word in ("[red]dense", "1 of 1 diverged", "report.html"))
    (tmp_path / "runs/trial/report.html").unlink()
    again = tzoo("report", "runs/trial", "metric=accuracy", "--json")
    assert json.loads(again.stdout)["metric"] == "val/accuracy"
    assert (tmp_path / "runs/trial/report.html").exists()


def test_a_dry_run_lists_the_trials_and_trains_none(tzoo, tmp_path):
    ran = tzoo("compare", "trial.yaml", "--dry-run")
    assert all(words in ran.stdout for words in ("window, seed 1", "6 of 6 are still to run"))
    assert not (tmp_path / "runs").exists()


def test_bench_takes_an_experiment_or_a_model(tzoo, monkeypatch):
    monkeypatch.setattr("tzoo.analysis.cost.timing.TIMING_SECONDS", 0)
    assert "window is faster than [red]dense" in tzoo("bench", "trial.yaml", "--lengths=8").stdout
    ran = tzoo("bench", "encoder", "dim=16", "depth=1", "--lengths", "8,16", "--json")
    assert [it["length"] for it in json.loads(ran.stdout)["measurements"]] == [8, 8, 16, 16]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "trial.yaml", "--launcher", "slrum"], "Did you mean 'slurm'"),
        (["compare", "trial.yaml", "--jobs", "0"], "at least 1"),
        (["compare", "trial.yaml", "--out", "trial.yaml"], "is a file"),
        (["compare", "quickstrat"], "Did you mean 'quickstart'"),
        (["bench", "decoder", "--lengths", "1k"], "whole numbers"),
    ],
)
def test_a_wrong_argument_gets_one_message(tzoo, arguments, message):
    with pytest.raises(TzooError, match=message):
        tzoo(*arguments)
