"""Charts as plain data, which the page and the figures for a paper each draw in their own way."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from matplotlib.ticker import MaxNLocator

from tzoo.comparison.statistics import Estimate

MOST_TICKS = 6


@dataclass(frozen=True)
class Axis:
    title: str
    start: float
    end: float
    ticks: dict[float, str]
    logarithmic: bool = False

    @classmethod
    def over(
        cls,
        title: str,
        values: Iterable[float],
        show: Callable[[float], str] | None = None,
        padding: float = 0.07,
    ) -> Self:
        least, most = min(values := list(values)), max(values)
        flat = math.isclose(least, most)
        room = (abs(most) / 10 or 1) if flat else (most - least) * padding
        start, end = least - room, most + room
        locator = MaxNLocator(MOST_TICKS, steps=[1, 2, 5, 10])
        ticks = np.round(locator.tick_values(start, end), 12) + 0  # the sum turns -0 into 0
        decimals = max(0, -math.floor(math.log10(np.ptp(ticks) / (len(ticks) - 1) or 1) + 1e-6))
        show = show or (lambda t: f"{t:,.{decimals}f}" if 0 < abs(t) < 1e7 else f"{t:.6g}")
        shown = {t: show(t).replace("-", "−") for t in ticks.tolist() if start <= t <= end}
        return cls(title, start, end, shown)

    @classmethod
    def of_ratios(
        cls,
        title: str,
        ticks: Sequence[int],
        values: Sequence[float],
        show: Callable[[float], str] = "{:,}".format,
    ) -> Self:
        """A logarithmic axis, with as many of the `ticks` as there is room for."""
        room = max(max(values) / min(values), 2) ** 0.07
        start, end = min(values) / room, max(values) * room
        gap = (end / start) ** (1 / (MOST_TICKS + 2))
        kept: list[int] = []
        for tick in sorted(ticks):
            if start <= tick <= end and (not kept or tick >= gap * kept[-1]):
                kept.append(tick)
        return cls(title, start, end, {tick: show(tick) for tick in kept}, logarithmic=True)

    def at(self, value: float) -> float:
        """The position in percent of the axis, so that charts fit any screen at one text size."""
        warp: Callable[[float], float] = math.log if self.logarithmic else float
        share = (warp(value) - warp(self.start)) / (warp(self.end) - warp(self.start))
        return round(100 * min(max(share, -50), 50), 2)


@dataclass(frozen=True)
class Line:
    """One variant's mean over seeds, and the band from its least seed to its greatest."""

    variant: int
    x: np.ndarray
    by_seed: np.ndarray
    """Of shape (seeds, points)."""
    centre: np.ndarray | None = None
    """The mean, if `by_seed` holds only the two edges of the band."""

    @property
    def mean(self) -> np.ndarray:
        return self.by_seed.mean(0) if self.centre is None else self.centre

    @property
    def band(self) -> tuple[np.ndarray, np.ndarray]:
        """The x and y of its outline."""
        return np.r_[self.x, self.x[::-1]], np.r_[self.by_seed.min(0), self.by_seed.max(0)[::-1]]


@dataclass(frozen=True)
class Mark:
    variant: int
    x: float
    y: float
    filled: bool = True


@dataclass(frozen=True)
class Chart:
    name: str
    """The stem of its files in `figures/`."""
    x: Axis
    y: Axis
    lines: list[Line] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    guide: tuple[Sequence[float], Sequence[float]] | None = None
    """The x and y of a dashed line: the Pareto front, or the length of the training rows."""

    @property
    def variants(self) -> list[int]:
        return sorted({line.variant for line in self.lines} | {mark.variant for mark in self.marks})

    def points(self, xs: Iterable[float], ys: Iterable[float]) -> str:
        """For an SVG polyline in a box of 100 by 100."""
        return " ".join(
            f"{self.x.at(x)},{100 - self.y.at(y):g}" for x, y in zip(xs, ys, strict=True)
        )


@dataclass(frozen=True)
class Interval:
    """One line of a forest plot."""

    label: str
    difference: Estimate | None
    by_seed: dict[int, float]
    verdict: str | None = None
    variant: int | None = None


@dataclass(frozen=True)
class Forest:
    name: str
    x: Axis
    intervals: list[Interval]
    margin: float | None
    higher_is_better: bool
