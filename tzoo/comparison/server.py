"""A process that imports everything once, and forks a child for each job.

A child starts in milliseconds, its peak memory is its own, and its crash harms nothing else.
multiprocessing's fork server would do the same, but its children import the user's script again.

Each line of input holds jobs and the shares to run them on. Each line of output is a job's index
with its exit code, or an empty heartbeat, which fails once the parent is gone.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import TextIO

from tzoo.comparison.devices import DeviceSet, join
from tzoo.comparison.job import Job
from tzoo.core import registry

HEARTBEAT_SECONDS = 0.5
# What a trial would otherwise import on its own. No tensor is touched here: neither OpenMP's
# threads nor CUDA survive a fork.
PRELOADED = ("tzoo.training.fitting", "torch._dynamo", "pandas")


def serve(requests: TextIO, answers: TextIO) -> None:
    for module in PRELOADED:
        importlib.import_module(module)
    entries = (entry for kind in registry.kinds() for entry in registry.entries(kind).values())
    for entry in entries:  # not users' parts, whose modules may well compute something
        if entry.built_in and entry.target:
            entry.load().model_rebuild()  # type: ignore[attr-defined]
    gc.freeze()  # else each child's first collection copies every page
    for request in map(json.loads, requests):
        jobs = [Job(**job) for job in request["jobs"]]
        _run_all(
            jobs, [DeviceSet(**share) for share in request["shares"]], request["at_once"], answers
        )


def _run_all(jobs: list[Job], free: list[DeviceSet], at_once: int, answers: TextIO) -> None:
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    waiting = deque(enumerate(jobs))
    running: dict[BaseProcess, tuple[int, list[DeviceSet]]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once and waiting[0][1].devices <= len(free):
                index, job = waiting.popleft()
                held = [free.pop(0) for _ in range(job.devices)]
                child = context.Process(target=_run, args=(job, join(held)))  # type: ignore[attr-defined]
                child.start()
                running[child] = index, held
            wait([child.sentinel for child in running], HEARTBEAT_SECONDS)
            for child in [child for child in running if not child.is_alive()]:
                index, held = running.pop(child)
                free += held
                print(index, child.exitcode, file=answers)
            print(file=answers, flush=True)
    finally:
        for child in running:
            child.terminate()  # it saves a checkpoint first
        for child in running:
            child.join()


def _run(job: Job, share: DeviceSet) -> None:
    share.occupy()
    with job.open_log() as log:  # for what native code and DDP workers print, too
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    with suppress(KeyboardInterrupt):  # the run has saved itself and said so
        job()


if __name__ == "__main__":
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    with suppress(BrokenPipeError, KeyboardInterrupt):
        serve(sys.stdin, channel)
    os._exit(0)  # unloading torch takes a second and saves nothing
