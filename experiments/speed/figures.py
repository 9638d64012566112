"""What a benchmark is told, and the figures that it gives back."""

import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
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
    """The lead of each of tzoo's contenders over the fastest of the others.

    Only tzoo at its defaults is held to the marks.
    """
    ours, peers = _sides(timings)
    best = min(peers, key=lambda name: timings[name].seconds, default=None)
    return [
        Figure(
            work + end,
            best,
            timing.lead_over(timings[best]),
            *_marks(end, must, goal),
            timings=timings,
        )
        for end, timing in ours.items()
        if best
    ]


def memory_shares(work: str, timings: dict[str, Timing], must: float, goal: float) -> list[Figure]:
    """The memory of each of tzoo's contenders as a share of the leanest other's."""
    ours, peers = _sides(timings)
    best = min(peers, key=lambda name: timings[name].memory, default=None)
    return [
        Figure(
            work + end,
            best,
            [t.memory / max(timings[best].memory, 1)],
            *_marks(end, must, goal),
            "x",
            True,
        )
        for end, t in ours.items()
        if best
    ]


def _marks(end: str, must: float | None, goal: float | None) -> tuple[float | None, float | None]:
    return (None, None) if end else (must, goal)


def _sides(timings: dict[str, Timing]) -> tuple[dict[str, Timing], list[str]]:
    """tzoo's timings by what follows "tzoo" in their names, and the names of the peers."""
    ours = {name[4:]: timing for name, timing in timings.items() if name.startswith("tzoo")}
    return ours, [name for name in timings if not name.startswith("tzoo")]
