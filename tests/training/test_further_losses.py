import pytest
import torch

import tzoo
from tests.training.processes import on_ranks
from tests.training.runs import assert_same_run, log, tiny, train, train_until, weights
from tests.training.test_exactness import assert_alike, outcome
from tzoo.analysis.cost.counting import run_cost
from tzoo.core.options import choose
from tzoo.training.setup import prepare

FURTHER = {"task__multi_token": {"tokens": 2}, "task__z_loss": 0.1}


def test_further_losses_change_training_but_not_what_is_reported_or_saved(data, tmp_path):
    train(tiny(data, steps=4, eval_every=1), tmp_path / "plain")
    further = tiny(data, steps=4, eval_every=1, **FURTHER)
    train(further, tmp_path / "further")
    losses = [
        [row["train/loss"] for row in log(tmp_path / name) if "train/loss" in row]
        for name in ("plain", "further")
    ]
    assert losses[0][0] == pytest.approx(losses[1][0], rel=1e-6)
    assert losses[0][-1] != pytest.approx(losses[1][-1], rel=1e-5)
    assert weights(tmp_path / "plain").keys() == weights(tmp_path / "further").keys()
    train_until(2, further, tmp_path / "resumed")
    train(further, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "further")


@pytest.mark.parametrize("task", ["masked_lm", "seq2seq"])
def test_the_other_token_tasks_take_a_z_loss(data, task):
    found = []
    for z_loss in (0, 0.1):
        setup = prepare(tiny(data, task, task__z_loss=z_loss))
        model, rows = setup.build_model(), torch.arange(7).numpy()
        loss = setup.run.task.loss(model, setup.batch("train", rows, rows), [])
        found.append((loss, torch.autograd.grad(loss, model.output_table())[0]))
    torch.testing.assert_close(found[0][0], found[1][0])
    assert not torch.allclose(found[0][1], found[1][1], atol=1e-3)


def test_the_further_layers_count_as_training_flops(data):
    plain, further = (run_cost(prepare(tiny(data, **it))) for it in ({}, FURTHER))
    assert further.flops_per_token > 2 * plain.flops_per_token  # two more layers beside two
    assert further.forward_flops_per_token == plain.forward_flops_per_token
    assert further.parameters == plain.parameters < further.trained_parameters


def test_a_student_refuses_multi_token_prediction(data):
    inner = {"type": "causal_lm", "multi_token": {}}
    with pytest.raises(tzoo.TzooError, match="multi_token"):
        choose("task", {"type": "distillation", "teacher": str(data), "task": inner})


def outcomes(data, folder, *strategies):
    changes = FURTHER | {"model__block": "hyper_connections", "steps": 4, "eval_every": 2}
    return [outcome(data, folder / it, "causal_lm", strategy=it, **changes) for it in strategies]


@pytest.mark.slow
def test_two_devices_equal_one_whether_they_shard_or_not(data, tmp_path):
    (expected,) = outcomes(data, tmp_path / "one", "ddp")
    for found in on_ranks(2, outcomes, data, tmp_path / "two", "ddp", "fsdp"):
        assert_alike(found, expected)
