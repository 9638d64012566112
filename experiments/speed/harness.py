"""Times contenders side by side: each in a process of its own, taking turns on the same cores.

A contender's memory is its peak during the timed turns, above what it held at `ticks.begin()`, or
else at its first tick. What the compiler frees again does not count; what it keeps, does.
"""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Self

import memory
import torch

from tzoo.cli.output import print_table

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Finished(BaseException):
    """Leaves a contender's loop, even from inside a callback."""


class Ticks(Iterator[None]):
    """Gives a tick for each piece of work that is asked for, and times them."""

    def __init__(self, pipe: Connection) -> None:
        self.notes: dict[str, Any] = {}
        """What the contender adds to its row of the table."""
        self.tokens = 0
        """Where pieces of work differ in size, the contender adds each one's."""
        self._held: int | None = None
        self._ticks = self._turns(pipe)

    def __next__(self) -> None:
        return next(self._ticks)

    def begin(self) -> None:
        """Memory counts from here."""
        memory.release()
        memory.reset_peak()
        self._held = memory.peak()

    def _turns(self, pipe: Connection) -> Iterator[None]:
        if self._held is None:
            self.begin()
        while order := pipe.recv():
            repeats, tidies = order
            if tidies:
                memory.release()
            memory.reset_peak()
            self.tokens, graphs, start = 0, _compiled_graphs(), _now()
            yield from [None] * repeats
            seconds, peak = _now() - start, memory.peak() - self._held
            pipe.send((seconds, self.tokens, peak, _compiled_graphs() - graphs, self.notes))
        raise Finished


Contender = Callable[[Ticks], None]
"""Sets itself up, then does its work once for each tick: `for _ in ticks: step()`.

It must be picklable: a module's function, or a `functools.partial` of one.
"""


def _now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


class Worker:
    """A process that runs one contender after another."""

    def __enter__(self) -> Self:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, far_end = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(far_end,))
        self.process.start()
        far_end.close()
        return self

    def __exit__(self, *_: object) -> None:
        self.pipe.close()
        self.process.join(5)
        self.process.kill()
        self.process.join()

    def answer(self, name: str) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(
                f"'{name}' stopped: see its error, or it ran out of memory"
            ) from None


def _serve(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError):  # the race is over
        while True:
            with suppress(Finished):
                pipe.recv()(Ticks(pipe))
                sys.exit("The contender ended before the race did.")
            pipe.send(None)


def spread(values: Sequence[float], unit: str = "x") -> str:
    """The median and the range."""
    extent = f" ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{unit}{extent}"


@dataclass
class Timing:
    turns: list[float] = field(default_factory=list)
    """Seconds for one piece of work, in each turn."""
    memory: int = 0
    recompiled: int = 0
    """Graphs that were compiled during the timed turns."""
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    def lead_over(self, other: "Timing") -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.turns, other.turns, strict=True)]


def race(
    title: str,
    contenders: Mapping[str, Contender],
    turns: int = 5,
    repeats: int = 3,
    warmup: int = 2,
    per_tokens: int | None = None,
    workers: Sequence[Worker] = (),
) -> dict[str, Timing]:
    """Prints how many times faster the first contender is than each of the others.

    With `per_tokens`, times are scaled to that many. Given `workers` outlive the race.
    """
    timings = {name: Timing() for name in contenders}
    with ExitStack() as started:
        lent = workers or [started.enter_context(Worker()) for _ in contenders]
        lanes = dict(zip(contenders, lent, strict=True))
        for name, worker in lanes.items():  # all import, compile and take a first step at once
            worker.pipe.send(contenders[name])
            worker.pipe.send((1, False))
        for name, worker in lanes.items():
            worker.answer(name)
        for name, worker in lanes.items():
            worker.pipe.send((warmup - 1, warmup > 1))
            worker.answer(name)
        for _ in range(turns):
            for name, worker in lanes.items():
                time.sleep(0.05)  # the previous contender's threads spin for a moment
                worker.pipe.send((repeats, False))
                timing = timings[name]
                seconds, tokens, peak, graphs, timing.notes = worker.answer(name)
                timing.turns.append(seconds / (tokens / per_tokens if per_tokens else repeats))
                timing.memory = max(timing.memory, peak)
                timing.recompiled += graphs
        for name, worker in lanes.items() if workers else ():
            worker.pipe.send(None)
            worker.answer(name)
    _print(title, timings)
    return timings


def _print(title: str, timings: Mapping[str, Timing]) -> None:
    first, ours = next(iter(timings.items()))
    noted = list(dict.fromkeys(key for timing in timings.values() for key in timing.notes))
    rows = [
        [name, f"{t.seconds * 1e3:,.1f}", f"{t.memory / 2**20:,.0f}", spread(ours.lead_over(t))]
        + [t.notes.get(key, "") for key in noted]
        for name, t in timings.items()
    ]
    print_table(("", "ms", "MiB", f"lead of {first}", *noted), rows, title)
    for name, timing in timings.items():
        if timing.recompiled:
            print(f"{name} compiled {timing.recompiled} graphs while it was timed.")
    sys.stdout.flush()
