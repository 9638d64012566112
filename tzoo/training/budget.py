"""How far a run has come, and how far it may go."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from tzoo.training.config import Run
    from tzoo.training.settings import Train
    from tzoo.training.setup import Setup

_STEPS_THAT_SHOW_THE_PACE = 5


@dataclass
class Progress:
    """All that a resumed run must know besides its tensors. It is the same on every rank."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    # The first step of each process also allocates and tunes, so throughput leaves it out.
    cold_tokens: int = 0
    cold_seconds: float = 0.0
    best: float | None = None
    best_step: int | None = None
    stale: int = 0
    """Validations since the best one."""
    previous: list[Any] | None = None
    """The latest validation's step, with `best`, `best_step` and `stale` as they were before it."""
    trunk: int | None = None
    """The last step that a run with a larger budget would share, once it is reached."""
    kept: list[int] = field(default_factory=list)
    """The steps of the checkpoints that `keep_every` keeps."""
    skipped: int = 0
    """Steps that changed no weight, because a float16 gradient overflowed."""
    stopped: bool = False
    """A callback ended the run before its budget was spent."""
    peak_memory: int = 0
    kernels: list[str] = field(default_factory=list)

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> Self:
        """From a checkpoint. Those of format 1 also held the latest scores."""
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    @property
    def tokens_per_second(self) -> float:
        warm = self.tokens - self.cold_tokens
        return warm / (self.seconds - self.cold_seconds) if warm else self.tokens / self.seconds

    def expected_steps(self, setup: "Setup") -> float:
        """The run's length. A budget of tokens or seconds is taken to go on as it has so far."""
        train = setup.run.train
        if train.tokens and self.tokens:
            return self.step * train.tokens / self.tokens
        if train.seconds and self.seconds:
            return self.step * train.seconds / self.seconds
        return math.inf if setup.steps is None else setup.steps

    def spent(self, setup: "Setup") -> bool:
        return self.step >= self.expected_steps(setup)

    def finished(self, setup: "Setup") -> bool:
        patience = setup.run.train.early_stopping or math.inf
        return self.stopped or self.spent(setup) or self.stale >= patience

    def under(self, setup: "Setup") -> Self:
        """A checkpoint's progress as it would be in `setup`, which may have a larger budget."""
        progress, (validated, *before) = replace(self), self.previous or [None]
        goes_on = not (self.stopped or self.spent(setup))
        if goes_on and validated == self.step and self.step % setup.eval_every:
            # It was validated only for being the last step.
            progress.best, progress.best_step, progress.stale = before
        progress.note_trunk(setup)
        return progress

    def note_trunk(self, setup: "Setup") -> None:
        schedule = setup.run.train.schedule
        if schedule.continues:
            reached = self.step >= schedule.trunk(self.expected_steps(setup))
            self.trunk = (self.trunk or self.step) if reached else None

    def needed(self) -> set[int]:
        """The checkpoints that a run which goes on from this one must have."""
        validated, _, earlier_best, _ = self.previous or [None] * 4
        ends_trunk = validated == self.step == self.trunk
        steps = (self.step, self.best_step, ends_trunk and earlier_best, self.trunk, *self.kept)
        return set(filter(None, steps))

    def kept_step(self, train: "Train") -> int:
        """The step whose weights the run ends with."""
        return (self.best_step if train.keeps_best else None) or self.step

    def check_warmup(self, setup: "Setup") -> None:
        """Under a budget of seconds, raises once the pace shows that warm-up would not finish."""
        train = setup.run.train
        warm = self.tokens > self.cold_tokens and self.step >= _STEPS_THAT_SHOW_THE_PACE
        if train.seconds and setup.run.format > 1 and warm and self.seconds > train.seconds / 10:
            steps = self.step * train.seconds * self.tokens_per_second / self.tokens
            # The margin is for a pace that changes.
            if train.schedule.warmup_steps(steps) > 2 * steps:
                train.schedule.check(steps)

    def note_validation(self, run: "Run", scores: dict[str, float]) -> None:
        """Notes whether this step's validation is the best so far."""
        value = scores[run.monitored.entry().name]
        self.previous = [self.step, self.best, self.best_step, self.stale]
        sign = 1 if run.monitored.higher_is_better else -1
        if math.isfinite(value) and (self.best is None or sign * value > sign * self.best):
            self.best, self.best_step, self.stale = value, self.step, 0
        else:
            self.stale += 1
