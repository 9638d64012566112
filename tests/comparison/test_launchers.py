"""Trials in real processes."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

import tzoo
from tests.training.runs import After, train
from tzoo import TzooError
from tzoo.comparison.devices import divide, physical_cores
from tzoo.core.documents import to_yaml
from tzoo.training.config import read_run

BLOCKS = """
import json, os, time, torch
from tzoo.blocks.feedforward import Mlp

class Spy(Mlp):
    crashes: bool = False
    hoards: int = 0

    def build(self, stack):
        module = super().build(stack)
        if os.getpid() != int(os.environ["SCRIPT_PID"]):
            module.register_forward_hook(self.note)
        return module

    def note(self, module, inputs, output):
        if self.crashes:
            os.kill(os.getpid(), 9)
        module.hoard = torch.ones(self.hoards)
        with open(os.environ["NOTES"], "a") as notes:
            cores = sorted(os.sched_getaffinity(0))
            print(json.dumps([os.getpid(), cores, time.time()]), file=notes)
"""
SCRIPT = """
import os, tzoo
print("started", flush=True)
os.environ["SCRIPT_PID"] = str(os.getpid())
tzoo.add_registry("registry.yaml")
tzoo.compare("experiment.yaml", "out")
"""

linux = pytest.mark.skipif(sys.platform != "linux", reason="trials are pinned on Linux only")
two_cores = pytest.mark.skipif(len(physical_cores()) < 2, reason="needs two cores")


def variants_in(folder):
    return {it["name"]: it for it in json.loads((folder / "results.json").read_text())["variants"]}


@linux
@two_cores
@pytest.mark.slow
def test_an_unguarded_script_runs_trials_apart_and_outlives_a_crash(base, tmp_path):
    variants = {
        "hoards": {"model.feedforward.hoards": 25_000_000},
        "crashes": {"model.feedforward.crashes": True},
        "plain": {},
        "wide": {"model.dim": 32},
        "ddp": {"train.devices": 2},
    }
    base["model"]["feedforward"], base["train"]["accelerator"] = "spy", "cpu"
    (tmp_path / "spying.py").write_text(BLOCKS)
    (tmp_path / "registry.yaml").write_text("feedforward: {spy: {target: 'spying:Spy'}}")
    (tmp_path / "experiment.yaml").write_text(
        to_yaml({"base": base, "variants": variants, "seeds": 1})
    )
    (tmp_path / "script.py").write_text(SCRIPT)
    env = os.environ | {"NOTES": str(tmp_path / "notes")}
    ran = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (ran.returncode, ran.stdout) == (0, "started\n"), ran.stderr

    found = variants_in(tmp_path / "out")
    assert "ended by a signal" in found["crashes"]["trials"][0]["message"]
    assert found["ddp"]["trials"][0]["hardware"]["devices"] == 2
    assert found["ddp"]["mean"] == pytest.approx(found["plain"]["mean"], rel=1e-4)
    assert found["plain"]["peak_memory_bytes"] + 80e6 < found["hoards"]["peak_memory_bytes"]
    spans = {}
    for pid, cores, when in map(json.loads, (tmp_path / "notes").read_text().splitlines()):
        spans.setdefault((pid, frozenset(cores)), []).append(when)
    widest = max(len(cores) for _, cores in spans)  # the DDP trial's
    singles = [each for each in spans if len(each[1]) < widest]
    assert len(singles) == 3
    for one in singles:
        for other in (other for other in spans if other != one and other[1] & one[1]):
            assert max(spans[one]) < min(spans[other]) or max(spans[other]) < min(spans[one])


@linux
def test_a_killed_command_leaves_a_checkpoint_and_no_process_and_then_resumes(
    base, launched, tmp_path
):
    base["train"] |= {"steps": 150, "eval_every": 150}
    experiment, out = {"base": base, "variants": {"a": {}}, "seeds": 1}, tmp_path / "out"
    (tmp_path / "slow.py").write_text(
        "import time\nfrom tzoo.blocks.feedforward import Mlp\nimport os\n"
        "class Slow(Mlp):\n"
        "    def build(self, stack):\n"
        "        module = super().build(stack)\n"
        "        module.register_forward_hook(lambda *_: time.sleep(float(os.getenv('NAP', 0))))\n"
        "        return module\n"
    )
    (tmp_path / "registry.yaml").write_text("feedforward: {slow: {target: 'slow:Slow'}}")
    tzoo.add_registry(tmp_path / "registry.yaml")
    base["model"]["feedforward"] = "slow"
    (tmp_path / "e.yaml").write_text(to_yaml(experiment))
    command = [sys.executable, "-m", "tzoo.cli.main", "compare", tmp_path / "e.yaml", "--out", out]
    command += ["--registry", tmp_path / "registry.yaml"]
    with psutil.Popen(command, env=os.environ | {"NAP": "0.2"}) as started:
        while not any(log.read_text().count("\n") > 2 for log in out.glob("trials/*/metrics.csv")):
            assert started.poll() is None
            time.sleep(0.05)
        descendants = started.children(recursive=True)
        started.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 60
    while any(map(is_alive, descendants)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    (log,) = out.glob("trials/*/metrics.csv")
    before = log.read_text()
    assert 2 < before.count("\n") < 150
    assert not tzoo.compare(experiment, out).failures
    assert log.read_text().startswith(before)  # with the times of the first attempt


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_slurm_launcher_submits_through_submitit(base, tmp_path, monkeypatch):
    submitit = pytest.importorskip("submitit")
    executor = partial(submitit.AutoExecutor, cluster="local")
    monkeypatch.setattr(submitit, "AutoExecutor", lambda folder, cluster: executor(folder))
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert_runs_on_slurm(base, tmp_path, {"a": {}})


@linux
def test_a_trial_saves_itself_before_submitit_requeues_it(base, tmp_path):
    submitit = pytest.importorskip("submitit")
    requeued_at = []

    class Cluster:
        global_rank = 0

        def _requeue(self, countdown):
            requeued_at.extend(each.name for each in tmp_path.glob("run/checkpoints/step-*"))

    delayed = submitit.helpers.DelayedSubmission(submitit.helpers.FunctionSequence())
    delayed.set_timeout(60, 3)
    paths = SimpleNamespace(submitted_pickle=tmp_path / "job.pkl")
    handler = submitit.core.job_environment.SignalHandler(Cluster(), paths, delayed)
    base["train"] |= {"steps": 5, "workers": 1}
    earlier = set(multiprocessing.active_children())

    def warn_every_process(module):
        workers = set(multiprocessing.active_children()) - earlier
        for process in [*workers, multiprocessing.current_process()]:
            os.kill(process.pid, signal.SIGUSR2)

    previous = signal.signal(signal.SIGUSR2, handler.checkpoint_and_try_requeue)
    try:
        with pytest.raises(SystemExit):
            train(read_run(base), tmp_path / "run", After(2, warn_every_process))
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert requeued_at == ["step-00000002"]


@pytest.mark.slow
@pytest.mark.skipif("TZOO_TEST_SLURM" not in os.environ, reason="set TZOO_TEST_SLURM on a cluster")
def test_trials_run_on_a_real_slurm_cluster(base, tmp_path):
    variants = {"a": {}, "b": {"model.dim": 32}, "ddp": {"train.devices": 2}}
    found = assert_runs_on_slurm(base, tmp_path, variants)
    assert [it["trials"][0]["hardware"]["devices"] for it in found.variants] == [1, 1, 2]
    with pytest.raises(TzooError, match="Slurm refused"):
        assert_runs_on_slurm(base, tmp_path / "other", variants, slurm={"partition": "nowhere"})


def assert_runs_on_slurm(base, out, variants, **more):
    experiment = {"base": base, "variants": variants, "seeds": 1, **more}
    found = tzoo.compare(experiment, out / "out", launcher="slurm")
    assert not found.failures
    assert len(list(out.glob("out/logs/*_result.pkl"))) == len(variants)
    return found


@pytest.mark.slow
def test_the_overhead_of_a_trial_is_under_half_a_second(base, tmp_path):
    grid = {"model.position": ["rotary", "alibi", "learned", "sinusoidal", "none"]}
    (tmp_path / "e.yaml").write_text(to_yaml({"base": base, "grid": grid, "seeds": 10}))
    command = [sys.executable, "-m", "tzoo.cli.main", "compare", tmp_path / "e.yaml", "--jobs=1"]
    began = time.monotonic()
    subprocess.run([*command, "--out", tmp_path / "out"], check=True, capture_output=True)
    whole = time.monotonic() - began
    training = sum(10 * variant["seconds"] for variant in variants_in(tmp_path / "out").values())
    print(f"50 trials, one at a time: {whole:.1f} s in all, {training:.1f} s of it in steps")
    assert (whole - training) / 50 < 0.5


def test_shares_have_no_core_in_common_and_take_gpus_in_turn():
    shares = divide(list(range(7)), ["2", "3", "5"], 3)
    assert [(it.cores, it.gpus) for it in shares] == [
        ([0, 1], ["2"]),
        ([2, 3], ["3"]),
        ([4, 5], ["5"]),
    ]
    assert [it.gpus for it in divide(list(range(7)), ["2", "3"], 3)] == [["2"], ["3"], ["2"]]
    with pytest.raises(TzooError, match="need as many cores"):
        divide([0, 1], [], 3)


@pytest.mark.gpu
def test_trials_run_on_gpus(base, tmp_path):
    found = tzoo.compare({"base": base, "grid": {"model.dim": [16, 32]}}, tmp_path / "out")
    assert not found.failures
    assert "CPU" not in found.variants[0]["trials"][0]["hardware"]["device"]
