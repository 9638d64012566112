"""Crops, RandAugment, a user's transform, mixup, CutMix and layer decay, all in one run."""

import random

import pytest
import torch

import tzoo
from tests.training.processes import on_ranks
from tests.training.runs import assert_same_run, tiny, train, train_until, weights
from tzoo.tasks.mixing import mixed
from tzoo.training.loaders import StepDataset
from tzoo.training.setup import prepare

TRANSFORMS = {"data__augment": ["random_resized_crop", "turn", "rand_augment"]}
MIXED = TRANSFORMS | {"task__mixup": 0.8, "task__cutmix": 1.0}
SHORT = {"steps": 3, "optimizer": {"type": "sgd", "lr": 0.05, "layer_decay": 0.7}}


def turn(image):
    return image.rotate(random.uniform(-30, 30))


@pytest.fixture(autouse=True)
def registered():
    tzoo.register("transform", "turn", turn)


def images_by_row(setup, step, ranks=1, accumulate=1):
    found = {}
    for rank in range(ranks):
        for part in StepDataset(setup, rank, ranks, accumulate)[step]:
            assert part.batch["pixel_values"].dtype == torch.uint8
            batch = mixed(part.to(torch.device("cpu")).batch, 2)
            both = zip(batch["pixel_values"], batch["targets"], strict=True)
            found |= zip(part.rows.tolist(), both, strict=False)  # a dummy pass has no rows
    return found


@pytest.mark.parametrize(("ranks", "accumulate"), [(2, 1), (3, 1), (2, 3)])
def test_a_batch_is_the_same_however_it_is_split(data, ranks, accumulate):
    setup = prepare(tiny(data, "images", **MIXED))
    whole, split = images_by_row(setup, 1), images_by_row(setup, 1, ranks, accumulate)
    assert len(whole) == 7
    torch.testing.assert_close(split, whole, rtol=0, atol=0)


def test_an_image_is_drawn_anew_at_each_step(data):
    setup = prepare(tiny(data, "images", **TRANSFORMS, batch_size=41))
    first, second = (images_by_row(setup, step) for step in (0, 1))
    assert not any(first[row][0].equal(second[row][0]) for row in range(41))


@pytest.mark.parametrize(("task", "recipe"), [("images", MIXED), ("masked_image", TRANSFORMS)])
def test_a_run_that_resumes_with_workers_is_exact(data, tmp_path, task, recipe):
    train(tiny(data, task, **recipe, **SHORT, workers=0), tmp_path / "whole")
    train_until(1, tiny(data, task, **recipe, **SHORT, workers=0), tmp_path / "resumed")
    train(tiny(data, task, **recipe, **SHORT, workers=2), tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def trained_weights(data, out, strategy):
    tzoo.register("transform", "turn", turn)
    found = {}
    for task, recipe in (("images", MIXED), ("masked_image", TRANSFORMS)):
        train(tiny(data, task, **recipe, **SHORT, strategy=strategy), out / task)
        found[task] = weights(out / task)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_devices_train_the_same_weights(data, tmp_path, strategy):
    found = on_ranks(2, trained_weights, data, tmp_path / "two", strategy)
    expected = trained_weights(data, tmp_path / "one", "ddp")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_pretraining_leads_to_fine_tuning_and_to_a_probe(data, tmp_path):
    source = {"type": "images", "train": str(data / "train"), "val": 0.2}
    model = {"type": "vit", "dim": 12, "depth": 1, "heads": 2}
    run = {"model": model, "task": "masked_image", "data": source, "train": {"steps": 2}}
    pretrained = tzoo.train(run, tmp_path / "mae", progress=False)
    assert pretrained.baselines["val/loss"] == pytest.approx(47 / 48, rel=1e-3)
    assert tzoo.evaluate(tmp_path / "mae")["val/loss"] == pretrained.metrics["val/loss"]

    start = {"from": str(tmp_path / "mae"), "head": {"type": "classifier", "pooling": "mean"}}
    probe = {"steps": 2, "freeze": ["stem", "cls", "stack"]}
    run |= {"model": start, "task": "classification", "train": probe}
    tzoo.train(run, tmp_path / "probe", progress=False)
    before, after = weights(tmp_path / "mae"), weights(tmp_path / "probe")
    same = {name for name in after if name in before and after[name].equal(before[name])}
    assert after.keys() - same == {"head.output.weight", "head.output.bias"}
