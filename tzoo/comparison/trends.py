"""What a ladder's scales show together: the trend of a lead, compute multipliers and laws.

Every interval here comes from a weighted sum of the rungs' scores, taken seed by seed and example
by example. So it covers both kinds of luck, and holds however the rungs are correlated, as they are
by shared seeds, batches and trunks. A multiplier or an exponent is no such sum. Its interval holds
the values at which a sum that would then be zero is not significantly so (Fieller, 1954).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from scipy import optimize

from tzoo.comparison.scaling_law import EXPONENTS, PowerLaw, count_distinct, why_inseparable
from tzoo.comparison.statistics import Estimate, SeedScores, pareto_front
from tzoo.comparison.verdicts import Judge, Verdict

Trend = Literal["grows", "holds", "fades", "reverses", "no lead", "cannot tell"]

FEWEST_RUNGS = 3
"""Fewer show nothing of how a curve bends."""
HOLDING = 0.25
"""A lead holds if it changes by less than this share of its mean size."""
REACH = math.log(10)
"""How far past its ends the baseline's curve is extrapolated, in the log of compute."""


@dataclass(frozen=True)
class Rung:
    """One variant at one scale."""

    scale: str
    parameters: int
    tokens: float
    flops: float
    scores: SeedScores
    verdict: Verdict | None = None

    @property
    def mean(self) -> float:
        return float(self.scores.values.mean())


@dataclass(frozen=True)
class Multiplier(Estimate):
    """The compute that the baseline needs to match a variant, over the variant's own.

    Where the rungs set no limit, `low` is 0 or `high` is None. Without an interval both are None.
    """

    extrapolated: bool = False
    """The variant's score lies outside the range that the baseline was measured over."""
    scales: tuple[str, ...] = ()
    """Those that it is the geometric mean of."""


@dataclass(frozen=True)
class Lead:
    """One variant against the baseline, over all scales."""

    variant: str
    trend: Trend
    leader: str | None = None
    """Which of the two is ahead at the smallest scale with a winner."""
    change: Estimate | None = None
    """How far the difference moves from the smallest rung to the largest, on a fitted line."""
    multiplier: Multiplier | None = None
    multipliers: dict[str, Multiplier] = field(default_factory=dict)
    """By scale."""
    seeds: int = 0
    note: str = ""
    """Why there is no trend or no multiplier."""


@dataclass(frozen=True)
class Prediction:
    """The largest rung, and what a law fitted to the others makes of it."""

    scale: str
    predicted: float
    measured: float
    noise: float | None
    """The half-width of the error's interval."""

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1

    @property
    def interval(self) -> Estimate:
        if self.noise is None:
            return Estimate(self.error)
        return Estimate(self.error, self.error - self.noise, self.error + self.noise)


@dataclass(frozen=True)
class Fit:
    """One variant's scaling law."""

    variant: str
    law: PowerLaw | None = None
    sizes: tuple[str, ...] = ()
    """The fields of a `Rung` that the law takes: its FLOPs, or its parameters and its tokens."""
    exponents: tuple[Estimate, ...] = ()
    check: Prediction | None = None
    note: str = ""
    """Why there is no law or no check."""


@dataclass(frozen=True)
class Scaling:
    curves: dict[str, list[Rung]]
    """Each variant's rungs, by rising compute."""
    leads: list[Lead]
    fits: list[Fit]
    left_out: dict[str, str] = field(default_factory=dict)
    """Why a rung is in no curve, by its variant's title."""


def across_scales(
    curves: Mapping[str, Sequence[Rung]],
    baseline: str,
    judge: Judge,
    dropped: int = 0,
) -> Scaling:
    """Trends are corrected for the number of variants, and so are the overall multipliers."""
    ordered = {name: sorted(rungs, key=lambda it: it.flops) for name, rungs in curves.items()}
    family = len(ordered) - 1 + dropped
    leads = [
        _lead(name, rungs, baseline, ordered[baseline], judge, family)
        for name, rungs in ordered.items()
        if name != baseline
    ]
    fits = [fit_law(name, rungs, judge) for name, rungs in ordered.items()]
    return Scaling(ordered, leads, fits)


