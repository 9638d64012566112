"""A weight average is what is validated, chosen, saved and resumed."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, WeightAveraging

import tzoo
from tests.training.processes import on_ranks
from tests.training.runs import (
    After,
    assert_same_run,
    log,
    scores,
    terminate,
    tiny,
    train,
    train_until,
    weights,
)
from tzoo.core.errors import TzooError

SGD = {"optimizer": "sgd", "steps": 14, "eval_every": 3}
LIGHTNINGS = {"type": "EMAWeightAveraging", "decay": 0.8}


class Trajectory(Callback):
    def __init__(self):
        self.states = []

    def on_train_batch_end(self, trainer, module, *_):
        self.states.append({k: v.double() for k, v in module.model.state_dict().items()})


def averaged(states, decays):
    average = states[0]
    for state, decay in zip(states[1:], decays, strict=False):
        average = {name: decay * average[name] + (1 - decay) * state[name] for name in state}
    return average


@pytest.fixture(scope="module")
def plain(data, tmp_path_factory):
    folder = train(tiny(data, **SGD), tmp_path_factory.mktemp("plain"), seen := Trajectory()).folder
    return folder, seen.states


@pytest.mark.parametrize(
    ("changes", "first", "decay"),
    [
        ({"ema": 0.4}, 0, lambda n: min(0.4, n / (n + 9))),
        ({"ema": 0.999, "accumulate": 2}, 0, lambda n: n / (n + 9)),
        ({"callbacks": LIGHTNINGS}, 0, lambda n: 0.8),
        ({"callbacks": LIGHTNINGS | {"update_starting_at_step": 7}}, 7, lambda n: 0.8),
        ({"callbacks": "WeightAveraging"}, 0, lambda n: n / (n + 1)),
    ],
)
def test_the_average_follows_its_formula_and_is_what_is_scored(
    changes, first, decay, plain, data, tmp_path
):
    run, (raw, states) = tiny(data, **SGD, **changes), plain
    result, rows = train(run, tmp_path / "a"), log(tmp_path / "a")
    expected = averaged(states[first:], map(decay, range(1, 14)))
    torch.testing.assert_close(
        weights(result.folder), expected, check_dtype=False, rtol=0, atol=2e-6
    )
    assert [r["train/loss"] for r in rows] == pytest.approx([r["train/loss"] for r in log(raw)])
    assert rows[-1]["val/loss"] == result.metrics["val/loss"] != log(raw)[-1]["val/loss"]
    assert tzoo.evaluate(result.folder) == pytest.approx(scores(result.metrics))
    if first:  # until the average begins, the weights themselves are validated
        assert rows[2]["val/loss"] == log(raw)[2]["val/loss"]
    train_until(3, run, tmp_path / "b")
    train_until(10, run, tmp_path / "b")
    assert_same_run(train(run, tmp_path / "b").folder, result.folder)


def test_a_short_run_is_not_dragged_to_its_start(data, tmp_path):
    raw, average = (
        train(tiny(data, steps=40, optimizer__lr=0.01, ema=ema), tmp_path / str(ema)).metrics
        for ema in (None, 0.999)
    )
    assert average["val/loss"] == pytest.approx(raw["val/loss"], abs=0.05)


def test_the_best_average_is_kept_with_lora_merged(data, tmp_path):
    overfit = {"steps": 40, "optimizer__lr": 1.0, "schedule": "constant", "eval_every": 2}
    run = tiny(data, **overfit, ema=0.9, lora=True, keep_best=True)
    metrics = train(run, tmp_path).metrics
    best = min((row for row in log(tmp_path) if "val/loss" in row), key=lambda row: row["val/loss"])
    assert metrics["train/best_step"] == best["step"] < 40
    assert tzoo.evaluate(tmp_path)["val/loss"] == pytest.approx(best["val/loss"], rel=1e-5)


def test_an_object_from_python_resumes_and_may_be_left_out_later(data, tmp_path, plain):
    run, callback = tiny(data, **SGD), WeightAveraging()
    train(run, tmp_path / "whole", callback)
    for name, again in {"again": [callback], "without": []}.items():
        with pytest.raises(SystemExit):
            train(run, tmp_path / name, callback, After(5, terminate))
        train(run, tmp_path / name, *again)
    assert_same_run(tmp_path / "again", tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "without"), weights(plain[0]), rtol=0, atol=0)


def test_a_model_checkpoint_holds_the_average(data, tmp_path):
    saver = ModelCheckpoint(filename="last", every_n_train_steps=14)
    train(tiny(data, **SGD, ema=0.9), tmp_path, saver)
    state = torch.load(tmp_path / "checkpoints" / "last.ckpt", weights_only=True)["state_dict"]
    assert all(torch.equal(state[f"model.{k}"], v) for k, v in weights(tmp_path).items())


CASES = {
    "ema": {"ema": 0.9, "model__dim": 14, "model__position": "learned", "task": "classification"},
    "lora": {"callbacks": LIGHTNINGS, "lora": {"rank": 3}},
    "bf16": {"ema": 0.9, "precision": "bf16-true"},
}


def whole_and_resumed(run, folder):
    train(run, folder / "whole")
    for name in ("resumed", "moved"):
        train_until(5, run, folder / name)
    train(run, folder / "resumed")


@pytest.mark.parametrize(
    ("strategy", "case"),
    [
        ("fsdp", "ema"),
        ("ddp", "lora"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("ddp", "ema"), ("fsdp", "lora"), ("ddp", "bf16"), ("fsdp", "bf16")]
        ),
    ],
)
def test_devices_change_no_average(strategy, case, data, tmp_path):
    run = tiny(data, **SGD | CASES[case])
    on_ranks(2, whole_and_resumed, tiny(data, **SGD | CASES[case], strategy=strategy), tmp_path)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    alone, tolerance = train(run, tmp_path / "alone").folder, 0.02 if case == "bf16" else 1e-5
    for out in (tmp_path / "whole", train(run, tmp_path / "moved").folder):
        torch.testing.assert_close(weights(out), weights(alone), rtol=0, atol=tolerance)


def test_a_run_has_one_average_which_goes_by_steps(data, tmp_path):
    with pytest.raises(TzooError, match="has a weight average already"):
        train(tiny(data, ema=0.9), tmp_path, EMAWeightAveraging())
    with pytest.raises(TzooError, match="goes by epochs"):
        train(tiny(data), tmp_path, EMAWeightAveraging(update_starting_at_epoch=2))
