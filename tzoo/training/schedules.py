"""How the learning rate changes over a run."""

import math
from abc import ABC, abstractmethod
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from tzoo.core.errors import TzooError
from tzoo.core.options import Part, Probability

_SHARE, _AUTO_STEPS, _SHORT_RUN = 0.05, 50, 100
Warmup = NonNegativeInt | NonNegativeFloat | Literal["auto"]


class Schedule(Part, ABC):
    """A linear warm-up, then a decay."""

    kind: ClassVar[str] = "schedule"
    continues: ClassVar[bool] = False
    """The rates within its `trunk` do not depend on the budget, so a run can be extended."""
    warmup: Warmup = _SHARE
    """Steps of warm-up, or below 1 their share of the run."""

    @property
    def warms_up_by_share(self) -> bool:
        return self.warmup != "auto" and 0 < self.warmup < 1

    def is_too_short(self, steps: float) -> bool:
        """Whether the automatic warm-up would take most of such a run, and so becomes a share."""
        return self.warmup == "auto" and steps < _SHORT_RUN

    def warmup_steps(self, steps: float) -> float:
        if self.warmup == "auto":
            return _SHARE * steps if self.is_too_short(steps) else _AUTO_STEPS
        return self.warmup * steps if self.warms_up_by_share else self.warmup

    def trunk(self, steps: float) -> float:
        """How many first steps of a run of `steps` have the rates of any longer run."""
        return steps

    def as_format_1(self) -> Self:
        return self.model_copy(update={"warmup": _SHARE}) if self.warmup == "auto" else self

    def check(self, steps: float | None) -> None:
        """Refuses a warm-up that outlasts a run of `steps`. None is a length not yet known."""
        if steps and (warmup := self.warmup_steps(steps)) > max(steps, 1):
            raise TzooError(
                f"train.schedule.warmup: {warmup:,} steps of warm-up outlast the run's "
                f"{steps:,.0f}, so the rate would reach only {steps / warmup:.2%} of its "
                "peak. Give fewer, or a share of the run, as in train.schedule.warmup=0.05."
            )

    def factor(self, step: int, steps: float) -> float:
        """The share of the peak rate for `step`, counted from 0, in a run of `steps`."""
        warmup = self.warmup_steps(steps)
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
    continues: ClassVar[bool] = True

    def decay(self, step: int, warmup: float, done: float) -> float:
        return math.sqrt(max(1.0, warmup) / (step + 1))


class Constant(Schedule):
    continues: ClassVar[bool] = True
    warmup: Warmup = "auto"
    """Steps of warm-up, or below 1 their share; by default 50, or 5% of a run of under 100."""

    def decay(self, step: int, warmup: float, done: float) -> float:
        return 1.0


class WarmupStableDecay(Constant):
    cooldown: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of the run, at its end, in which the rate falls."""
    shape: Literal["sqrt", "linear"] = "sqrt"
    """The rate falls by the square root of the share of the cooldown that is done, or evenly."""
    floor: Floor = 0.0
    """The last rate, as a share of the peak."""

    def trunk(self, steps: float) -> float:
        return (1 - self.cooldown) * steps

    def factor(self, step: int, steps: float) -> float:
        warm, start = super().factor(step, steps), self.trunk(steps)
        if step <= start:
            return warm
        done = min(1.0, (step - start) / (steps - start))
        return warm * (1 - (1 - self.floor) * (math.sqrt(done) if self.shape == "sqrt" else done))