def _lead(
    name: str, own: list[Rung], baseline: str, others: list[Rung], judge: Judge, family: int
) -> Lead:
    by_scale = {rung.scale: rung for rung in own}
    pairs = [(by_scale[other.scale], other) for other in others if other.scale in by_scale]
    if count_distinct(_column([other for _, other in pairs], "flops")) < 2:
        return Lead(name, "cannot tell", note="too few rungs: a trend needs two amounts of compute")
    seeds = min(len(rung.scores.values) for rung in [*own, *others])
    own = [_first_seeds(rung, seeds) for rung, _ in pairs]
    others = [_first_seeds(rung, seeds) for rung in others]
    paired = [rung for rung in others if rung.scale in by_scale]
    trend, ahead, change = _trend(own, paired, judge, family)
    leader = {"better": name, "worse": baseline}.get(ahead or "")
    lead = Lead(name, trend, leader, change, seeds=seeds)
    curve = Curve(others, judge)
    if count_distinct(_column(curve.rungs, "flops")) < FEWEST_RUNGS:
        note = "too few rungs: a multiplier needs three at which the baseline keeps improving"
        return replace(lead, note=note)
    overall, each = curve.multipliers(own, family)
    note = "" if overall else "the baseline's curve does not come near its scores"
    return replace(lead, multiplier=overall, multipliers=each, note=note)


def _trend(
    own: list[Rung], others: list[Rung], judge: Judge, family: int
) -> tuple[Trend, Verdict | None, Estimate]:
    """The trend, the first verdict that names a winner, and the change of the difference."""
    logs = np.log(_column(others, "flops"))
    logs -= logs.mean()

    def of_differences(weights: np.ndarray) -> Estimate:
        return _interval(np.r_[weights, -weights], [*own, *others], judge, family)

    change = of_differences(logs * np.ptp(logs) / (logs @ logs))
    mean = of_differences(np.full(len(logs), 1 / len(logs)))
    winners = [rung.verdict for rung in own if rung.verdict in ("better", "worse")]
    if len(set(winners)) > 1:
        return "reverses", winners[0], change
    if not winners:
        level = all(rung.verdict == "equivalent" for rung in own)
        return "no lead" if level else "cannot tell", None, change
    if change.low is None or change.high is None or mean.low is None or mean.high is None:
        return "cannot tell", winners[0], change
    if max(-change.low, change.high) <= HOLDING * max(mean.low, -mean.high):
        return "holds", winners[0], change
    if change.low <= 0 <= change.high:
        return "cannot tell", winners[0], change
    widens = (change.mean > 0) == (judge.higher_is_better == (winners[0] == "better"))
    return "grows" if widens else "fades", winners[0], change


