"""The cores or GPUs that trials run on. No two trials ever hold the same core."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from tzoo.core.errors import TzooError
from tzoo.ops.hardware import default_device

APPLE_GPU = "mps"


@dataclass(frozen=True)
class DeviceSet:
    """The cores and GPUs of one trial."""

    cores: list[int]
    gpus: list[str]

    @property
    def threads(self) -> int:
        """The number of threads: one for each core, unless OMP_NUM_THREADS asks for fewer."""
        return min(len(self.cores), torch.get_num_threads())

    def occupy(self) -> None:
        """Restricts this process and its children to these cores and GPUs."""
        if self.gpus and self.gpus != [APPLE_GPU]:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, self.cores)
        os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(self.threads)
        torch.set_num_threads(self.threads)


def seconds_queued() -> float:
    """The seconds that this thread has waited in the run queue. It is 0 except on Linux."""
    figures = Path("/proc/thread-self/schedstat")
    return int(figures.read_text().split()[1]) / 1e9 if figures.exists() else 0


def physical_cores() -> list[int]:
    """One logical CPU for each physical core that this process may use."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(psutil.cpu_count(logical=False) or 1))
    by_core = {}
    for processor in sorted(os.sched_getaffinity(0), reverse=True):
        siblings = Path(f"/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list")
        by_core[siblings.read_text() if siblings.exists() else str(processor)] = processor
    return sorted(by_core.values())


def visible_gpus() -> list[str]:
    if (kind := default_device().type) != "cuda":
        return [APPLE_GPU] if kind == "mps" else []
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return [named[index] if named[0] else str(index) for index in range(torch.cuda.device_count())]


def gpu_memory() -> int:
    """The bytes of the smallest GPU."""
    if not torch.cuda.is_available():
        return torch.mps.recommended_max_memory()
    cards = range(torch.cuda.device_count())
    return min(torch.cuda.get_device_properties(index).total_memory for index in cards)


def divide(cores: list[int], gpus: list[str], count: int) -> list[DeviceSet]:
    """Divides the machine into `count` equal sets of cores, which take any GPUs in turn."""
    if count > max(len(cores), len(gpus)):
        raise TzooError(
            f"{count} trials or devices at once need as many cores, and there are {len(cores)}. "
            "Lower --jobs or train.devices."
        )
    width = max(len(cores) // count, 1)
    return [
        DeviceSet(
            (cores * count)[index * width : (index + 1) * width], (gpus * count)[index : index + 1]
        )
        for index in range(count)
    ]


def join(shares: list[DeviceSet]) -> DeviceSet:
    gpus = dict.fromkeys(gpu for share in shares for gpu in share.gpus)
    return DeviceSet([core for share in shares for core in share.cores], [*gpus])
