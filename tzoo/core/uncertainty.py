"""Confidence intervals for a score, from each held-out part's jackknife influence on it."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

TEXT_DRIFT = 4
"""How many times the variance between a text's blocks understates that of the whole stretch.

Text has a long memory: the blocks of one stretch share a subject and a style, which none of them
shows. This is what a Hurst exponent of 0.7 gives for 20 blocks; docs/verdicts.md measures it.
"""


@dataclass(frozen=True, eq=False)
class Influence:
    """A metric's jackknife on one held-out sample."""

    value: float
    parts: np.ndarray
    """The influence of each part of the sample. Their squares sum to the variance of `value`.

    Two models are scored on the same parts, so subtracting their influences gives the influence on
    the difference of their scores.
    """
    resolution: float
    """How far one answer moves a metric that counts right answers; 0 for a continuous one."""
    bounds: tuple[float, float]
    """The least and the greatest value that the metric can take."""
    units: int
    """The independent examples or blocks in the sample."""
    running_text: bool

    @property
    def drift(self) -> float:
        """The factor from the variance that the parts show to that of the sample."""
        return TEXT_DRIFT if self.running_text else 1

    def interval(self, critical: float) -> tuple[float, float] | None:
        """`critical` standard errors to each side, on a scale that suits the metric's bounds.

        None if nothing varies and the metric's bounds are unknown, so that no width can be given.
        """
        (least, greatest), variance = self.bounds, self.drift * float(self.parts @ self.parts)
        if math.isfinite(span := greatest - least):
            share = min(max((self.value - least) / span, 0), 1)
            low, high = _wilson(share, variance / span**2, self.resolution / span, critical)
            return least + span * low, least + span * high
        half = critical * math.sqrt(variance + (critical * jump(self.parts)) ** 2)
        if math.isfinite(least) and self.value > least:  # losses and errors have a long upper tail
            factor = math.exp(min(half / (self.value - least), 700))
            return least + (self.value - least) / factor, least + (self.value - least) * factor
        return (self.value - half, self.value + half) if half or math.isfinite(least) else None


def jump(parts: np.ndarray) -> float:
    """The size of the rare, large contributions to a sum: about 0 if they are all alike.

    A sample holds few of them, so it tells little of how often they come. For a sum of rare jumps
    of one size, the fourth cumulant over the second is that size squared.
    """
    if not (largest := np.abs(parts).max()):
        return 0
    squares = (parts / largest) ** 2
    return largest * math.sqrt(max(squares @ squares / squares.sum() - 3 * squares.mean(), 0))


@cache
def student(error: float, freedom: int) -> float:
    """The value that Student's t exceeds, in either direction, with probability `error`."""
    return float(-special.stdtrit(freedom, error / 2))


def _wilson(share: float, variance: float, step: float, critical: float) -> tuple[float, float]:
    """Wilson's interval, for as many independent answers as would give this variance."""
    spread = share * (1 - share)
    # This scales with one over that count. If all answers are right, or all wrong, use `step`.
    weight = critical**2 * (variance / spread if variance and spread > 1e-12 else step)
    centre, half = share + weight / 2, math.sqrt(weight * spread + weight**2 / 4)
    low, high = (centre - half) / (1 + weight), (centre + half) / (1 + weight)
    return min(max(low, 0), share), max(min(high, 1), share)