class Curve:
    """The baseline's score against the log of compute, as a weighted sum of its rungs.

    It passes through each rung that beats all cheaper ones, and bends between them as its power law
    does. Past its ends it follows that law.
    """

    def __init__(self, rungs: list[Rung], judge: Judge) -> None:
        self.judge, self.sign = judge, -1 if judge.higher_is_better else 1
        front = pareto_front([it.flops for it in rungs], [self.sign * it.mean for it in rungs])
        self.rungs = list({rungs[index].flops: rungs[index] for index in front}.values())
        flops, self.scores = _column(self.rungs, "flops"), _column(self.rungs, "mean")
        self.logs = np.log(flops)
        # A power near zero is a parabola in the log of compute, which suits any other metric.
        self.exponents = np.array(EXPONENTS[:1])
        if _is_loss(self.rungs, judge):
            self.exponents = PowerLaw.fit(flops[:, None], self.scores).exponents
        self._fitted = np.linalg.pinv(self._tangents(self.logs))

    def _tangents(self, logs: np.ndarray) -> np.ndarray:
        return _tangents(logs[:, None] - self.logs.mean(), self.exponents)

    def weights(self, log: float) -> np.ndarray:
        straight = np.array([np.interp(log, self.logs, it) for it in np.eye(len(self.logs))])
        bend = self._tangents(np.array([log]))[0] - straight @ self._tangents(self.logs)
        return straight + bend @ self._fitted

    def multipliers(
        self, own: list[Rung], family: int
    ) -> tuple[Multiplier | None, dict[str, Multiplier]]:
        """The overall one, which extrapolates only if all do, and the one at each scale."""
        # At any other scale the baseline itself spends its compute badly.
        efficient = {rung.scale for rung in self.rungs}
        matches = [
            (rung, log)
            for rung in own
            if rung.scale in efficient and (log := self._reaches(rung.mean)) is not None
        ]
        each = {rung.scale: self._multiplier([(rung, log)], 1) for rung, log in matches}
        measured = [(rung, log) for rung, log in matches if not each[rung.scale].extrapolated]
        return self._multiplier(measured or matches, family) if matches else None, each

    def _reaches(self, score: float) -> float | None:
        """The log of the compute at which the baseline has `score`."""

        def shortfall(log: float) -> float:
            return self.sign * float(self.weights(log) @ self.scores - score)

        first, last = self.logs[[0, -1]]
        if shortfall(last) > 0:
            return _first_crossing(shortfall, last, last + REACH)
        if shortfall(first) < 0:
            return _first_crossing(lambda log: -shortfall(log), first, first - REACH)
        return optimize.brentq(shortfall, first, last)

    def _multiplier(self, matches: list[tuple[Rung, float]], family: int) -> Multiplier:
        own, logs = [rung for rung, _ in matches], np.array([log for _, log in matches])
        # Where the curve is flatter, one unit of the score stands for more compute.
        worth = np.exp(self.exponents[0] * (logs - logs.mean()))

        def shortfall(shift: float) -> Estimate:
            curve = worth @ [self.weights(log + shift) for log in logs]
            weights = self.sign * np.r_[curve, -worth]
            return _interval(weights, [*self.rungs, *own], self.judge, family)

        first, last = self.logs[[0, -1]]
        shifts = _bounds(shortfall, 0, first - REACH - logs.mean(), last + REACH - logs.mean())
        mean = float(np.mean(logs - np.log(_column(own, "flops"))))
        low, high = (None if shift is None else math.exp(mean + shift) for shift in shifts)
        if low is None and shortfall(0).low is not None:
            low = 0.0
        inside = first - 1e-6 <= logs.min() and logs.max() <= last + 1e-6
        return Multiplier(math.exp(mean), low, high, not inside, tuple(it.scale for it in own))


def fit_law(name: str, rungs: list[Rung], judge: Judge) -> Fit:
    """A law in parameters and tokens if the rungs vary them apart, and else one in compute."""
    if not _can_fit(rungs, ("flops",)):
        return Fit(name, note="too few rungs: a law needs three amounts of compute")
    if not _is_loss(rungs, judge):
        return Fit(name, note="a law needs a metric that falls towards a floor, such as the loss")
    seeds = min(len(rung.scores.values) for rung in rungs)
    rungs = [_first_seeds(rung, seeds) for rung in rungs]
    if rungs[-1].mean >= rungs[0].mean:
        return Fit(name, note="no law fits, as the score does not improve with compute")
    kinds = ("parameters", "tokens") if _can_fit(rungs, ("parameters", "tokens")) else ("flops",)
    sizes, losses = _sizes(rungs, kinds), _column(rungs, "mean")
    law = PowerLaw.fit(sizes, losses)
    logs = np.log(sizes) - np.log(sizes).mean(0)

    def exponent(kind: int) -> Estimate:
        def excess(value: float) -> Estimate:
            """Has the sign of the true exponent less `value`, and is zero if they are equal."""
            exponents = np.where(np.arange(len(kinds)) == kind, value, law.exponents)
            fitted = np.linalg.pinv(_tangents(logs, exponents) / losses[:, None]) / losses
            weights = fitted[1 + len(kinds) + kind]
            return _interval(weights / np.abs(weights).max(), rungs, judge, 1)

        found = float(law.exponents[kind])
        if excess(found).low is None:
            return Estimate(found)
        low, high = _bounds(excess, found, *EXPONENTS)
        return Estimate(found, low or 0, high or EXPONENTS[1])

    fit = Fit(name, law, kinds, tuple(map(exponent, range(len(kinds)))))
    if not _can_fit(rungs[:-1], kinds):
        return replace(fit, note="too few rungs to check the law: add one more")
    return replace(fit, check=_predict_largest(rungs, sizes, judge))


