"""Refusing a model that cannot fit, and measuring what a run takes."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tzoo.core.errors import TzooError
from tzoo.ops.hardware import release_freed_memory
from tzoo.training.optimizers import trainable
from tzoo.training.setup import Setup

_BYTES = {"64-true": 8, "bf16-true": 2}


def host_limit() -> int:
    """The machine's memory, or less under the limit of a container or a Slurm job."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().splitlines()[-1].split(":/", 1)[1])
        files = [Path("/sys/fs/cgroup", group, "memory.max") for group in (own, *own.parents)]
        files.append(Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
        texts = [file.read_text().strip() for file in files if file.exists()]
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def refuse_if_too_big(
    setup: Setup, device: torch.device, trains: bool, ranks: int = 1, local_ranks: int = 1
) -> None:
    """Counts weights, gradients and optimizer state, which no batch size can lower."""
    train, model = setup.run.train, setup.outline
    weights = sum(parameter.numel() for parameter in model.parameters())
    values: float = weights
    if trains:
        # For each trained value: its gradient, and under bf16-true its rounding error and a copy.
        copies = 3 if train.precision == "bf16-true" else 1
        if train.ema:
            copies += 2 if train.precision == "bf16-true" else 1  # it is kept in float32
        values += copies * sum(p.numel() for p in trainable(model))
        values += train.optimizer.state_size(model)
    whole = weights
    if train.shards:  # what is outside the layers is gathered throughout, and the layers in turn
        layers = [sum(p.numel() for p in layer.parameters()) for layer in model.blocks()]
        whole = weights - sum(layers) + max(layers)
        values = values / (local_ranks if train.strategy == "hsdp" else ranks) + whole
    needed = values * _BYTES.get(train.precision, 4)
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        demands = [(needed, memory, "a GPU"), (4 * whole * local_ranks, host_limit(), "the host")]
    else:
        demands = [(needed * local_ranks, host_limit(), "this machine")]
    if trains and _least_activations(setup) / ranks > demands[0][1]:
        raise TzooError(
            f"train: one pass over a batch this large cannot fit in the memory of {demands[0][2]}. "
            "Lower the batch, or raise train.accumulate."
        )
    for demand, available, where in demands:
        if demand > available:
            held = "weights, gradients and optimizer state" if trains else "weights"
            raise TzooError(
                f"model: {weights:,} parameters need {demand / 2**30:,.1f} GiB of memory for "
                f"{held}, and {where} has {available / 2**30:,.1f} GiB. Make the model smaller, "
                "train less of it (train.lora, train.freeze), or shard it (train.strategy=fsdp)."
            )


def _least_activations(setup: Setup) -> float:
    """In bytes: each layer's input, in 16 bits, which even recomputation keeps."""
    train, split, model = setup.run.train, setup.data.splits["train"], setup.options
    length = (split.width or 1) if split.lengths is None else split.lengths.mean()
    tokens = (train.batch_size or 0) * length
    return 2 * tokens * model.dim * model.depth / train.accumulate


@contextmanager
def capped(device: torch.device) -> Iterator[None]:
    """Makes running out of memory an error. Linux would instead kill the process, silently."""
    if device.type != "cpu" or sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    own = psutil.Process().memory_info()
    free = min(psutil.virtual_memory().available, host_limit() - (own.rss - own.shared))
    # The limit counts reserved address space too, such as the stacks of threads yet to start.
    cap = own.data + free + psutil.swap_memory().free + torch.get_num_threads() * 2**26
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft < 0 else min(soft, cap), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


class PeakMemory:
    """The most memory taken since it was made: by tensors on a GPU, by the process on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.process, self.peak = device, psutil.Process(), 0
        if device.type == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats(device)
        release_freed_memory()  # or this run would reuse an earlier one's pages, uncounted
        self.start = self._used()

    def read(self) -> None:
        self.peak = max(self.peak, self._used() - self.start)

    def _used(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if self.device.type == "mps":
            return torch.mps.current_allocated_memory()
        info = self.process.memory_info()
        return info.rss - getattr(info, "shared", 0)  # without libraries and mapped data
