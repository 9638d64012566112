"""Paired confidence intervals over two sources of variance: seeds and the held-out sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from tzoo.core.uncertainty import Influence, jump, student


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds with its interval, if there is one."""

    mean: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Noise:
    """The interval's half-width from each source of variance alone. They add in quadrature."""

    seeds: float | None
    """None if a trained model has only one seed, which gives no estimate of this variance."""
    sample: float | None
    """None without per-example records."""
    units: int = 0
    unit: str = "examples"

    @property
    def dominant(self) -> Literal["seeds", "sample"] | None:
        if self.seeds is None or self.sample is None or not (self.seeds or self.sample):
            return None
        return "seeds" if self.seeds > self.sample else "sample"


@dataclass(frozen=True)
class VarianceComponents:
    """The variance of a mean over seeds and examples, by source (a two-way random model)."""

    mean: float
    seeds: int
    between_seeds: float | None
    """The variance of the mean across seeds; None if a trained model has only one seed."""
    interaction: float
    """The seed-by-example variance. `between_seeds` includes it, but estimates it less well."""
    sample: float
    """The variance from the held-out sample, which more seeds do not reduce."""
    step: float
    """How far one more rare example would move the mean."""
    parts: int

    def half_widths(self, seed_critical: float, error: float) -> tuple[float, float]:
        """The half-widths from seeds, at `seed_critical`, and from the sample, at alpha `error`.

        Each source has its own critical value (Banerjee, 1961), which holds whatever their ratio.
        Welch's pooled degrees of freedom do not, with two or three seeds.
        """
        critical = student(error, self.parts - 1)
        training = max(seed_critical**2 * (self.between_seeds or 0), critical**2 * self.interaction)
        # As Agresti and Coull do, add the rare examples that a sample this small may have missed.
        sample = critical**2 * (self.sample + (critical * self.step) ** 2)
        return math.sqrt(training), math.sqrt(sample)


@dataclass(frozen=True, eq=False)
class SeedScores:
    """The scores of a variant, or of a weighted sum of variants, seed by seed."""

    values: np.ndarray
    """(seeds,)"""
    parts: np.ndarray | None
    """(seeds, parts of the held-out sample), as in `Influence`. None without records."""
    resolution: float = 0
    trained: bool = True
    """False if no seed can change the score."""
    like: Influence | None = None
    """The influence of one of the scores, which gives the metric's bounds and the sample size."""

    @classmethod
    def of(cls, values: Sequence[float], found: Sequence[Influence | None], trained: bool) -> Self:
        known = [each for each in found if each]
        if not known or len(known) < len(found):
            return cls(np.array(values), None, trained=trained)
        parts = np.stack([each.parts for each in known])
        return cls(np.array(values), parts, known[0].resolution, trained, known[0])

    @classmethod
    def weighted(cls, terms: Sequence[tuple[float, "SeedScores"]]) -> Self:
        """The weighted sum over the seeds that all terms have. Identical objects cancel exactly."""
        seeds = min(len(each.values) for _, each in terms)
        weights: dict[SeedScores, float] = {}
        for weight, each in terms:
            weights[each] = weights.get(each, 0) + weight
        if not (left := {each: w for each, w in weights.items() if abs(w) > 1e-12}):
            return cls(np.zeros(seeds), np.zeros((seeds, 2)), 0, False, terms[0][1].like)
        values = np.sum([weight * each.values[:seeds] for each, weight in left.items()], 0)
        trained = any(each.trained for each in left)
        known = [w * each.parts[:seeds] for each, w in left.items() if each.parts is not None]
        if len(known) < len(left):
            return cls(values, None, trained=trained)
        count = min(each.shape[1] for each in known)
        parts = np.sum([_merged(each, count) for each in known], 0)
        like = min((each.like for each in left if each.like), key=lambda it: it.units, default=None)
        return cls(values, parts, max(each.resolution for each in left), trained, like)

    def spread(self, seeds: int) -> VarianceComponents:
        """The variance components of the first `seeds` seeds."""
        assert self.parts is not None
        values, parts = self.values[:seeds], self.parts[:seeds]
        mean = parts.mean(0)
        between, interaction = None if self.trained else 0.0, 0.0
        if seeds > 1:
            between = float(values.var(ddof=1)) / seeds
            interaction = float(((parts - mean) ** 2).sum()) / (seeds * (seeds - 1))
        sample, step = max(float(mean @ mean) - interaction, 0), max(self.resolution, jump(mean))
        sample *= self.like.drift if self.like else 1
        return VarianceComponents(
            float(values.mean()), seeds, between, interaction, sample, step, len(mean)
        )

    def noise(self, seeds: float | None, sample: float | None) -> Noise:
        if not self.like:
            return Noise(seeds, sample)
        unit = "blocks of text" if self.like.running_text else "examples"
        return Noise(seeds, sample, self.like.units, unit)

    def clipped(self, difference: Estimate) -> Estimate:
        """Two scores differ by no more than their metric's range."""
        if not self.like or difference.low is None or difference.high is None:
            return difference
        span = self.like.bounds[1] - self.like.bounds[0]
        return replace(difference, low=max(difference.low, -span), high=min(difference.high, span))

    def score(self, confidence: float) -> Estimate:
        """One variant's own score. With one seed, the interval is that of this one model."""
        mean, seeds = float(self.values.mean()), len(self.values)
        if self.parts is None or not self.like:
            return Estimate(mean)
        average = replace(self.like, value=mean, parts=self.parts.mean(0))
        if not (sample := average.interval(student(1 - confidence, len(average.parts) - 1))):
            return Estimate(mean)
        between = self.spread(seeds).between_seeds or 0
        training = student(1 - confidence, seeds - 1) * math.sqrt(between) if between else 0
        below, above = (math.hypot(end - mean, training) for end in sample)
        least, greatest = average.bounds
        return Estimate(mean, max(mean - below, least), min(mean + above, greatest))


def _merged(parts: np.ndarray, count: int) -> np.ndarray:
    """Sums neighbouring parts into `count`, so that texts read at two lengths can be paired."""
    return np.add.reduceat(parts, np.arange(count) * parts.shape[1] // count, axis=1)


def pareto_front(costs: Sequence[float], losses: Sequence[float]) -> list[int]:
    """The indices of the points that no other dominates in cost and loss, cheapest first."""
    points = list(zip(costs, losses, strict=True))
    front: list[int] = []
    for index in sorted(range(len(points)), key=points.__getitem__):
        if not front or losses[index] < losses[front[-1]] or points[index] == points[front[-1]]:
            front.append(index)
    return front
