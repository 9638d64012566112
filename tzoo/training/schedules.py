"""How the learning rate changes over a run."""

import math
from abc import ABC, abstractmethod
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt

from tzoo.core.errors import TzooError
from tzoo.core.options import Part, Probability


class Schedule(Part, ABC):
    """A linear warm-up, then a decay."""

    kind: ClassVar[str] = "schedule"
    warmup: NonNegativeInt | Probability = 0.05
    """Steps of warm-up, or below 1 their share of the run."""

    def check(self, steps: float | None) -> None:
        """Refuses a warm-up that outlasts a run of `steps`. None is a length not yet known."""
        if steps and self.warmup > max(steps, 1):
            raise TzooError(
                f"train.schedule.warmup: {self.warmup:,} steps of warm-up outlast the run's "
                f"{steps:,.0f}, so the rate would reach only {steps / self.warmup:.2%} of its "
                "peak. Give fewer, or a share of the run, as in train.schedule.warmup=0.05."
            )

    def factor(self, step: int, steps: float) -> float:
        """The share of the peak rate for `step`, counted from 0, in a run of `steps`."""
        warmup = self.warmup * steps if 0 < self.warmup < 1 else self.warmup
        if step < warmup:
            return min(1.0, (step + 1) / warmup)
        return self.decay(step, warmup, min(1.0, (step - warmup) / max(1.0, steps - warmup)))

    @abstractmethod
    def decay(self, step: int, warmup: float, done: float) -> float:
        """The factor after warm-up, when the share `done` of the remaining steps has passed."""


Floor = Annotated[float, Field(ge=0, le=1)]


class Cosine(Schedule):
    floor: Floor = 0.1
    """The last rate, as a share of the peak."""

    def decay(self, step: int, warmup: float, done: float) -> float:
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * done)) / 2


class Linear(Schedule):
    floor: Floor = 0.0
    """The last rate, as a share of the peak."""
    hold: Probability = 0.0
    """The share of the steps after warm-up that stay at the peak."""

    def decay(self, step: int, warmup: float, done: float) -> float:
        return self.floor + (1 - self.floor) * min(1.0, (1 - done) / (1 - self.hold))


class InverseSqrt(Schedule):
    def decay(self, step: int, warmup: float, done: float) -> float:
        return math.sqrt(max(1.0, warmup) / (step + 1))


class Constant(Schedule):
    def decay(self, step: int, warmup: float, done: float) -> float:
        return 1.0
