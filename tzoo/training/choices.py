"""Chooses the device, precision and compilation from the hardware, unless the run sets them."""

import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from tzoo.core.errors import TzooError
from tzoo.ops import compiling
from tzoo.ops.attention.dispatch import kernels_used
from tzoo.ops.hardware import default_device, has_fast_bf16, has_fast_fp16, lacking_kernels
from tzoo.training import ranks
from tzoo.training.launch import outside_job
from tzoo.training.settings import Train
from tzoo.training.setup import Setup

# Compiling takes some 20 s, and is assumed to save a fifth of a GPU's step. Twice the break-even
# leaves a margin. On a CPU it saves no time and takes more memory.
_SECONDS_THAT_REPAY_COMPILING = 200
_GPU_SPEED = 1e14  # rough sustained FLOP/s in bf16; float32 gives a third of it
_LEAST_SECONDS_PER_BLOCK = 1e-3
# These checkpoints were trained in bfloat16, and their activations pass float16's largest number.
_OVERFLOW_IN_FP16 = ("t5", "mt5", "gemma")
# These were trained in float16, and bfloat16 is too coarse: Pythia-70M's loss rises by 1.7 or more.
_NEED_FINER_THAN_BF16 = ("gpt_neox",)


class Choices(NamedTuple):
    precision: str
    compile: bool


def pick_device(train: Train) -> torch.device:
    """The device of this process."""
    asked = train.accelerator
    if asked == "cuda" and not torch.cuda.is_available():
        raise TzooError("train.accelerator: PyTorch sees no CUDA device. Use 'auto' or 'cpu'.")
    if asked == "mps" and not torch.backends.mps.is_available():
        raise TzooError("train.accelerator: PyTorch sees no Apple GPU. Use 'auto' or 'cpu'.")
    kind = default_device().type if asked == "auto" else asked
    if kind == "mps" and (lacking := _beyond_mps(train)):
        if asked == "mps":
            raise TzooError(f"train.accelerator: Apple's GPU has no {lacking}. Use 'cpu'.")
        kind = "cpu"
    if kind == "cpu":
        return torch.device("cpu")
    return torch.device(kind, torch.cuda.current_device() if ranks.joined() else 0)


def _beyond_mps(train: Train) -> str | None:
    if train.precision == "64-true":
        return "float64"
    several = train.devices not in ("auto", 1) or train.strategy != "ddp"
    return "distributed training" if several or ranks.joined() or outside_job() else None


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
    for problem in filter(None, map(lacking_kernels, range(min(gpus, local)))):
        raise TzooError(f"train.accelerator: {problem}")
    return local, total


def choose(setup: Setup, device: torch.device) -> Choices:
    precision = str(setup.run.train.precision)
    if precision == "auto":
        precision = _fastest_precision(setup, device)
    if precision == "16-mixed" and device.type == "cpu":
        raise TzooError("train.precision: 16-mixed needs a GPU. Use bf16-mixed or 32-true.")
    return Choices(precision, _compiles(setup, device, precision))


def _compiles(setup: Setup, device: torch.device, precision: str) -> bool:
    asked = setup.run.train.compile
    repays = asked == "auto" and device.type == "cuda"
    repays = repays and _expected_seconds(setup, precision) > _SECONDS_THAT_REPAY_COMPILING
    if not (asked is True or repays):
        return False
    if not (missing := compiling.missing_tool(device)):
        return True
    if asked is True:
        raise TzooError(f"train.compile: {missing}. Install it, or set train.compile=false.")
    compiling.notice("The model's layers", missing)
    return False


def _fastest_precision(setup: Setup, device: torch.device) -> str:
    train, origin = setup.run.train, setup.start and setup.start.origin
    if train.steps == 0:  # evaluation alone gives the exact figure of the weights as stored
        return "32-true"
    if has_fast_bf16(device) and not (origin and origin.model_type in _NEED_FINER_THAN_BF16):
        return "bf16-mixed"
    overflows = origin and origin.model_type.startswith(_OVERFLOW_IN_FP16)
    safe = train.strategy == "ddp" and not overflows  # sharded gradients have no loss scaler
    return "16-mixed" if safe and has_fast_fp16(device) else "32-true"


def describe_hardware(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "mps":
        name = "Apple GPU"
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


def _expected_seconds(setup: Setup, precision: str) -> float:
    """Estimates the run's seconds in the Transformer blocks, which are what gets compiled."""
    if not setup.steps:
        return setup.run.train.seconds or 0
    blocks = list(setup.outline.blocks())
    weights = sum(parameter.numel() for block in blocks for parameter in block.parameters())
    speed = _GPU_SPEED * ranks.size() / (1 if "16" in precision else 3)
    step = max(6 * weights * setup.tokens_per_step / speed, len(blocks) * _LEAST_SECONDS_PER_BLOCK)
    return setup.steps * step
