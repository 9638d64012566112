"""A stored result is reused only while all that it rests on is unchanged."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import tzoo
from tests.training.runs import log, scores, tiny, train
from tzoo.training import record
from tzoo.training.config import read_run
from tzoo.training.record import RunRecord
from tzoo.training.setup import prepare

BLOCK = """
from tzoo.blocks.patterns.base import Pattern

class Near(Pattern):
    def allows(self, q, k, causal):
        return (q.position - k.position).abs() <= 3
"""


@pytest.fixture
def project(data, tmp_path):
    folder = tmp_path / "project"
    shutil.copytree(data, folder / "data")
    return folder


def further(run, start, **overrides):
    return read_run(run.dump() | {"model": {"from": str(start)}}, overrides)


def retrain(run, out):
    shutil.rmtree(out)
    train(read_run(run, {"train.seed": 1}), out)


def test_a_retrained_starting_model_is_refused_by_name(data, tmp_path):
    first = tiny(data, steps=2)
    train(first, tmp_path / "first")
    train(further(first, tmp_path / "first"), tmp_path / "second")
    retrain(first, tmp_path / "first")
    with pytest.raises(tzoo.TzooError, match=r"model\.from: .* has been changed"):
        train(further(first, tmp_path / "first"), tmp_path / "second")


def test_a_retrained_teacher_is_refused_by_name(data, tmp_path):
    teacher = tiny(data, steps=2)
    train(teacher, tmp_path / "teacher")
    task = {"type": "distillation", "task": "causal_lm", "teacher": str(tmp_path / "teacher")}
    student = read_run(teacher.dump() | {"task": task})
    train(student, tmp_path / "student")
    retrain(teacher, tmp_path / "teacher")
    with pytest.raises(tzoo.TzooError, match=r"task\.teacher: .* has been changed"):
        train(student, tmp_path / "student")


def test_an_edited_block_is_refused_in_training_and_noted_in_evaluation(data, tmp_path):
    (tmp_path / "near.py").write_text(BLOCK)
    (tmp_path / "registry.yaml").write_text("attention: {near: {target: 'near:Near'}}")
    tzoo.add_registry(tmp_path / "registry.yaml")
    run = tiny(data, steps=2, model__attention="near")
    train(run, tmp_path / "run")
    assert not [it for it in tzoo.evaluate(tmp_path / "run").notices if it.kind == "changed"]
    (tmp_path / "near.py").write_text(BLOCK.replace("<= 3", "<= 4"))
    with pytest.raises(tzoo.TzooError, match=r"near\.py has been edited"):
        train(run, tmp_path / "run")
    assert "near.py has been edited" in str(tzoo.evaluate(tmp_path / "run").notices[0])


def test_tzoos_own_code_counts_within_a_release_and_always_in_the_key(data, monkeypatch):
    setup = prepare(tiny(data))
    before = RunRecord.of(setup)
    monkeypatch.setattr(record, "_library_hash", lambda: "edited")
    after = RunRecord.of(setup)
    assert before.changes(after) == ["tzoo's own code has been edited"]
    assert before.changes(replace(after, release="99")) == []
    assert before.key != after.key


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        ({"seed": 1}, False),
        ({"accumulate": 2, "workers": 1, "eval_every": 3}, False),
        ({"callbacks": ["LearningRateMonitor"]}, False),
        ({"callbacks": ["EMAWeightAveraging"]}, True),
        ({"clip": 0.5}, True),
        ({"data__length": 9}, True),
    ],
)
def test_the_key_covers_what_decides_the_result_but_for_the_seed(data, change, counts):
    keys = [RunRecord.of(prepare(tiny(data, **each))).key for each in ({}, change)]
    assert (keys[0] != keys[1]) == counts


def test_a_moved_project_resumes_and_evaluates(project):
    first = tiny(project / "data", "classification", steps=2)
    train(first, project / "runs/first")
    result = train(further(first, project / "runs/first"), project / "runs/second")
    moved = project.rename(project.with_name("moved"))
    again = further(tiny(moved / "data", "classification", steps=2), moved / "runs/first")
    assert train(again, moved / "runs/second").metrics == result.metrics
    found = tzoo.evaluate(moved / "runs/second")
    assert found == pytest.approx(scores(result.metrics))
    assert found.notices == result.notices


def test_a_copied_project_evaluates_on_the_files_that_are_as_they_were(project):
    result = train(tiny(project / "data", steps=2), project / "run")
    copy = Path(shutil.copytree(project, project.with_name("copy")))
    (project / "data/val.txt").write_text("a bee\ncat dig\n")
    assert tzoo.evaluate(copy / "run") == pytest.approx(scores(result.metrics))
    changed = tzoo.evaluate(project / "run")
    assert changed["val/loss"] != result.metrics["val/loss"]
    assert "the data has changed, in its val split" in str(changed.notices[0])


def test_a_result_is_not_given_for_a_model_that_was_replaced(data, tmp_path):
    run = tiny(data, steps=2)
    result = train(run, tmp_path / "a")
    train(tiny(data, steps=3), tmp_path / "b")
    shutil.copy(tmp_path / "b/model/model.safetensors", tmp_path / "a/model")
    with pytest.raises(tzoo.TzooError, match="no longer the model"):
        train(run, tmp_path / "a")
    shutil.rmtree(tmp_path / "a/model")
    (tmp_path / "a/result.json").unlink()
    assert scores(train(run, tmp_path / "a").metrics) == pytest.approx(scores(result.metrics))


@pytest.mark.parametrize("content", [{"name": "theirs"}, {"format": 1}, [1]])
def test_another_programs_files_are_left_alone(data, tmp_path, content):
    theirs = {"run.json": json.dumps(content), "config.yaml": "a: 1\n"}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(tzoo.TzooError, match="no run folder"):
        train(tiny(data), tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == theirs


def test_each_further_run_on_the_same_data_gets_new_batches(data, tmp_path):
    run, orders = tiny(data, "classification", steps=2), set()
    for name in "abc":
        orders.add(tuple(prepare(run).batches[0][0]))
        train(run, tmp_path / name)
        run = further(run, tmp_path / name)
    assert len(orders) == 3
    assert len(log(tmp_path / "c")) == 2
