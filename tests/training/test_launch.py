"""Several devices from a script, from torchrun and from Slurm."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import tzoo
from tests.training.processes import Child, free_port, on_ranks
from tests.training.runs import After, log, tiny, train, weights
from tzoo.core.documents import to_yaml
from tzoo.core.errors import TzooError
from tzoo.training.launch import outside_job

SGD = {"optimizer": "sgd"}
SCRIPT = """
import sys, torch, tzoo
print("the script ran")
for out in ("first", "second")[: int(sys.argv[1])]:
    tzoo.train("run.yaml", out, {"train.devices": 2, "train.seed": len(out) - 5})
"""


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    return weights(train(tiny(data, **SGD), tmp_path_factory.mktemp("alone")).folder)


def assert_equals_alone(out, alone):
    torch.testing.assert_close(weights(out), alone, rtol=0, atol=1e-5)
    assert [row["step"] for row in log(out)] == list(range(1, 9))


@pytest.mark.slow
@pytest.mark.parametrize("runs", [1, 2])
def test_a_sweep_in_a_script_without_a_main_guard(runs, data, tmp_path, alone):
    (tmp_path / "run.yaml").write_text(to_yaml(tiny(data, **SGD).dump()))
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", str(runs)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=140)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "the script ran\n"
    assert all(line.startswith(("step ", "Notice: ")) for line in done.stderr.splitlines()), (
        done.stderr
    )
    assert_equals_alone(tmp_path / "first", alone)
    assert len(list(tmp_path.glob("*/result.json"))) == runs


BLOCKS = """
from tzoo.training.optimizers import Sgd

class Mine(Sgd):
    pass
"""


def test_workers_know_users_classes_and_a_killed_one_is_named(data, tmp_path):
    (tmp_path / "mine.py").write_text(BLOCKS)
    (tmp_path / "mine.yaml").write_text("optimizer: {mine: {target: 'mine:Mine'}}")
    tzoo.add_registry(tmp_path / "mine.yaml")
    kill = After(5, lambda _: os.kill(os.getpid(), signal.SIGKILL), rank=1)
    before = set(psutil.Process().children())
    with pytest.raises(TzooError, match="rank 1 was killed by SIGKILL"):
        train(tiny(data, devices=2, checkpoint_every=2, optimizer="mine"), tmp_path, kill)
    assert set(psutil.Process().children()) <= before
    assert (tmp_path / "checkpoints" / "step-00000004").is_dir()


@pytest.mark.slow
def test_a_class_registered_from_python_trains_on_two_devices(data, tmp_path):
    class Gru(torch.nn.Module):
        def __init__(self, dim):
            super().__init__()
            self.gru = torch.nn.GRU(dim, dim, batch_first=True)

        def forward(self, x):
            return self.gru(x)[0]

    tzoo.register("attention", "gru", Gru)
    for devices in (1, 2):
        train(tiny(data, **SGD, model__attention="gru", devices=devices), tmp_path / str(devices))
    assert_equals_alone(tmp_path / "2", weights(tmp_path / "1"))


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_ends_its_workers(number, devices, data, tmp_path):
    (tmp_path / "run.yaml").write_text(to_yaml(tiny(data, steps=10**6, devices=devices).dump()))
    command = [sys.executable, "-m", "tzoo.cli.main", "train", "run.yaml", "--out", "out"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        metrics = tmp_path / "out" / "metrics.csv"
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size > 500):
            time.sleep(0.1)
        workers = psutil.Process(process.pid).children()
        process.send_signal(number)
        said = process.communicate(timeout=30)[1]  # which waits for the workers to close it, too
    assert len(workers) == (devices if devices > 1 else 0)
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    if number != signal.SIGKILL:
        assert f"saved at step {len(log(tmp_path / 'out'))}." in said
        assert "Traceback" not in said


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_slurm_nodes(strategy, data, tmp_path, alone):
    job = {
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "2",
        "SLURM_NTASKS_PER_NODE": "1",
        "SLURM_LOCALID": "0",
        "SLURM_JOB_ID": "4711",
        "SLURM_JOB_NAME": "train",
        "SLURM_STEP_ID": "0",
        "SLURM_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": str(free_port()),
    }
    run = tiny(data, **SGD, strategy=strategy)
    nodes = [
        Child(train, run, tmp_path, env=job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank})
        for rank in "01"
    ]
    first, second = (node.outcome() for node in nodes)
    assert first.metrics == second.metrics
    assert_equals_alone(tmp_path, alone)


def test_a_batch_script_without_srun_does_not_wait_for_other_tasks(monkeypatch):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}.items():
        monkeypatch.setenv(name, value)
    assert outside_job() is None


def test_devices_that_contradict_the_launcher_are_refused(data, tmp_path):
    with pytest.raises(TzooError, match="asks for 3, and the launcher started 2"):
        on_ranks(2, train, tiny(data, devices=3), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_torchrun_nodes_on_loopback(strategy, data, tmp_path, alone):
    (tmp_path / "run.yaml").write_text(to_yaml(tiny(data, **SGD, strategy=strategy).dump()))
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = ["--no-python", Path(sys.executable).with_name("tzoo"), "train", "run.yaml", "--out=out"]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={n}", *job], cwd=tmp_path) for n in (0, 1)]
    try:
        assert [node.wait(140) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_equals_alone(tmp_path / "out", alone)
