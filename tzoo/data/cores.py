"""Spreads the reading and decoding of files over the cores."""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from tzoo.core.errors import TzooError
from tzoo.ops.hardware import usable_cpus

T = TypeVar("T")
R = TypeVar("R")

_MOST_PROCESSES = 16


def in_threads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """On as many threads as torch has, which is one in a worker. Pillow releases the GIL."""
    if (count := min(torch.get_num_threads(), len(items))) < 2:
        return [*map(work, items)]
    with ThreadPoolExecutor(count) as threads:
        return [*threads.map(work, items)]


def in_processes(work: Callable[[T], R], jobs: Sequence[T], worth_it: bool) -> Iterator[R]:
    """In forked workers where that is safe: other ways would run the user's script again."""
    count = min(usable_cpus(), len(jobs), _MOST_PROCESSES)
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if not (worth_it and may_fork and count > 1):
        yield from map(work, jobs)
        return

    def attempt(job: Any) -> R | TzooError:
        try:
            return work(job)
        except TzooError as error:  # raised in a worker, it would come back inside a traceback
            return error

    # Unlike a process pool's, a DataLoader's workers end when their parent is killed.
    for result in DataLoader[Any](
        jobs,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=attempt,
        num_workers=count,
        multiprocessing_context="fork",
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # or it would draw from the caller's
    ):
        if isinstance(result, TzooError):
            raise result
        yield result


def _start_worker(_: int) -> None:
    gc.freeze()  # freeing the parent's garbage could call CUDA, which ends a forked process
    signal.signal(signal.SIGINT, signal.SIG_IGN)
