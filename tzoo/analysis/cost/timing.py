"""The time and memory of one call, and from a few steps the time of a whole run."""

import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor

from tzoo.core.process import environment
from tzoo.models.metadata import SpecialIds
from tzoo.ops.hardware import keeping_freed_memory, synchronize
from tzoo.ops.host import upload
from tzoo.tasks.base import Task
from tzoo.training.choices import choose, pick_device
from tzoo.training.failures import explained
from tzoo.training.setup import Setup

TIMING_SECONDS = 0.25


def estimate_seconds(setup: Setup, threads: int) -> float:
    """How long a run would take with this many threads, from a few steps on its own batches."""
    train, splits = setup.run.train, setup.data.splits
    device, before = pick_device(train), torch.get_num_threads()
    name = "train" if "train" in splits else next(iter(splits))
    size = train.batch_size or len(setup.batches[0][0])
    rows = (
        torch.linspace(0, len(splits[name]) - 1, math.ceil(size / train.accumulate)).long().numpy()
    )
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]), explained(), keeping_freed_memory():
            model, precision = setup.options.build(), choose(setup, device).precision
            model.special, task = SpecialIds(0, 0, 0), setup.run.task
            task.equip(model, setup.data)
            model.to(device)

            def loss(objective: Task = task) -> Tensor:
                batch = task.scored.batch(setup.data, splits[name], rows, rows, setup.options)
                return objective.loss(model, {k: upload(v, device) for k, v in batch.items()}, [])

            with torch.no_grad(), _autocast(device, precision):
                per_example = median_seconds(partial(loss, task.scored), device) / len(rows)
            step = training_step(loss, train.optimizer.settled().build(model), device, precision)
            per_step = median_seconds(step, device) * train.accumulate if train.steps != 0 else 0
    finally:
        torch.set_num_threads(before)
    steps = setup.steps if train.seconds is None else train.seconds / per_step
    validations = math.ceil(steps / setup.eval_every) if steps else 1
    scored = validations * len(splits.get("val", ())) + len(splits.get("test", ()))
    return (steps or 0) * per_step + scored * per_example


def _autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = torch.float16 if precision == "16-mixed" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled="16" in precision)


def training_step(
    loss: Callable[[], Tensor],
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    precision: str,
) -> Callable[[], None]:
    def step() -> None:
        with _autocast(device, precision):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def median_seconds(call: Callable[[], object], device: torch.device, most: int = 30) -> float:
    """The median time of at least three calls, after one warm-up call."""
    times: list[float] = []
    while len(times) < 4 or (sum(times[1:]) < TIMING_SECONDS and len(times) <= most):
        start = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return median(times[1:])


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `call` holds at once. The allocator is asked, so kernels count too."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    quiet = environment({"KINETO_LOG_LEVEL": "6"})  # stops the profiler's start and stop logs
    with quiet, torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0))
