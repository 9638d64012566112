"""Devices and accumulation change speed and memory, and never the answer."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.training.processes import on_ranks
from tests.training.runs import TASKS, FirstGradients, log, scores, tiny, train, weights
from tzoo import add_registry
from tzoo.core import registry
from tzoo.core.errors import TzooError
from tzoo.training.evaluation import evaluate
from tzoo.training.setup import prepare

SGD = {"steps": 20, "optimizer": {"type": "sgd", "lr": 0.02}, "eval_batch_size": 3}
SGD |= {"eval_every": 10}
CASES = {task: {"task": task} for task in TASKS} | {
    "regression": {"task": "regression", "model__init": "xavier"},  # or estimates barely differ
    "class_weights": {"task": "token_classification", "task__class_weights": "balanced"},
    "experts": {"model__feedforward": {"type": "moe", "experts": 3}},
    "experts_by_bias": {"model__feedforward": {"type": "moe", "balance": 0, "bias_rate": 0.01}},
    "token_budget": {"task": "classification", "batch_tokens": 40},  # some batches hold one row
    "lora_recomputed": {"lora": {"rank": 3}, "activation_checkpointing": True},
}


def outcome(data, out, case, **changes):
    gradients = FirstGradients()
    result = train(tiny(data, **SGD | CASES[case] | changes), out, gradients)
    curve = [[row["tokens"], row["train/loss"], row["train/grad_norm"]] for row in log(out)]
    return gradients.found, weights(out), torch.tensor(curve), scores(result.metrics)


def assert_alike(found, expected):
    assert max(gradient.abs().max() for gradient in expected[0].values()) > 1e-3
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=1e-5)  # some exceed 20
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=1e-5)
    torch.testing.assert_close(found[2], expected[2], rtol=1e-4, atol=1e-5)
    assert found[3] == pytest.approx(expected[3], rel=1e-4, abs=1e-4)


def every_case(data, folder, strategy):
    return {case: outcome(data, folder / case, case, strategy=strategy) for case in CASES}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("one_device")


@pytest.fixture(scope="module")
def one_device(data, folder):
    return every_case(data, folder, "ddp")


@pytest.fixture(scope="module", params=["ddp", "fsdp"])
def two_devices(request, data, tmp_path_factory):
    return on_ranks(2, every_case, data, tmp_path_factory.mktemp("two"), request.param)


def test_every_built_in_task_is_covered():
    built_in = {name for name, entry in registry.entries("task").items() if entry.built_in}
    assert built_in - {*TASKS} <= {"distillation", "contrastive", "summarization"}  # tested apart


def test_one_device_equals_a_plain_loop(data, one_device):
    setup = prepare(tiny(data, **SGD))
    model = setup.build_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for step in range(20):
        batch = setup.batch("train", *setup.batches[step])
        targets = batch.pop("targets")
        optimizer.zero_grad()
        F.cross_entropy(model(**batch).mT, targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 0.02 * setup.run.train.schedule.factor(step, 20)
        optimizer.step()
    trained = one_device["causal_lm"][1]
    expected = {name: model.state_dict()[name] for name in trained}
    torch.testing.assert_close(trained, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_two_devices_equal_one(case, one_device, two_devices):
    assert_alike(two_devices[case], one_device[case])


@pytest.mark.parametrize("case", [c for c in CASES if c != "experts"])
def test_accumulation_equals_one_pass(case, data, tmp_path, one_device):
    assert_alike(outcome(data, tmp_path, case, accumulate=3), one_device[case])


def accumulating(data, folder):
    return [
        outcome(data, folder / strategy, "causal_lm", strategy=strategy, accumulate=3)
        for strategy in ("ddp", "fsdp")
    ]


def test_three_accumulating_devices_with_fewer_rows_than_passes(data, tmp_path, one_device):
    for found in on_ranks(3, accumulating, data, tmp_path):
        assert_alike(found, one_device["causal_lm"])


def test_recomputed_blocks_equal_stored_ones_with_dropout_and_experts(data, tmp_path):
    found, expected = (
        outcome(
            data, tmp_path / str(on), "experts", model__dropout=0.2, activation_checkpointing=on
        )
        for on in (True, False)
    )
    assert_alike(found, expected)


def test_recomputed_blocks_see_their_own_layer_and_what_earlier_ones_left(data, tmp_path):
    add_registry(Path(__file__).parents[1] / "blocks" / "outside" / "registry.yaml")
    parts = {
        "model__attention": ["dense", "cacheless", "dense"],
        "model__modifiers": "first_values",
    }
    found, expected = (
        outcome(
            data,
            tmp_path / str(on),
            "causal_lm",
            **parts,
            model__depth=4,
            activation_checkpointing=on,
        )
        for on in (True, False)
    )
    assert_alike(found, expected)


def test_a_loss_that_couples_the_batch_refuses_accumulation(data):
    with pytest.raises(TzooError, match=r"train\.accumulate: .* whole batch"):
        tiny(data, **CASES["experts"], accumulate=2)


def evaluate_all(folder):
    return {task: evaluate(folder / task, {"train.accelerator": "cpu"}) for task in TASKS}


@pytest.mark.parametrize("count", [2, 3])
def test_evaluation_counts_every_example_once(count, folder, one_device):
    alone = evaluate_all(folder)
    assert {"val/bleu", "val/chrf", "test/bleu"} <= alone["seq2seq"].keys()
    for task, shared in on_ranks(count, evaluate_all, folder).items():
        assert shared == pytest.approx(alone[task], rel=1e-6)
        assert shared == pytest.approx(one_device[task][3], rel=1e-6)


def test_a_batch_smaller_than_the_job_is_refused(data, tmp_path):
    with pytest.raises(TzooError, match="a batch of 1 cannot be split over 2 devices"):
        on_ranks(2, train, tiny(data, batch_size=1), tmp_path)