def _predict_largest(rungs: list[Rung], sizes: np.ndarray, judge: Judge) -> Prediction:
    """The error's interval takes the prediction to be linear in the smaller rungs' scores."""
    losses, measured = _column(rungs[:-1], "mean"), rungs[-1].mean
    law = PowerLaw.fit(sizes[:-1], losses)
    tangents = _tangents(np.log(sizes) - np.log(sizes).mean(0), law.exponents)
    weights = tangents[-1] @ np.linalg.pinv(tangents[:-1] / losses[:, None]) / losses
    linear = _interval(np.r_[weights, -1] / measured, rungs, judge, 1)
    noise = None if linear.high is None else linear.high - linear.mean
    return Prediction(rungs[-1].scale, float(law(sizes[-1])), measured, noise)


def _can_fit(rungs: list[Rung], kinds: tuple[str, ...]) -> bool:
    if len(kinds) > 1:
        return not why_inseparable(_sizes(rungs, kinds))
    return count_distinct(_column(rungs, *kinds)) >= FEWEST_RUNGS


def _is_loss(rungs: list[Rung], judge: Judge) -> bool:
    return not judge.higher_is_better and all(rung.mean > 0 for rung in rungs)


def _tangents(logs: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """How a power law moves with its floor, each factor and each exponent, up to their sizes."""
    powers = np.exp(-exponents * logs)
    return np.c_[np.ones(len(logs)), powers, -logs * powers]


def _interval(weights: np.ndarray, rungs: list[Rung], judge: Judge, family: int) -> Estimate:
    """Of a weighted sum of scores. One seed gives none, since it shows no luck of training."""
    evidence = SeedScores.weighted([(w, it.scores) for w, it in zip(weights, rungs, strict=True)])
    found = judge.interval(evidence, family)
    return found if len(evidence.values) > 1 else Estimate(found.mean)


def _bounds(
    falling: Callable[[float], Estimate], found: float, least: float, most: float
) -> tuple[float | None, float | None]:
    """The nearest values below and above `found` at which `falling` is significantly not zero."""
    if falling(found).low is None:
        return None, None
    return (
        _first_crossing(lambda value: -(falling(value).low or 0), found, least),
        _first_crossing(lambda value: falling(value).high or 0, found, most),
    )


def _first_crossing(function: Callable[[float], float], start: float, end: float) -> float | None:
    """Where `function` first is at most zero, on the way from `start` to `end`."""
    if function(before := start) <= 0:
        return start
    for point in start + (end - start) * np.geomspace(1 / 64, 1, 13):
        if function(point) <= 0:
            return optimize.brentq(function, before, point, xtol=1e-6)
        before = point
    return None


def _first_seeds(rung: Rung, seeds: int) -> Rung:
    """Under `seeds: auto` rungs differ in their seeds, and only those that all have are paired."""
    scores = rung.scores
    if len(scores.values) == seeds:
        return rung
    parts = None if scores.parts is None else scores.parts[:seeds]
    return replace(rung, scores=replace(scores, values=scores.values[:seeds], parts=parts))


def _column(rungs: Sequence[Rung], name: str) -> np.ndarray:
    return np.array([getattr(rung, name) for rung in rungs], float)


def _sizes(rungs: Sequence[Rung], kinds: tuple[str, ...]) -> np.ndarray:
    return np.stack([_column(rungs, kind) for kind in kinds], 1)
