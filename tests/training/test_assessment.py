"""Every score comes with its interval, the trivial baseline, and what else a reader must know."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.dummy import DummyClassifier
from sklearn.metrics import accuracy_score, f1_score, log_loss
from torch.nn import functional as F

import tzoo
from tests.training.runs import TASKS, scores, tiny, train
from tzoo.tasks.token_prediction import token_records
from tzoo.training.config import read_run
from tzoo.training.setup import prepare

ENCODER = {"type": "encoder", "dim": 16, "depth": 1, "heads": 2}


def run_on(rows, val, task="classification", model=ENCODER, **settings):
    data = {"type": "table", "train": rows, "val": val, "tokenizer": "char"}
    return {
        "model": model,
        "task": task,
        "data": data,
        "train": {"precision": "32-true", **settings},
    }


def kinds(found):
    return [(notice.kind, notice.split) for notice in found.notices]


@pytest.mark.parametrize("task", TASKS)
def test_train_and_eval_give_the_same_figures_and_notices(data, tmp_path, task):
    result = train(tiny(data, task, steps=2), tmp_path)
    found = tzoo.evaluate(tmp_path)
    assert result.intervals.keys() == result.baselines.keys() == scores(result.metrics).keys()
    assert found.baselines == pytest.approx(result.baselines)
    assert kinds(found) == kinds(result)
    for name, (low, high) in result.intervals.items():
        assert low <= result.metrics[name] + 1e-9 and result.metrics[name] <= high + 1e-9
        assert found.intervals[name] == pytest.approx((low, high), abs=1e-4)


def test_a_model_that_finds_no_fraud_is_called_so(tmp_path, caplog):
    rows = [(f"payment {n}", "fraud" if n % 50 == 0 else "fine") for n in range(600)]
    result = tzoo.train(run_on(rows[:500], rows[500:], steps=30), tmp_path, progress=False)
    truth = [label for _, label in rows[500:]]
    dummy = DummyClassifier().fit(truth, truth)
    assert result.metrics["val/accuracy"] == 0.98
    assert result.baselines == pytest.approx(
        {
            "val/accuracy": accuracy_score(truth, dummy.predict(truth)),
            "val/macro_f1": f1_score(truth, dummy.predict(truth), average="macro"),
            "val/loss": log_loss(truth, dummy.predict_proba(truth)),
        }
    )
    assert "gives one answer, 'fine', to every example" in caplog.text
    assert json.loads((tmp_path / "result.json").read_text())["notices"][-1]["kind"] == "trivial"


def test_a_model_that_has_learnt_gets_no_notice(tmp_path):
    rows = [(f"{word} {n}", word) for n in range(60) for word in ("good", "bad")]
    run = run_on(rows[:80], rows[80:], steps=40, optimizer={"lr": 0.01})
    result = tzoo.train(run, tmp_path, progress=False)
    assert (result.metrics["val/accuracy"], result.notices) == (1, [])


def test_a_language_model_is_held_against_the_frequencies_of_tokens(data, tmp_path):
    run = tiny(data, steps=1, optimizer__lr=1e-9)
    result, setup = train(run, tmp_path), prepare(run)

    def targets(split):
        rows = np.arange(len(setup.data.splits[split]))
        return [
            it for it in setup.batch(split, rows, rows)["targets"].flatten().tolist() if it >= 0
        ]

    seen = Counter(targets("train"))
    total = seen.total() + setup.data.tokenizer.vocab_size / 2
    losses = [-math.log((seen[token] + 0.5) / total) for token in targets("val")]
    assert result.baselines["val/loss"] == pytest.approx(np.mean(losses))
    assert "no better than guessing tokens by their frequency" in str(result.notices[-1])


def test_the_loss_by_position_is_that_of_the_tokens_at_each_place(data, tmp_path):
    run = tiny(data, steps=2, data__documents=None, data__length=8)
    result, setup = train(run, tmp_path), prepare(run)
    rows = np.arange(len(setup.data.splits["val"]))
    batch = setup.batch("val", rows, rows)
    with torch.no_grad():
        logits = result.model(batch["input_ids"])
    losses = F.cross_entropy(logits.mT, batch["targets"], reduction="none")
    places = [[0], [1], [2], [3], [4, 5], [6, 7]]
    expected = [losses[:, at][batch["targets"][:, at] >= 0].mean().item() for at in places]
    curve = result.by_position["val"]
    assert curve["loss"] == pytest.approx(expected, rel=1e-5)
    assert curve["position"][:4] == [1, 2, 3, 4]


def test_a_target_that_cannot_be_written_is_never_right(tmp_path):
    model = {"type": "seq2seq", "dim": 16, "depth": 1, "heads": 2}
    task = {"type": "seq2seq", "metrics": ["accuracy"]}
    setup = prepare(read_run(run_on([("a", "b")], [("c", "{}")], task, model)))
    model, rows = setup.build_model().eval(), np.arange(1)
    batch = setup.batch("val", rows, rows)
    assert batch["targets"].tolist() == [
        [*[model.tokenizer.unknown_id] * 2, model.tokenizer.end_id]
    ]
    (record,) = token_records(model, batch, torch.zeros(1, 3), batch["targets"])
    assert (record["correct"], record["count"]) == (1, 3)


def test_large_regression_targets_give_the_true_error(tmp_path):
    rows = [(f"event {n}", 1_700_000_000 + n) for n in range(60)]
    result = tzoo.train(run_on(rows[::2], rows[1::2], "regression", steps=3), tmp_path)
    values = [
        each["value"] for each in tzoo.predict(result.model, [text for text, _ in rows[1::2]])
    ]
    errors = np.array(values) - [value for _, value in rows[1::2]]
    assert result.metrics["val/rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert result.metrics["val/rmse"] == pytest.approx(np.std(range(1, 60, 2)), rel=0.1)
    assert result.baselines["val/rmse"] == pytest.approx(np.std(range(1, 60, 2)))
