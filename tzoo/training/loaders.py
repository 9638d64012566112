"""The batches of one rank. They depend on the step alone, so a run resumes anywhere."""

import gc
import itertools
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tzoo.core.errors import TzooError
from tzoo.data.base import Batch
from tzoo.data.batching import evaluation_batches
from tzoo.ops.host import upload
from tzoo.training.parcels import parcel
from tzoo.training.setup import Setup


@dataclass
class MicroBatch:
    """What one device computes in one pass."""

    batch: Batch
    rows: np.ndarray
    """Empty in a dummy micro-batch, which keeps ranks in sync and has a loss weight of zero."""
    seed: int = 0
    """For dropout."""
    opens_step: bool = True
    # Over all of this rank's micro-batches in the step.
    count: int = 0
    tokens: int = 0
    transform: Callable[[Tensor], Tensor] | None = None
    """Set while the images are still uint8, which is a quarter as much to copy."""

    @classmethod
    def read(cls, setup: Setup, split: str, rows: np.ndarray, seeds: np.ndarray) -> Self:
        task, data = setup.run.task, setup.data
        if not (task.passes_images_on and (found := data.splits[split].as_bytes())):
            return cls(setup.batch(split, rows, seeds), rows)
        examples, transform = found
        data = replace(data, splits=data.splits | {split: examples})
        batch = task.batch(data, examples, rows, seeds, setup.options)
        return cls(batch, rows, transform=partial(transform, seeds))

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> Self:
        """As the model reads it: on `device`, with images augmented, normalized and in `dtype`."""
        moved = {key: upload(value, device) for key, value in self.batch.items()}
        if (pixels := moved.get("pixel_values")) is not None:
            moved["pixel_values"] = (self.transform(pixels) if self.transform else pixels).to(dtype)
        return replace(self, batch=moved, transform=None)

    def pin_memory(self) -> Self:
        return replace(self, batch={key: value.pin_memory() for key, value in self.batch.items()})


@dataclass
class StepDataset(Dataset):
    """Item n is this rank's part of global batch n, as `accumulate` micro-batches."""

    setup: Setup
    rank: int
    ranks: int
    accumulate: int

    def __getitem__(self, step: int) -> list[MicroBatch] | TzooError:
        try:
            return self.micro_batches(step)
        except TzooError as error:  # raised in a worker, it would come back inside a traceback
            return error

    def micro_batches(self, step: int) -> list[MicroBatch]:
        setup, slots = self.setup, self.ranks * self.accumulate
        rows, seeds = setup.batches[step]
        micro_batches: list[MicroBatch] = []
        # Every n-th row, so that rows sorted by length load the devices evenly.
        dealt = np.arange(len(rows)) // setup.run.task.rows_together % slots
        for slot in range(self.rank, slots, self.ranks):
            share = dealt == slot
            own = share if share.any() else slice(1)
            seed = np.random.SeedSequence([setup.run.train.seed, 2, step, slot]).generate_state(1)
            read = MicroBatch.read(setup, "train", rows[own], seeds[own])
            micro_batches.append(
                replace(read, rows=rows[share], seed=int(seed[0]), opens_step=slot == self.rank)
            )
        real = [micro_batch.batch for micro_batch in micro_batches if len(micro_batch.rows)]
        micro_batches[0].count = sum(map(setup.run.task.count, real))
        micro_batches[0].tokens = sum(map(setup.count_tokens, real))
        return micro_batches


@dataclass
class TrainingLoader:
    """The whole run as one Lightning epoch, from whichever step it has reached."""

    steps: StepDataset
    reached: Callable[[], int]
    workers: int
    pinned: bool

    def __len__(self) -> int:
        setup = self.steps.setup
        if setup.steps is None or setup.run.train.tokens:
            raise TypeError("a budget of tokens or seconds has no fixed number of steps")
        return setup.steps * self.steps.accumulate

    def __iter__(self) -> Iterator[MicroBatch]:
        order = itertools.count(self.reached())
        source: Iterator[list[MicroBatch] | TzooError] = map(self.steps.__getitem__, order)
        if self.workers:
            source = iter(
                DataLoader(
                    self.steps,
                    batch_size=None,
                    collate_fn=_for_the_parent,
                    sampler=order,
                    num_workers=self.workers,
                    pin_memory=self.pinned,
                    # Forked where that is safe: other ways would run the user's script again.
                    multiprocessing_context="fork" if sys.platform == "linux" else None,
                    worker_init_fn=_start_worker,
                )
            )
        for micro_batches in source:
            if isinstance(micro_batches, TzooError):
                raise micro_batches
            yield from micro_batches


def _for_the_parent(step: list[MicroBatch] | TzooError) -> list[MicroBatch] | TzooError:
    if isinstance(step, TzooError):
        return step
    return [replace(it, batch={key: parcel(x) for key, x in it.batch.items()}) for it in step]


def _start_worker(_: int) -> None:
    gc.freeze()  # freeing the parent's garbage could call CUDA, which ends a forked process
    _leave_signals_to_parent()


def _leave_signals_to_parent() -> None:
    """Ctrl-C and Slurm signal every process, and the trainer needs these until it has saved."""

    def obey_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=obey_parent, daemon=True).start()


class EvaluationLoader:
    """Each rank takes whole batches, so that the number of ranks changes no example's result."""

    def __init__(self, setup: Setup, split: str, rank: int, ranks: int) -> None:
        train = setup.run.train
        size, tokens = (
            limit and math.ceil(limit / train.accumulate)
            for limit in (train.batch_size, train.batch_tokens)
        )
        if train.eval_batch_size:
            size, tokens = train.eval_batch_size, None
        batches = evaluation_batches(setup.data.splits[split], size, tokens)
        self.setup, self.split, self.own = setup, split, batches[rank::ranks]
        self.length = math.ceil(len(batches) / ranks)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[MicroBatch]:
        for rows, seeds in self.own:
            yield MicroBatch.read(self.setup, self.split, rows, seeds)
        if len(self.own) < self.length:
            yield MicroBatch({}, np.arange(0))
