"""Chooses the device, precision and compilation from the hardware, unless the run sets them."""

import os
import platform
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from tzoo.core.errors import TzooError
from tzoo.ops.attention.dispatch import kernels_used
from tzoo.ops.hardware import has_fast_bf16
from tzoo.training import ranks
from tzoo.training.settings import Train
from tzoo.training.setup import Setup

# Compiling takes some 20 s, and is assumed to save a fifth of a GPU's step. Twice the break-even
# leaves a margin. On a CPU it saves no time and takes more memory.
_SECONDS_THAT_REPAY_COMPILING = 200
_GPU_SPEED = 1e14  # rough sustained FLOP/s in bf16; float32 gives a third of it
_LEAST_SECONDS_PER_BLOCK = 1e-3


class Choices(NamedTuple):
    precision: str
    compile: bool


def pick_device(train: Train) -> torch.device:
    """The device of this process."""
    if train.accelerator == "cpu" or not torch.cuda.is_available():
        if train.accelerator == "cuda":
            raise TzooError("train.accelerator: PyTorch sees no CUDA device. Use 'auto' or 'cpu'.")
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if ranks.joined() else 0)


def count_devices(train: Train, job: Mapping[str, str] | None = None) -> tuple[int, int]:
    """The processes on this node and on all nodes; `job` is what torchrun or Slurm started."""
    gpus = torch.cuda.device_count() if pick_device(train).type == "cuda" else 0
    if job:
        local, total = int(job["LOCAL_WORLD_SIZE"]), int(job["WORLD_SIZE"])
        if train.devices not in ("auto", local, total):
            raise TzooError(
                f"train.devices: the run asks for {train.devices}, and the launcher started "
                f"{local} on each node. Set train.devices=auto."
            )
    elif train.devices == "auto":
        local = total = min(gpus, train.batch_size or gpus) or 1
    else:
        local = total = train.devices
    if 0 < gpus < local:
        raise TzooError(
            f"train.devices: {local} processes on this node need as many GPUs, and {gpus} are "
            "visible. Set train.devices=auto; under Slurm, ask for --gpus-per-node."
        )
    return local, total


def choose(setup: Setup, device: torch.device) -> Choices:
    train, precision = setup.run.train, str(setup.run.train.precision)
    if precision == "auto":
        # Evaluation alone gives the exact figure of the weights as they are stored.
        precision = "bf16-mixed" if train.steps != 0 and has_fast_bf16(device) else "32-true"
    if precision == "16-mixed" and device.type == "cpu":
        raise TzooError("train.precision: 16-mixed needs a GPU. Use bf16-mixed or 32-true.")
    if train.compile is True and not can_compile(device):
        raise TzooError(
            "train.compile: compiling needs a C++ compiler, and on a GPU Triton. "
            "Install them, or set train.compile=false."
        )
    compiles = train.compile is True or (
        train.compile == "auto"
        and device.type == "cuda"
        and _expected_seconds(setup, precision) > _SECONDS_THAT_REPAY_COMPILING
        and can_compile(device)
    )
    return Choices(precision, compiles)


def describe_hardware(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        features = [torch.backends.cpu.get_cpu_capability(), *["bf16"] * has_fast_bf16(device)]
        name = f"{platform.machine()} CPU ({', '.join(features)})"
    return {"device": name, "threads": torch.get_num_threads(), "system": platform.system()}


@contextmanager
def noting_kernels(names: list[str], training: bool) -> Iterator[None]:
    """Adds each attention kernel that runs to `names`: it is picked for each call, by shape."""
    with kernels_used(training) as used:
        yield
    names += [name for name in used if name not in names]


def can_compile(device: torch.device) -> bool:
    compiler = os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")
    return bool(shutil.which(compiler) and (device.type == "cpu" or find_spec("triton")))


def _expected_seconds(setup: Setup, precision: str) -> float:
    """Estimates the run's seconds in the Transformer blocks, which are what gets compiled."""
    if not setup.steps:
        return setup.run.train.seconds or 0
    blocks = list(setup.outline.blocks())
    weights = sum(parameter.numel() for block in blocks for parameter in block.parameters())
    speed = _GPU_SPEED * ranks.size() / (1 if "16" in precision else 3)
    step = max(6 * weights * setup.tokens_per_step / speed, len(blocks) * _LEAST_SECONDS_PER_BLOCK)
    return setup.steps * step
