"""Whole runs on the simulated device: every task, optimizer and card."""

# ruff: noqa: F811

from contextlib import ExitStack, suppress

import pytest
import torch
from lightning.pytorch import Callback

import tzoo
from tests.simulated import watch
from tests.tasks import test_contrastive
from tests.tasks.test_contrastive import folder  # noqa: F401
from tests.training.conftest import data  # noqa: F401
from tests.training.runs import TASKS, assert_same_run, log, tiny, train, train_until
from tzoo import TzooError
from tzoo.core import registry
from tzoo.ops import hardware
from tzoo.training.config import read_run
from tzoo.training.finishing import Result
from tzoo.training.scoring import score
from tzoo.training.setup import prepare

pytestmark = pytest.mark.simulated

ON_DEVICE = {"accelerator": "auto", "precision": "auto", "workers": 0}
SHORT = {"steps": 3, "model__dim": 32, "model__depth": 1, "data__val": None}
AUGMENTED = {"data__augment": {"shift": 0.25, "flip": True, "erase": 0.5}}


class Enough(Exception):
    """Ends a run before it saves and evaluates, which takes longer than its steps."""


class SecondStep(Callback):
    """Watches from the start of the second step to that of the third."""

    def __init__(self, finishes):
        self.watching, self.finishes = ExitStack(), finishes

    def on_train_batch_start(self, trainer, module, micro_batch, index):
        if micro_batch.opens_step and module.progress.step == 1:
            self.seen = self.watching.enter_context(watch())
        elif micro_batch.opens_step and module.progress.step:
            self.watching.close()
            if not self.finishes:
                raise Enough

    def on_after_backward(self, trainer, module):
        if module.progress.step == 1:
            self.in_passes = self.seen.syncs.copy()


def assert_waits_once_a_step(run, out, finishes=False):
    step = SecondStep(finishes)
    with step.watching, suppress(Enough):
        train(run, out, step)
    assert not step.in_passes
    assert step.seen.syncs.total() == 1, step.seen.syncs
    assert not any(call.keyless_rows for call in step.seen.attention)
    assert not any(call.masked and call.backend == "cudnn" for call in step.seen.attention)
    return step.seen


def test_every_task_is_tried():
    assert set(registry.entries("task")) <= {*TASKS, "contrastive", "distillation", "summarization"}


@pytest.mark.parametrize("task", TASKS)
def test_a_task_waits_once_a_step_and_gives_the_losses_of_a_cpu(task, data, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_WITHOUT_FLOAT64", {"cuda"})  # as on Apple's GPU
    run = tiny(data, task, **SHORT, **ON_DEVICE, accumulate=2, eval_batch_size=7)
    with watch() as whole:
        assert_waits_once_a_step(run, tmp_path, finishes=True)
    setup, result = prepare(run), Result.read(tmp_path)
    batch = setup.batch("train", *setup.batches[0])
    first = run.task.loss(setup.build_model(), batch, None).item() / run.task.count(batch)
    assert log(tmp_path)[0]["train/loss"] == pytest.approx(first, rel=0.03)
    on_cpu = score(result.model, setup, "test").values["loss"]
    assert result.metrics["test/loss"] == pytest.approx(on_cpu, rel=0.03)
    assert torch.float64 not in whole.dtypes


def test_contrastive_training_waits_once_a_step(folder, tmp_path):
    seen = assert_waits_once_a_step(test_contrastive.tiny(folder, **ON_DEVICE), tmp_path)
    assert seen.uploaded[torch.uint8] == 7 * 3 * 8 * 8


@pytest.mark.parametrize(
    ("task", "recipe", "cache"),
    [
        *(("masked_lm", recipe, False) for recipe in registry.entries("recipe")),
        ("seq2seq", "tinybert", True),
        ("images", "distilbert", False),
    ],
)
def test_distillation_waits_once_a_step(task, recipe, cache, data, tmp_path):
    run = tiny(data, task, **SHORT, **ON_DEVICE)
    tzoo.save(prepare(run).build_model(), tmp_path / "teacher")
    document = run.dump()
    taught = {"teacher": str(tmp_path / "teacher"), "recipe": recipe, "cache": cache}
    document["task"] = {"type": "distillation", "task": document["task"], **taught}
    if cache:  # the first run fills it
        with suppress(Enough), (step := SecondStep(False)).watching:
            train(read_run(document), tmp_path / "first", step)
    assert_waits_once_a_step(read_run(document), tmp_path / "run")


@pytest.mark.parametrize("optimizer", registry.entries("optimizer"))
@pytest.mark.parametrize(("card", "dtype"), [("T4", torch.float16), ("A100", torch.bfloat16)])
def test_a_card_gets_its_fast_precision(card, dtype, optimizer, data, tmp_path):
    options = {"optimizer": optimizer, "ema": 0.9, "loggers": ["csv"], "model__dropout": 0.1}
    seen = assert_waits_once_a_step(tiny(data, **SHORT, **ON_DEVICE, **options), tmp_path)
    assert {call.dtype for call in seen.attention} == {dtype}


def test_images_travel_as_bytes_and_a_resumed_run_is_exact(data, tmp_path):
    run = tiny(data, "images", **SHORT | ON_DEVICE | AUGMENTED)
    seen = assert_waits_once_a_step(run, tmp_path / "whole", finishes=True)
    assert seen.uploaded[torch.uint8] == 7 * 3 * 8 * 8 > 10 * seen.uploaded[torch.float32]
    train_until(1, run, tmp_path / "resumed")
    train(run, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_cropped_and_mixed_images_travel_as_bytes_without_a_wait(data, tmp_path):
    recipe = {"data__augment": "random_resized_crop", "task__mixup": 0.8, "task__cutmix": 1.0}
    seen = assert_waits_once_a_step(tiny(data, "images", **SHORT | ON_DEVICE | recipe), tmp_path)
    assert seen.uploaded[torch.uint8] == 7 * 3 * 8 * 8 > 10 * seen.uploaded[torch.float32]


def test_visible_patches_are_planned_without_a_wait(data, tmp_path):
    local = {"model__attention": {"type": "neighbourhood", "size": 3}, "model__patch_size": 2}
    local |= {"model__position": "relative", "model__registers": 1}
    assert_waits_once_a_step(tiny(data, "masked_image", **SHORT | ON_DEVICE | local), tmp_path)


@pytest.mark.parametrize("card", ["V100"])
def test_a_card_without_kernels_is_not_picked_silently(card, data, tmp_path):
    if "sm_70" in torch.cuda.get_arch_list():
        pytest.skip("this build of torch has kernels for a V100")
    with pytest.warns(UserWarning, match="no kernels for the Tesla V100.*CPU"), watch() as seen:
        train(tiny(data, **SHORT | ON_DEVICE | {"steps": 0}), tmp_path / "auto")
    assert not seen.operators
    with pytest.raises(TzooError, match=r"train\.accelerator: .* no kernels .*CUDA 12\.6"):
        train(tiny(data, **SHORT, accelerator="cuda"), tmp_path / "cuda")
