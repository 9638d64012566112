"""Runs a function in one worker process per device, or joins a job of torchrun or Slurm.

The workers are started as this module, never as the user's script, so a script without a main
guard, a notebook and a test can all train on several devices.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tzoo.core import handover
from tzoo.core.errors import TzooError, reporting_os_errors
from tzoo.core.process import survive_closed_pipes
from tzoo.training import ranks
from tzoo.training.failures import RESUME, Interrupted, explained, noting_signals

T = TypeVar("T")

_GRACE_SECONDS = 2.0
# Ranks wait while the first one hashes a saved model, which can outlast NCCL's ten minutes.
_PATIENCE = timedelta(hours=1)


def outside_job() -> dict[str, str] | None:
    """torchrun's variables for this process, if torchrun or srun started it as one of a job."""
    env = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= env.keys():
        size = env["WORLD_SIZE"]
        return {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": env.get("LOCAL_WORLD_SIZE", size)}
    in_batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    if int(env.get("SLURM_NTASKS", 1)) == 1 or "SLURM_PROCID" not in env or in_batch_script:
        return None
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    if not SLURMEnvironment.detect():  # an interactive shell
        return None
    slurm = SLURMEnvironment(auto_requeue=False)
    found = {
        "RANK": slurm.global_rank(),
        "WORLD_SIZE": slurm.world_size(),
        "LOCAL_RANK": slurm.local_rank(),
        "LOCAL_WORLD_SIZE": slurm.world_size() // int(env.get("SLURM_NNODES", 1)),
        "GROUP_RANK": slurm.node_rank(),
        "MASTER_ADDR": slurm.main_address,
        "MASTER_PORT": slurm.main_port,
    }
    return {name: str(value) for name, value in found.items()}


def join(accelerator: str, rendezvous: str = "env://") -> None:
    """Makes this process the rank that its variables name, for the rest of its life."""
    if ranks.joined():
        return
    device = None
    if accelerator == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "nccl" if device else "gloo"
    dist.init_process_group(
        backend, rendezvous, rank=rank, world_size=size, device_id=device, timeout=_PATIENCE
    )


def launch(function: Callable[[], T], count: int, accelerator: str = "cpu") -> T:
    """Calls `function` in `count` joined workers. Gives rank 0's result, or raises its error."""
    try:
        job = handover.pickled(function)
    except (TypeError, pickle.PicklingError) as error:
        raise TzooError(
            f"each device's process needs a copy of the loggers and callbacks, but: {error}. "
            "Open files and connections in their `setup`, not in `__init__`."
        ) from None
    noted: list[int] = []
    with (
        tempfile.TemporaryDirectory(prefix="tzoo-") as name,
        noting_signals(noted),
    ):
        folder = Path(name)
        (folder / "job").write_bytes(job)
        (folder / "registry").write_text(handover.pack())
        with _workers(folder, count, accelerator) as workers:
            _supervise(workers, noted)
            codes = [worker.poll() for worker in workers]
        return _outcome(folder, codes, noted)


@contextlib.contextmanager
def _workers(folder: Path, count: int, accelerator: str) -> Iterator[list[subprocess.Popen]]:
    shared = {
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "GROUP_RANK": 0,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,  # unused, as they meet through a file, but Lightning asks for it
        "OMP_NUM_THREADS": max(1, torch.get_num_threads() // count),
    }
    # DDP would warn that it was told to look for unused parameters and found none.
    shared["TORCH_CPP_LOG_LEVEL"] = os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")
    if sys.platform == "linux":
        shared["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-P", "-m", __name__, str(folder), accelerator]
    workers: list[subprocess.Popen] = []
    try:
        for rank in range(count):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank}
            env = os.environ | {name: str(value) for name, value in own.items()}
            # In a session of its own, a worker hears of Ctrl-C once, from here.
            workers.append(
                subprocess.Popen(command, env=env, stdin=subprocess.PIPE, start_new_session=True)
            )
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def _supervise(workers: list[subprocess.Popen], noted: list[int]) -> None:
    """Returns when all have ended, or shortly after one has failed. Passes signals on."""
    deadline, passed = float("inf"), 0
    while time.monotonic() < deadline and None in (codes := [w.poll() for w in workers]):
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if len(noted) > passed:
            passed = len(noted)
            for worker in workers:
                worker.terminate()
        time.sleep(0.02)


def _outcome(folder: Path, codes: list[int | None], noted: list[int]) -> Any:
    ended = (folder / f"outcome-{rank}" for rank, code in enumerate(codes) if code in (0, 1))
    files = list(filter(Path.exists, ended))
    outcomes = [pickle.loads(file.read_bytes()) for file in files]  # written by our own workers
    if codes == [0] * len(codes) and not noted:
        return outcomes[0]
    for outcome in outcomes:
        if isinstance(outcome, Interrupted):
            raise Interrupted(noted[0] if noted else outcome.args[0], outcome.args[1])
    if noted:
        raise Interrupted(noted[0], None)
    for rank, code in enumerate(codes):
        if code and code < 0:
            cause = " (the system does that when memory runs out)" if code == -9 else ""
            raise TzooError(
                f"rank {rank} was killed by {signal.Signals(-code).name}{cause}. {RESUME}"
            )
        if code and folder / f"outcome-{rank}" not in files:
            raise TzooError(f"rank {rank} failed with the error printed above. {RESUME}")
    # The first to fail is the cause; the others only lost contact with it.
    failed = [file for file, it in zip(files, outcomes, strict=True) if isinstance(it, TzooError)]
    raise outcomes[files.index(min(failed, key=lambda file: file.stat().st_mtime_ns))]


def _work(folder: Path, accelerator: str) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    survive_closed_pipes()
    handover.unpack((folder / "registry").read_text(), load=True)  # the job may hold their parts
    try:
        with reporting_os_errors(), explained():
            join(accelerator, (folder / "rendezvous").as_uri())
            outcome = pickle.loads((folder / "job").read_bytes())()
    except (TzooError, Interrupted) as error:
        outcome = error
    (folder / f"outcome-{os.environ['RANK']}").write_bytes(pickle.dumps(outcome))
    if not isinstance(outcome, Exception):
        ranks.gathered(None)  # nobody leaves while another still reads from it
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(isinstance(outcome, Exception))  # tidying up after a lost peer can hang


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


if __name__ == "__main__":
    _work(Path(sys.argv[1]), sys.argv[2])
