"""One run on one device: its folder, its budgets and its choices."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

import tzoo
from tests.training.runs import TASKS, log, scores, tiny, train, train_until, weights
from tzoo.core.errors import TzooError
from tzoo.training import choices
from tzoo.training.config import read_run
from tzoo.training.scoring import Scorer
from tzoo.training.setup import prepare

CPU = torch.device("cpu")


def test_a_run_learns_and_its_folder_explains_it(data, tmp_path, capsys):
    result = tzoo.train(tiny(data, steps=40, eval_every=20, optimizer__lr=0.01), tmp_path)
    rows, stored = log(tmp_path), json.loads((tmp_path / "result.json").read_text())
    assert [row["step"] for row in rows if "val/loss" in row] == [20, 40]
    assert result.metrics["val/loss"] == rows[-1]["val/loss"] < rows[0]["train/loss"] - 0.5
    assert result.metrics["train/tokens"] == rows[-1]["tokens"] <= 40 * 7 * 18
    assert result.metrics["train/tokens_per_second"] == pytest.approx(
        (rows[-1]["tokens"] - rows[0]["tokens"]) / (rows[-1]["seconds"] - rows[0]["seconds"])
    )
    assert stored["metrics"] == result.metrics and "test/loss" in result.metrics
    assert stored["parameters"] == sum(p.numel() for p in result.model.parameters())
    assert stored["choices"] == {
        "precision": "32-true",
        "compile": False,
        "kernel": "dense",
        "lr": 0.01,
        "length": 18,
    }
    assert stored["versions"]["torch"] and stored["data"]["fingerprint"]
    assert read_run(tmp_path / "config.yaml").model == result.model.options
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("step 20/40", "loss", "tokens/s", "left", "val/loss"))


def test_training_leaves_the_callers_random_state_alone(data, tmp_path):
    before = torch.get_rng_state(), np.random.get_state()[1].tolist()
    train(tiny(data, model__dropout=0.1, steps=2), tmp_path)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert np.random.get_state()[1].tolist() == before[1]


def test_budgets(data, tmp_path):
    assert (
        train(tiny(data, "classification", epochs=2), tmp_path / "e").metrics["train/steps"] == 12
    )
    for unit, amount in {"tokens": 900, "seconds": 0.3}.items():
        schedule = {"type": "linear", "warmup": 0}
        train(tiny(data, "classification", schedule=schedule, **{unit: amount}), tmp_path / unit)
        *_, before, last = rows = log(tmp_path / unit)
        assert before[unit] < amount <= last[unit]
        assert last["lr"] < rows[0]["lr"]


def test_zero_steps_evaluate_the_initial_model(data, tmp_path):
    run = tiny(data, steps=0)
    result, initial = train(run, tmp_path), prepare(run).build_model()
    torch.testing.assert_close(result.model.state_dict(), initial.state_dict(), rtol=0, atol=0)
    assert result.metrics["train/steps"] == 0 and result.metrics["val/loss"] > 2


class Batches(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, micro_batch, index):
        self.seen.append({key: value.tolist() for key, value in micro_batch.batch.items()})


def test_the_seed_alone_fixes_order_and_masking(data, tmp_path):
    def batches(name, **changes):
        train(tiny(data, "masked_lm", steps=3, **changes), tmp_path / name, spy := Batches())
        return spy.seen

    assert batches("a") == batches("b", model__depth=1, model__dropout=0.3) != batches("c", seed=1)


OVERFIT = {"steps": 200, "optimizer__lr": 0.2, "schedule": "constant", "eval_every": 2}


@pytest.mark.parametrize("monitor", ["loss", "accuracy"])
def test_the_best_weights_are_kept_and_patience_ends_the_run(monitor, data, tmp_path):
    run = tiny(data, **OVERFIT, early_stopping=2, monitor=monitor, checkpoint_every=1)
    metrics, name = train(run, tmp_path).metrics, f"val/{monitor}"
    validated = [row for row in log(tmp_path) if name in row]
    best = (min if monitor == "loss" else max)(validated, key=lambda row: row[name])
    assert metrics["train/best_step"] == best["step"] == metrics["train/steps"] - 4
    assert metrics[name] == best[name]
    assert tzoo.evaluate(tmp_path) == pytest.approx(scores(metrics))


def test_the_best_checkpoint_can_be_chosen_by_bleu(data, tmp_path):
    metrics = train(tiny(data, "seq2seq", keep_best=True, eval_every=4), tmp_path).metrics
    assert metrics["val/bleu"] == max(row["val/bleu"] for row in log(tmp_path)[3::4])
    assert "nrefs:1" in json.loads((tmp_path / "result.json").read_text())["signatures"]["bleu"]


def test_held_out_data_shapes_nothing_that_is_fitted(data, tmp_path):
    other = {f"data__{split}": str(tmp_path / f"{split}.jsonl") for split in ("val", "test")}
    for split in ("val", "test"):
        (tmp_path / f"{split}.jsonl").write_text('{"text": "ZZZ ünseen", "label": "no"}\n')
    first = train(tiny(data, "classification"), tmp_path / "a")
    second = train(tiny(data, "classification", **other), tmp_path / "b")
    assert first.model.tokenizer.fingerprint == second.model.tokenizer.fingerprint
    torch.testing.assert_close(weights(first.folder), weights(second.folder), rtol=0, atol=0)
    splits = [
        prepare(tiny(data, "images", data__val=str(data / s), data__test=None))
        for s in ("val", "test")
    ]
    assert splits[0].data.preprocess == splits[1].data.preprocess


def test_tensorboard_and_callbacks_continue_across_a_resume(data, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    stopper = {"type": "EarlyStopping", "monitor": "val/loss", "min_delta": 10, "patience": 2}
    run = tiny(data, loggers="tensorboard", callbacks=[stopper], eval_every=2)
    train_until(5, run, tmp_path)
    assert train(run, tmp_path).metrics["train/steps"] == 6
    curve = events.EventAccumulator(str(tmp_path / "logs" / "tensorboard")).Reload()
    assert [point.step for point in curve.Scalars("train/loss")] == list(range(6))
    expected = [row["train/loss"] for row in log(tmp_path)]
    assert [point.value for point in curve.Scalars("train/loss")] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 3, "epochs": 1}, "train.epochs: 'steps' is set too"),
        ({"batch_size": 1, "devices": 2}, "train.batch_size: a batch of 1 cannot be split"),
        ({"keep_best": True, "monitor": "los"}, "train.monitor: .* Did you mean 'loss'"),
        ({"lr": 0.1}, "train.lr: .* Write train.optimizer.lr"),
        ({"freeze": True}, "train.freeze: expected a number of layers"),
        ({"batch_size": 10**13}, "a batch this large cannot fit"),
        ({"monitor": "loss"}, "train.monitor: nothing watches it"),
        ({"keep_best": True, "data__val": None}, "test data never chooses a checkpoint"),
        ({"model__type": "encoder"}, "task: causal_lm trains a model of type decoder"),
        ({"precision": "16-mixed"}, "16-mixed needs a GPU"),
        ({"precision": "half"}, "train.precision: expected"),
        ({"loggers": "tensorbord"}, "Did you mean 'tensorboard'"),
        ({"callbacks": "os.system"}, "Lightning has none named 'os.system'"),
        ({"callbacks": {"type": "Timer", "hours": 1}}, "cannot make 'Timer'"),
    ],
)
def test_a_fault_is_named_and_the_mended_run_takes_the_folder(changes, message, data, tmp_path):
    with pytest.raises(TzooError, match=message):
        train(tiny(data, **changes), tmp_path)
    train(tiny(data, steps=1), tmp_path)


@pytest.mark.parametrize("task", TASKS)
def test_a_resolved_run_reads_back_as_itself(task, data):
    run = prepare(tiny(data, task, optimizer="muon", lora=True, freeze=1)).run
    assert read_run(json.loads(json.dumps(run.dump()))) == run


def test_precision_and_compilation_suit_the_device_and_the_work(data, monkeypatch):
    def chosen(device=CPU, **changes):
        return choices.choose(prepare(tiny(data, precision="auto", **changes)), device)

    for fast, precision in {True: "bf16-mixed", False: "32-true"}.items():
        monkeypatch.setattr(choices, "has_fast_bf16", lambda _, fast=fast: fast)
        assert chosen().precision == precision
        assert chosen(steps=0).precision == "32-true"
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(choices.compiling, "find_spec", bool)  # as if Triton were there
    monkeypatch.setattr(choices, "has_fast_fp16", lambda _: False)
    gpu = torch.device("cuda")
    assert [chosen(gpu, steps=steps).compile for steps in (100, 10**6)] == [False, True]
    assert not chosen(steps=10**6).compile
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not chosen(gpu, steps=10**6).compile
    with pytest.raises(TzooError, match=r"C\+\+ compiler"):
        chosen(compile=True)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_runs_checkpoint_resumes_uncompiled(backend, data, tmp_path):
    torch.compiler.reset()
    sgd = {"optimizer": "sgd", "data__documents": None, "model__depth": 1}
    with torch.compiler.set_stance("default", force_backend=backend):
        train_until(4, tiny(data, **sgd, compile=True), tmp_path / "a")
    train(tiny(data, **sgd, compile=False), tmp_path / "a")
    whole = train(tiny(data, **sgd), tmp_path / "b").folder
    torch.testing.assert_close(weights(tmp_path / "a"), weights(whole), rtol=0, atol=1e-5)


def test_evaluation_does_not_import_lightning():
    script = "import sys, tzoo.training.evaluation; assert 'lightning' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_warm_up_that_the_clock_cannot_finish_is_refused_early(data, tmp_path):
    with pytest.raises(TzooError, match="1,000,000 steps of warm-up outlast"):
        train(tiny(data, seconds=2, schedule__warmup=10**6), tmp_path)
    assert log(tmp_path)[-1]["seconds"] < 2


@pytest.mark.parametrize(("changes", "passes"), [({}, 1), ({"lora": True}, 2)])
def test_the_last_validation_is_reused_if_it_is_of_the_saved_weights(
    changes, passes, data, tmp_path, monkeypatch
):
    scored, finish = [], Scorer.scores
    monkeypatch.setattr(Scorer, "scores", lambda it: scored.append(it.split) or finish(it))
    metrics = train(tiny(data, eval_every=8, **changes), tmp_path).metrics
    assert scored == ["val"] * passes + ["test"]
    assert tzoo.evaluate(tmp_path) == scores(metrics)
