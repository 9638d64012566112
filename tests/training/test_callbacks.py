"""Each of Lightning's callbacks works or is refused, and none makes a result untrue."""

import lightning
import pytest
import torch
from lightning.pytorch import callbacks

import tzoo
from tests.training.runs import After, log, scores, tiny, train, weights
from tzoo.core.errors import TzooError
from tzoo.training.failures import Diverged

WORKING = {
    "DeviceStatsMonitor": {},
    "EarlyStopping": {"monitor": "val/loss"},
    "EMAWeightAveraging": {},
    "LearningRateMonitor": {},
    "ModelCheckpoint": {"monitor": "val/loss"},
    "ModelSummary": {},
    "RichModelSummary": {},
    "RichProgressBar": {},
    "SpikeDetection": {},
    "Timer": {"duration": "00:01:00:00"},
    "TQDMProgressBar": {},
    "WeightAveraging": {},
}


def assert_refused(run, out, message, *given):
    with pytest.raises(TzooError, match=message):
        train(run, out, *given)
    assert not (out / "metrics.csv").exists() or not log(out)


@pytest.mark.parametrize("name", callbacks.__all__)
def test_every_shipped_callback_works_or_is_refused(name, data, tmp_path):
    options = (WORKING | {"OnExceptionCheckpoint": {"dirpath": str(tmp_path)}}).get(name, {})
    run = tiny(data, steps=2, loggers="csv", callbacks={"type": name, **options})
    if name in WORKING:
        assert train(run, tmp_path).metrics["train/steps"] == 2
    else:
        assert_refused(run, tmp_path, f"train.callbacks: {name} cannot work here")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"callbacks": "LearningRateMonitor"}, "needs a logger"),
        ({"callbacks": {"type": "EarlyStopping", "monitor": "val_loss"}}, "mean 'val/loss'"),
        ({"callbacks": {"type": "ModelCheckpoint", "every_n_epochs": 2}}, "goes by epochs"),
        ({"callbacks": {"type": "Timer", "interval": "epoch"}}, "goes by epochs"),
        ({"callbacks": {"type": "EarlyStopping", "monitor": "lr"}, "data__val": None}, "data.val"),
        (
            {"task": "seq2seq", "callbacks": {"type": "ModelCheckpoint", "monitor": "val/bleu"}},
            "logs no 'val/bleu'",
        ),
    ],
)
def test_arguments_that_cannot_work_are_refused(changes, message, data, tmp_path):
    assert_refused(tiny(data, **changes), tmp_path, message)


class HoldsCode(lightning.Callback):
    def state_dict(self):
        return {"model": torch.nn.Identity()}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (callbacks.StochasticWeightAveraging(0.1), "Use train.ema"),
        (callbacks.BackboneFinetuning(), "Use train.freeze"),
        (HoldsCode(), "never holds code"),
        (callbacks.Timer, "expected objects of lightning.Callback"),
    ],
)
def test_objects_from_python_are_refused_alike(given, message, data, tmp_path):
    assert_refused(tiny(data), tmp_path, message, given)


@torch.no_grad()
def shrink(trainer, module, *_):
    for parameter in module.parameters():
        parameter.mul_(0.5)


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_epoch_end", "on_train_end"])
def test_weights_that_a_callback_changes_are_the_ones_saved_and_scored(hook, data, tmp_path):
    run = tiny(data, eval_every=8)
    result = train(run, tmp_path / "a", callbacks.LambdaCallback(**{hook: shrink}))
    halved = {name: value / 2 for name, value in weights(train(run, tmp_path / "b").folder).items()}
    torch.testing.assert_close(weights(result.folder), halved)
    assert tzoo.evaluate(result.folder) == pytest.approx(scores(result.metrics))


def stop(module):
    module.trainer.should_stop = True


def test_a_stop_between_passes_finishes_the_step(data, tmp_path):
    def on_second_pass_of_step_3(trainer, module, outputs, batch, index):
        trainer.should_stop |= index == 7

    stopper = callbacks.LambdaCallback(on_train_batch_end=on_second_pass_of_step_3)
    metrics = train(
        tiny(data, accumulate=3, keep_best=True, eval_every=8), tmp_path, stopper
    ).metrics
    assert metrics["train/steps"] == metrics["train/best_step"] == 3
    assert log(tmp_path)[-1]["val/loss"] == metrics["val/loss"]


def test_a_stopped_run_stays_stopped(data, tmp_path):
    first = train(tiny(data), tmp_path, After(3, stop)).metrics
    (tmp_path / "result.json").unlink()  # as after a kill during the final scoring
    assert train(tiny(data), tmp_path).metrics == first and first["train/steps"] == 3


def test_a_spike_is_one_message(data, tmp_path):
    def blow_up(module):
        next(module.parameters()).data.mul_(100)

    watch = callbacks.SpikeDetection(window=2, warmup=2, rtol=0.5)
    with pytest.raises(Diverged, match="SpikeDetection stopped the run"):
        train(tiny(data), tmp_path, watch, After(4, blow_up))
