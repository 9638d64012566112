"""Rerunning a command resumes it, to the last bit."""

import itertools
import json
import os
import random
import shutil
import signal
import stat
import subprocess
import threading
import time

import psutil
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file

from tests.training.processes import Child, on_ranks
from tests.training.runs import After, assert_same_run, log, terminate, tiny, train, train_until
from tzoo.core.errors import TzooError
from tzoo.ops import shards
from tzoo.training import checkpoints, choices
from tzoo.training.setup import prepare

NOISY = {"task": "masked_lm", "model__dropout": 0.2, "steps": 14, "eval_every": 4}
MUON = {"optimizer": "muon"}


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return train(tiny(data, **NOISY), tmp_path_factory.mktemp("unbroken")).folder


@pytest.mark.parametrize("step", [1, 4, "epoch", 13, 14], ids=str)
def test_sigterm_saves_and_the_rerun_continues_exactly(step, data, tmp_path, unbroken):
    run = tiny(data, **NOISY)
    step = prepare(run).batches.per_epoch if step == "epoch" else step
    train_until(step, run, tmp_path)
    assert (tmp_path / "checkpoints" / f"step-{step:08d}").is_dir()
    assert len(log(tmp_path)) == step
    train(run, tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_a_closed_terminal_saves_unless_under_nohup(data, tmp_path):
    def hang_up(handler, out):
        before = signal.signal(signal.SIGHUP, handler)
        try:
            return train(tiny(data), out, After(5, lambda _: signal.raise_signal(signal.SIGHUP)))
        finally:
            signal.signal(signal.SIGHUP, before)

    with pytest.raises(SystemExit, match="129"):
        hang_up(signal.SIG_DFL, tmp_path / "a")
    assert (tmp_path / "a" / "checkpoints" / "step-00000005").is_dir()
    assert hang_up(signal.SIG_IGN, tmp_path / "b").metrics["train/steps"] == 8


def test_a_second_ctrl_c_stops_at_once(data, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(tiny(data), tmp_path, After(5, lambda _: [*map(signal.raise_signal, [2, 2])]))
    assert signal.getsignal(signal.SIGINT) is handler
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_a_signal_before_the_first_step_is_not_lost(data, tmp_path):
    early = LambdaCallback(on_fit_start=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        train(tiny(data), tmp_path, early)
    assert not log(tmp_path)


def test_checkpoints_follow_the_umask(data, tmp_path):
    before = os.umask(0o027)
    try:
        train(tiny(data, steps=1), tmp_path)
    finally:
        os.umask(before)
    modes = [file.stat().st_mode & 0o777 for file in tmp_path.glob("checkpoints/*/*")]
    assert modes == [0o640] * len(modes) != []


def test_only_files_open_for_writing_are_synced_as_windows_demands(data, tmp_path, monkeypatch):
    fcntl, synced = pytest.importorskip("fcntl"), []

    def sync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            synced.append(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)

    monkeypatch.setattr(os, "fsync", sync)
    for steps in (1, 2):
        train(tiny(data, steps=steps, schedule="constant"), tmp_path)
    assert synced and os.O_RDONLY not in synced


def test_ctrl_c_saves_and_gives_the_handler_back(data, tmp_path, unbroken):
    run, handler = tiny(data, **NOISY), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(run, tmp_path, After(5, lambda _: signal.raise_signal(signal.SIGINT)))
    assert signal.getsignal(signal.SIGINT) is handler
    assert (tmp_path / "checkpoints" / "step-00000005").is_dir()
    train(run, tmp_path)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    "changes",
    [
        MUON | {"accumulate": 2},
        {"precision": "bf16-mixed", "lora": True},
        {"precision": "bf16-true", "ema": 0.9},
        {"precision": "64-true", "optimizer": "sgd"},
        {"tokens": 1500, "steps": None},
        {"early_stopping": 2, "eval_every": 1, "optimizer__lr": 0.3},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_resuming_is_exact_under_other_settings(changes, data, tmp_path):
    run = tiny(data, **NOISY | changes)
    train_until(2, run, tmp_path / "broken")
    train(run, tmp_path / "broken")
    assert_same_run(tmp_path / "broken", train(run, tmp_path / "whole").folder)


def terminate_the_whole_job(_):
    """As Slurm does: from outside, to the trainer and to its data workers."""
    everyone = [os.getpid(), *(child.pid for child in psutil.Process().children())]
    assert len(everyone) == 3
    subprocess.run(["sh", "-c", 'kill -TERM "$@"', "sh", *map(str, everyone)], check=True)
    time.sleep(0.2)


def test_data_workers_outlast_a_signal_to_the_whole_job(data, tmp_path, unbroken):
    run = tiny(data, **NOISY, workers=2)
    assert Child(train, run, tmp_path, After(5, terminate_the_whole_job)).outcome().code == 143
    assert (tmp_path / "checkpoints" / "step-00000005").is_dir()
    train(run, tmp_path)
    assert_same_run(tmp_path, unbroken)


def doomed(run, out, step, delay, call):
    """Dies of SIGKILL: `delay` seconds after `step`, or at that step's `call`-th fsync."""
    fsync, calls = os.fsync, iter(range(10**6))

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def arm(_):
        if call is None:
            threading.Timer(delay, die).start()
        else:
            os.fsync = lambda file: die() if next(calls) == call else fsync(file)

    train(run, out, After(step, arm))
    time.sleep(60)


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_sigkill_at_random_moments_loses_nothing(kills, data, tmp_path):
    run = tiny(data, **NOISY | MUON | {"steps": 12 * kills, "checkpoint_every": 3})
    out, draw, inside_a_save = tmp_path / "broken", random.Random(kills), 0
    for kill in range(kills):
        saved = checkpoints.Checkpoints(out / "checkpoints").steps() or [0]
        call = draw.randint(1, 3) if kill % 2 else None
        child = Child(doomed, run, out, saved[-1] + draw.randint(1, 7), draw.random() / 40, call)
        assert child.outcome() is None
        assert child.process.exitcode == -signal.SIGKILL
        inside_a_save += (out / "checkpoints" / ".partial").exists()
    assert inside_a_save >= kills // 2
    train(run, out)
    assert_same_run(out, train(run, tmp_path / "whole").folder)
    assert [row["step"] for row in log(out)] == list(range(1, 12 * kills + 1))


def broken_and_whole(data, folder):
    for strategy in ("ddp", "fsdp"):
        run = tiny(data, **NOISY | MUON, strategy=strategy)
        train_until(5, run, folder / strategy, rank=1)
        train(run, folder / strategy)
        train(run, folder / f"whole-{strategy}")


def test_a_signal_to_any_rank_stops_all_and_the_rerun_is_exact(data, tmp_path):
    on_ranks(3, broken_and_whole, data, tmp_path)
    for strategy in ("ddp", "fsdp"):
        assert_same_run(tmp_path / strategy, tmp_path / f"whole-{strategy}")


class Snapshots(Callback):
    """The whole weights and optimizer state, before the first step and after each."""

    def on_train_start(self, trainer, module):
        self.taken = []
        self.on_train_batch_end(trainer, module)

    def on_train_batch_end(self, trainer, module, *_):
        state = trainer.optimizers[0].state
        self.taken.append(
            {
                f"{name}/{key}": shards.whole(tensor.detach()).clone()
                for name, parameter in module.model.named_parameters()
                for key, tensor in {"": parameter, **state.get(parameter, {})}.items()
            }
        )


def leg(run, out, until):
    with pytest.raises(SystemExit):
        train(run, out, snapshots := Snapshots(), After(until, terminate))
    return snapshots.taken


def test_sharded_checkpoints_resume_on_other_devices(data, tmp_path):
    # Two classes and odd sizes leave some ranks with short or empty shards.
    odd = {"task": "classification", "model__dim": 14, "model__position": "learned", **MUON}
    sharded, out = tiny(data, **odd, strategy="fsdp"), tmp_path / "moved"
    legs = [leg(tiny(data, **odd), out, 2), on_ranks(2, leg, sharded, out, 4)]
    files = [load_file(file) for file in (out / "checkpoints/step-00000004").glob("*.safetensors")]
    sizes = [sum(tensor.numel() for tensor in file.values()) for file in files]
    assert len(sizes) == 2 and min(sizes) > 0.8 * max(sizes)
    legs += [on_ranks(3, leg, sharded, out, 6), leg(tiny(data, **odd, accumulate=2), out, 8)]
    for earlier, later in itertools.pairwise(legs):
        torch.testing.assert_close(later[0], earlier[-1], rtol=0, atol=0)
    whole = train(tiny(data, **odd), tmp_path / "whole").folder
    losses = [[row["train/loss"] for row in log(folder)] for folder in (out, whole)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_finished_run_returns_its_result_untouched(data, unbroken):
    before = {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")}
    result = train(tiny(data, **NOISY), unbroken)
    assert result.metrics["train/steps"] == 14
    assert before == {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")}


def test_a_changed_config_is_refused_with_the_difference(data, unbroken):
    with pytest.raises(TzooError) as refusal:
        train(tiny(data, **NOISY, optimizer__lr=0.5, model__depth=1), unbroken)
    assert "train.optimizer.lr: was 0.001, is now 0.5" in str(refusal.value)
    assert "model.depth: was 2, is now 1" in str(refusal.value)


def test_data_may_move_but_not_change(data, tmp_path, unbroken):
    copy = shutil.copytree(data, tmp_path / "copy")
    train(tiny(copy, **NOISY), unbroken)
    (copy / "train.txt").write_text((copy / "train.txt").read_text().replace("cat", "act", 1))
    with pytest.raises(TzooError, match="the data has changed"):
        train(tiny(copy, **NOISY), unbroken)


def test_a_second_run_on_a_folder_in_use_is_refused(data, tmp_path, unbroken):
    run, seen = tiny(data, **NOISY), []
    train(run, tmp_path, After(2, lambda _: seen.append(Child(train, run, tmp_path).outcome())))
    assert "another process is training in this folder" in str(seen[0])
    assert_same_run(tmp_path, unbroken)


def test_a_folder_with_other_files_of_the_same_names_is_refused(data, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(TzooError, match=r"would overwrite its config\.yaml"):
        train(tiny(data), tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_automatic_choices_are_made_once_for_each_hardware(data, tmp_path, monkeypatch):
    run = tiny(data, precision="auto")
    first = choices.choose(prepare(run), torch.device("cpu"))
    train_until(2, run, tmp_path)
    other = choices.Choices("64-true", True)
    monkeypatch.setattr("tzoo.training.runner.choose", lambda *_: other)
    train(run, tmp_path)
    recorded = json.loads((tmp_path / "result.json").read_text())["choices"]
    assert (recorded["precision"], recorded["compile"]) == first
