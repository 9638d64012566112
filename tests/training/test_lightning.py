"""`build_lightning` under a trainer of the user's own."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

import tzoo
from tests.training.processes import on_ranks
from tests.training.runs import After, log, scores, tiny, train, weights
from tzoo.ops import shards
from tzoo.training.failures import Diverged

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"logger": False, "enable_model_summary": False, "enable_progress_bar": False}
SGD = {"optimizer": "sgd", "eval_every": 2}


def fit(run, *callbacks, ckpt_path=None, **options):
    module, data = tzoo.build_lightning(run)
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = QUIET | {"accelerator": "cpu", "enable_checkpointing": saves} | options
    trainer = lightning.Trainer(callbacks=list(callbacks), **options)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return trainer, module, data


def assert_weights(found, folder, tolerance):
    expected = weights(folder)
    torch.testing.assert_close({k: found[k] for k in expected}, expected, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def reference(data, tmp_path_factory):
    return train(tiny(data, **SGD), tmp_path_factory.mktemp("reference"))


def test_a_default_trainer_gives_the_weights_and_metrics_of_train(data, reference):
    trainer, module, datamodule = fit(tiny(data, **SGD), enable_progress_bar=True)
    assert trainer.global_step == 8
    assert {"train/loss", "train/grad_norm", "lr", "val/loss"} <= trainer.callback_metrics.keys()
    assert_weights(module.model.state_dict(), reference.folder, 0)
    found = trainer.validate(module, datamodule, verbose=False)[0]
    found |= trainer.test(module, datamodule, verbose=False)[0]
    assert found == pytest.approx(scores(reference.metrics))


def test_the_trainers_accumulation_splits_the_same_batch(data, reference):
    trainer, module, _ = fit(tiny(data, **SGD), accumulate_grad_batches=3)
    assert trainer.global_step == 8
    assert_weights(module.model.state_dict(), reference.folder, 1e-6)


def distributed(run):
    torch.distributed.init_process_group("gloo")
    sharded = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    unused = LambdaCallback(setup=lambda _, it, stage: it.add_module("unused", nn.Linear(1, 1)))
    modules = [
        fit(run, unused, devices=2, strategy="ddp")[1],
        fit(run, devices=2, strategy=sharded)[1],
    ]
    return [{k: shards.whole(v) for k, v in m.model.state_dict().items()} for m in modules]


def test_the_trainers_devices_share_the_same_batch(data, reference):
    for found in on_ranks(2, distributed, tiny(data, **SGD)):
        assert_weights(found, reference.folder, 1e-6)


@pytest.mark.parametrize(("step", "accumulate"), [(3, 1), (4, 1), (3, 2)])
def test_lightnings_own_checkpoints_resume(step, accumulate, data, tmp_path, reference):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(tiny(data, **SGD), saver, max_steps=5)
    path = tmp_path / f"step={step}.ckpt"
    torch.load(path, weights_only=True)
    trainer, module, _ = fit(tiny(data, **SGD), ckpt_path=path, accumulate_grad_batches=accumulate)
    assert trainer.global_step == 8
    assert_weights(module.model.state_dict(), reference.folder, 0 if accumulate == 1 else 1e-6)


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"max_steps": 3}, 3), ({"fast_dev_run": True}, 1), ({"max_epochs": 5}, 8)],
)
def test_the_earlier_of_the_two_limits_ends_training(options, steps, data):
    assert fit(tiny(data), **options)[0].global_step == steps


def test_data_without_validation_trains(data):
    assert fit(tiny(data, data__val=None, tokens=200))[1].progress.tokens >= 200


def test_lightnings_callbacks_see_the_metrics(data):
    trainer, *_ = fit(tiny(data, **SGD), EarlyStopping("val/loss", min_delta=10, patience=1))
    assert trainer.global_step == 4


def test_the_trainers_clipping_replaces_the_runs(data):
    norms = []

    def measure(module):
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in module.model.parameters()]))

    fit(tiny(data), After(1, measure), gradient_clip_val=0.01, max_steps=1)
    assert norms == [pytest.approx(0.01, rel=1e-3)]


def test_the_schedule_is_a_scheduler_that_lightning_can_watch(data, tmp_path, reference):
    logs = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
    trainer, *_ = fit(tiny(data, **SGD), monitor := LearningRateMonitor("step"), **logs)
    assert isinstance(
        trainer.lr_scheduler_configs[0].scheduler, torch.optim.lr_scheduler.LRScheduler
    )
    assert monitor.lrs["lr-SGD/pg1"] == [row["lr"] for row in log(reference.folder)]


def test_float64_resumes_without_rounding(data, tmp_path):
    run, saver = tiny(data, **SGD), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5)
    whole = fit(run, saver, precision="64-true")[1].state_dict()
    resumed = fit(run, ckpt_path=tmp_path / "step=5.ckpt", precision="64-true")[1].state_dict()
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def averaged_and_resumed(run, folder, sharded):
    def finish(*callbacks, **options):
        if sharded:
            strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
            options |= {"devices": 2, "strategy": strategy}
        state = fit(run, *callbacks, **options)[1].model.state_dict()
        return {name: shards.whole(tensor) for name, tensor in state.items()}

    if sharded:
        torch.distributed.init_process_group("gloo")
    whole = finish(ModelCheckpoint(folder, "{step}", every_n_train_steps=5))
    return whole, finish(ckpt_path=folder / "step=5.ckpt")


@pytest.mark.parametrize("sharded", [False, True])
def test_the_runs_average_is_kept_and_resumed(sharded, data, tmp_path):
    run = tiny(data, **SGD, ema=0.9)
    job = averaged_and_resumed, run, tmp_path, sharded
    whole, resumed = on_ranks(2, *job) if sharded else job[0](*job[1:])
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert_weights(whole, train(run, tmp_path / "run").folder, 1e-6)


def test_lightnings_own_average_equals_that_of_train(data, tmp_path):
    module = fit(tiny(data, **SGD), EMAWeightAveraging(decay=0.7))[1]
    train(tiny(data, **SGD), tmp_path, EMAWeightAveraging(decay=0.7))
    assert_weights(module.model.state_dict(), tmp_path, 0)


@pytest.mark.parametrize(
    ("callback", "changes", "options"),
    [
        (StochasticWeightAveraging(0.1), {}, {}),
        (EMAWeightAveraging(), {"ema": 0.9}, {}),
        (EMAWeightAveraging(), {}, {"precision": "bf16-true"}),
    ],
)
def test_a_callback_that_cannot_work_is_refused(callback, changes, options, data):
    with pytest.raises(tzoo.TzooError, match="cannot work here"):
        fit(tiny(data, **changes), callback, **options)


def in_float16(run, overflows):
    """Returns the module. The gradient overflows at each step that `overflows` accepts."""

    def overflow(trainer, module):
        if overflows(module.progress.step):
            next(module.parameters()).grad.fill_(torch.inf)

    scaling = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**8))]
    return fit(run, LambdaCallback(on_after_backward=overflow), plugins=scaling)[1]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_float16_skips_an_overflow_and_clips_unscaled_gradients(optimizer, data):
    run = tiny(data, steps=1, optimizer=optimizer)
    norm = fit(run)[1].row["train/grad_norm"]
    assert in_float16(run, lambda _: False).row["train/grad_norm"] == pytest.approx(norm, rel=0.01)
    module = in_float16(tiny(data, optimizer=optimizer), lambda step: step in (0, 3))
    assert (module.progress.step, module.progress.skipped) == (8, 2)
    assert all(parameter.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize(("steps", "first", "ends"), [(100, 2, 19), (4, 0, 4)])
def test_endless_skipping_is_divergence(steps, first, ends, data):
    with pytest.raises(Diverged, match=f"step {ends}: .* overflows float16"):
        in_float16(tiny(data, steps=steps), lambda step: step >= first)
