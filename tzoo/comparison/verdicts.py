"""Verdicts on a family of differences, and which of them need more seeds.

All interim tests are recomputed from the scores each time. The order in which trials ended does not
matter, so neither the number of jobs nor an interruption can change an outcome.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import special

from tzoo.comparison.looks import FIRST_SHARE, InterimAnalysis
from tzoo.comparison.statistics import Estimate, Noise, SeedScores, VarianceComponents
from tzoo.core.uncertainty import student

Verdict = Literal["better", "worse", "equivalent", "inconclusive"]
Stop = Literal["verdict", "limit", "sample", "failed", "pending", "rejudged"]

POWER = 0.8
MOST_SEEDS = 1000
_LARGER_SAMPLES = (1.5, 2, 3, 4, 6, 10, 15, 20, 30, 50, 100, 200, 500, 1000)


@dataclass
class Finding:
    """The test result for one difference. It is empty without enough seeds or records."""

    difference: Estimate | None = None
    verdict: Verdict | None = None
    noise: Noise | None = None
    decided_at: int | None = None
    """The number of seeds that gave the verdict and its interval."""
    stopped: Stop | None = None
    wanted: int | None = None
    """The number of seeds that its next test needs."""
    first_found: tuple[int, Verdict] | None = None
    """The number of seeds at which it was first called better or worse, and which."""


@dataclass(frozen=True)
class Judge:
    """`confidence` holds for all verdicts of a family, over all `looks`, together."""

    higher_is_better: bool
    looks: Sequence[InterimAnalysis]
    confidence: float = 0.95
    margin: float | None = None

    def decide(self, family: Sequence[SeedScores | None], dropped: int = 0) -> list[Finding]:
        """Holm's step-down: each difference that is found frees its share for the others.

        `dropped` more differences were looked at before. They keep their shares.
        """
        size = len(family) + dropped
        findings, found = [Finding() for _ in family], dict[int, tuple[int, Verdict]]()
        usable = {i: each for i, each in enumerate(family) if each and each.parts is not None}
        for look in self.looks:
            for seeds in range(look.first, look.last + 1):
                spreads = {}
                for index, evidence in usable.items():
                    if len(evidence.values) >= seeds:
                        spreads[index] = evidence.spread(seeds)
                    elif not findings[index].stopped:
                        findings[index].wanted = findings[index].wanted or seeds
                now: dict[int, Finding] = {}
                before = None
                while before != len(found):
                    before = len(found)
                    sizes = size, max(size - before, 1)
                    for index, spread in spreads.items():
                        if index not in now or now[index].verdict == "inconclusive":
                            now[index] = self._finding(usable[index], spread, look, *sizes)
                        if (verdict := now[index].verdict) in ("better", "worse"):
                            found.setdefault(index, (seeds, verdict))
                for index, finding in now.items():
                    findings[index] = _standing(findings[index], finding)
        for index, finding in enumerate(findings):
            finding.first_found = found.get(index)
            finding.stopped = finding.stopped or ("pending" if finding.wanted else "limit")
        return findings

    def interval(self, evidence: SeedScores, family: int) -> Estimate:
        """The interval over all seeds, Bonferroni-corrected for `family` intervals."""
        if evidence.parts is None:
            return Estimate(float(evidence.values.mean()))
        spread = evidence.spread(len(evidence.values))
        return _around(spread.mean, self._half_widths(spread, self.looks[-1], family))

    def verdict(self, difference: Estimate) -> Verdict | None:
        low, high = difference.low, difference.high
        if low is None or high is None:
            return None
        # With no margin stated, only a difference of exactly zero lies within every margin.
        if max(-low, high) <= (self.margin or 0):
            return "equivalent"
        if low <= 0 <= high:
            return "inconclusive"
        return "better" if (low > 0) == self.higher_is_better else "worse"

    def remedy(self, evidence: SeedScores, family: int) -> tuple[int | None, float | None]:
        """The seeds that would probably settle it, or else by what factor the sample must grow.

        Both estimates assume the observed mean and variances, and the alpha of one more look.
        """
        spread, error = evidence.spread(len(evidence.values)), (1 - self.confidence) / family
        seeds = np.arange(spread.seeds + 1, max(MOST_SEEDS, spread.seeds + 1) + 1)
        variance = max(spread.between_seeds or 0, spread.interaction) * spread.seeds / seeds
        share = replace(self.looks[-1], number=self.looks[-1].number + 1).share
        training = special.stdtrit(seeds - 1, error * share / 2) ** 2 * variance
        size, margin = abs(spread.mean), self.margin or 0

        def settles(factor: float) -> np.ndarray:
            grown = replace(spread, sample=spread.sample / factor, step=spread.step / factor)
            half = np.sqrt(training + grown.half_widths(0, error * FIRST_SHARE)[1] ** 2)
            luck = np.sqrt(variance + (grown.sample if factor > 1 else 0))
            differs = size - special.ndtri(POWER) * luck > half
            return differs | (size + special.ndtri((1 + POWER) / 2) * luck + half < margin)

        if (enough := seeds[settles(1)]).size:
            return int(enough[0]), None
        return None, next((factor for factor in _LARGER_SAMPLES if settles(factor).any()), None)

    def _half_widths(
        self, spread: VarianceComponents, look: InterimAnalysis, family: int
    ) -> tuple[float, float]:
        error = (1 - self.confidence) / family
        # All looks share one held-out sample, so its alpha is not divided among them.
        return spread.half_widths(look.critical(error, spread.seeds), error * FIRST_SHARE)

    def _finding(
        self,
        evidence: SeedScores,
        spread: VarianceComponents,
        look: InterimAnalysis,
        family: int,
        undecided: int,
    ) -> Finding:
        halves = self._half_widths(spread, look, family)
        if spread.between_seeds is None:
            return Finding(_around(spread.mean, halves), None, evidence.noise(None, halves[1]))
        verdict = self.verdict(_around(spread.mean, halves))
        narrower = self._half_widths(spread, look, undecided)
        if verdict == "inconclusive":
            # Holm's larger alpha is valid for the test against zero, but not for equivalence.
            stepped = self.verdict(_around(spread.mean, narrower))
            if stepped in ("better", "worse"):
                verdict, halves = stepped, narrower
        finding = Finding(_around(spread.mean, halves), verdict, evidence.noise(*halves))
        if verdict != "inconclusive":
            finding.stopped, finding.decided_at = "verdict", spread.seeds
        elif self._is_hopeless(spread, narrower[1]):
            finding.stopped = "sample"
        return finding

    def _is_hopeless(self, spread: VarianceComponents, sample: float) -> bool:
        """Whether the held-out sample is too small for a verdict with any number of seeds."""
        variance = max(spread.between_seeds or 0, spread.interaction)
        drift = student(1 - self.confidence, max(spread.seeds - 1, 1)) * math.sqrt(variance)
        size = abs(spread.mean)
        return size + drift < sample and max(size - drift, 0) + sample > (self.margin or 0)


def _around(mean: float, halves: tuple[float, float]) -> Estimate:
    half = math.hypot(*halves)
    return Estimate(mean, mean - half, mean + half)


def _standing(earlier: Finding, later: Finding) -> Finding:
    """Keeps an earlier verdict while the new mean lies in its interval, as all hold jointly."""
    old, new = earlier.difference, later.difference
    if earlier.decided_at and not later.decided_at and old and new:
        assert old.low is not None and old.high is not None
        if old.low <= new.mean <= old.high:
            return replace(earlier, difference=replace(old, mean=new.mean))
    return later
