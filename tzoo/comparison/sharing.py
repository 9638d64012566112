"""Several trials on one GPU, which a small one would leave mostly idle."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from tzoo.comparison.devices import DeviceSet, gpu_memory, join
from tzoo.comparison.job import Job
from tzoo.comparison.launchers import Endings
from tzoo.comparison.plan import Stage
from tzoo.training.memory import host_limit

MOST_ON_A_GPU = 8
# Beside its tensors, a process holds CUDA's context on the card and its libraries on the host.
_CONTEXT_BYTES, _HOST_BYTES = 1e9, 2e9
_MARGIN = 1.5  # for the allocator's gaps, evaluation, and batches longer than the usual ones
# CUDA's libraries often report a full card as a failure to start.
_LACK_OF_MEMORY = re.compile(r"memory|CUBLAS_STATUS|CUDNN_STATUS", re.IGNORECASE)


def why_alone(stages: Sequence[Stage]) -> str | None:
    """Why these trials cannot share a GPU, if so."""
    if any(stage.config["train"].get("seconds") for stage in stages):
        return "a budget of seconds would buy fewer steps on a shared GPU"
    distributed = (it.devices > 1 or it.config["train"]["strategy"] != "ddp" for it in stages)
    return "a distributed trial needs its GPUs to itself" if any(distributed) else None


def trials_per_gpu(stages: Sequence[Stage], cores: int, gpus: int) -> int:
    """As many as fit in the memory of the card and of the host, with a core for each."""
    if why_alone(stages):
        return 1
    on_card = gpu_memory() // (_CONTEXT_BYTES + _MARGIN * max(it.memory_bytes for it in stages))
    on_host = min(psutil.virtual_memory().available, host_limit()) // _HOST_BYTES // gpus
    return int(max(min(on_card, on_host, cores // gpus, MOST_ON_A_GPU), 1))


@dataclass
class Machine:
    """Runs jobs on its shares, and gives up shares of a GPU when memory turns out to lack."""

    launch: Callable[..., Endings]
    shares: list[DeviceSet]
    """They take the GPUs in turn."""

    @property
    def gpus(self) -> int:
        return len({gpu for share in self.shares for gpu in share.gpus})

    def run(self, jobs: list[Job], at_once: int) -> Endings:
        while jobs:
            running = min(at_once, len(self.shares), len(jobs))
            shared, again = 0 < self.gpus < running, []
            marked = [replace(job, shares_gpu=shared) for job in jobs]
            for job, reason in self.launch(marked, self.shares, running):
                if shared and _lacked_memory(job, reason):
                    again.append(job)
                else:
                    yield job, reason
            if jobs := again:  # each resumes from its last checkpoint
                self.shares = self.shares[: self.gpus * max(running // self.gpus // 2, 1)]
            for job in jobs:
                job.outcome.without_failures().write(Path(job.folder))

    def run_alone(self, jobs: list[Job]) -> Endings:
        """Each job gets a whole GPU, with the cores of all of that GPU's shares."""
        whole = [join(self.shares[first :: self.gpus]) for first in range(self.gpus)]
        return self.launch(jobs, whole, len(whole))


def _lacked_memory(job: Job, reason: str) -> bool:
    outcome = job.outcome
    ending = outcome.message if outcome.status == "failed" else "" if job.done else reason
    return any(map(_LACK_OF_MEMORY.search, [ending, *outcome.unscored.values()]))


def record_paces(jobs: list[Job], machine: Machine, say: Callable[[str], None]) -> None:
    """Times each stage once, alone, and gives that pace to all of its seeds that shared a GPU."""
    by_stage: dict[str, dict[str, Job]] = {}
    for job in jobs:
        outcome = job.outcome
        if outcome.shared_gpu and outcome.metrics.get("train/tokens"):
            by_stage.setdefault(job.stage, {})[job.folder] = job
    stages = [[*seeds.values()] for seeds in by_stage.values()]
    if due := [replace(first, paced=True) for first, *_ in stages if not first.outcome.pace]:
        say(f"Timing {len(due)} short runs, each alone on a GPU")
        for _ in machine.run_alone(due):
            pass
    for first, *others in stages:
        for job in others:
            replace(job.outcome, pace=first.outcome.pace, queued=0).write(Path(job.folder))
