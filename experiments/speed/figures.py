"""What a benchmark is told, and the figures that it gives back."""

import re
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from harness import Contender, Timing
from workload import Workload


@dataclass(frozen=True)
class Settings:
    scratch: Path
    only: str = ""
    turns: int | None = None
    toy: bool = False
    whole_epoch: bool = False
    peak_tflops: float = 989.0

    def wants(self, name: str) -> bool:
        return bool(re.search(self.only, name))

    def chosen(self, contenders: Mapping[str, Contender]) -> dict[str, Contender]:
        if chosen := {name: each for name, each in contenders.items() if self.wants(name)}:
            return chosen
        raise RuntimeError(f"--only matches none of: {'; '.join(contenders)}")

    def sized(self, work: Workload) -> Workload:
        return work.toy() if self.toy else work


@dataclass
class Figure:
    work: str
    against: str
    values: list[float]
    """One for each turn."""
    must: float | None = None
    goal: float | None = None
    unit: str = "x"
    at_most: bool = False
    timings: dict[str, Timing] = field(default_factory=dict)

    @property
    def met(self) -> str:
        """By the median."""
        median = statistics.median(self.values)
        for word, mark in (("goal", self.goal), ("yes", self.must)):
            if mark and (median <= mark if self.at_most else median >= mark):
                return word
        return "NO" if self.must else ""


def leads(
    work: str, timings: dict[str, Timing], must: float | None, goal: float | None = None
) -> list[Figure]:
    """The lead of each of tzoo's contenders over the fastest of the others."""
    figure = partial(Figure, timings=timings)
    return _against_best(work, timings, "seconds", Timing.lead_over, figure, (must, goal))


def memory_shares(work: str, timings: dict[str, Timing], must: float, goal: float) -> list[Figure]:
    """The memory of each of tzoo's contenders as a share of the leanest other's."""

    def share(ours: Timing, theirs: Timing) -> list[float]:
        return [ours.memory / max(theirs.memory, 1)]

    figure = partial(Figure, at_most=True)
    return _against_best(work, timings, "memory", share, figure, (must, goal))


def _against_best(
    work: str,
    timings: dict[str, Timing],
    cost: str,
    compare: Callable[[Timing, Timing], list[float]],
    figure: Callable[..., Figure],
    marks: tuple[float | None, float | None],
) -> list[Figure]:
    """Each "tzoo" contender against the peer of least `cost`. Only the default has the marks."""
    ours = {name[4:]: timing for name, timing in timings.items() if name.startswith("tzoo")}
    peers = (name for name in timings if not name.startswith("tzoo"))
    best = min(peers, key=lambda name: getattr(timings[name], cost), default=None)
    return [
        figure(work + end, best, compare(timing, timings[best]), *(() if end else marks))
        for end, timing in ours.items()
        if best
    ]
