"""Fits a loss as a floor plus powers of size, such as Chinchilla's E + A / N^alpha + B / D^beta."""

import itertools
import logging
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from tzoo.core.errors import TzooError
from tzoo.core.uncertainty import student

HUBER_DELTA = 1e-3
"""Errors in the log of the loss count linearly from here on (Hoffmann et al., 2022)."""
EXPONENTS = 1e-3, 3.0
FEWEST_RUNS = 6
DISTINCT = 1.1
"""Sizes count as different from this ratio on."""
NO_FLOOR = 1e-4
"""A fit whose floor lies below this has found none."""
_NO_EFFECT = 1e-5  # of the loss
_STARTS = np.geomspace(0.03, 2, 12)


@dataclass(frozen=True, eq=False)
class PowerLaw:
    """`floor + sum(factors / sizes**exponents)`, over one or more kinds of size."""

    floor: float
    factors: np.ndarray
    exponents: np.ndarray

    def terms(self, sizes: np.ndarray) -> np.ndarray:
        """`sizes` and the result have the shape (..., kinds)."""
        return self.factors * sizes**-self.exponents

    def __call__(self, sizes: np.ndarray) -> np.ndarray:
        return self.floor + self.terms(sizes).sum(-1)

    def gradient(self, sizes: np.ndarray) -> np.ndarray:
        """Of the log of the loss, by the floor, the logs of the factors, and the exponents."""
        terms = self.terms(sizes)
        by_each = [np.ones_like(terms[..., :1]), terms, -terms * np.log(sizes)]
        return np.concatenate(by_each, -1) / self(sizes)[..., None]

    @classmethod
    def fit(cls, sizes: np.ndarray, losses: np.ndarray, delta: float = 1) -> Self:
        """Minimizes Huber's loss on the logs. At the default `delta` that is least squares."""
        centre = np.exp(np.log(sizes).mean(0))  # about which factors and exponents are unrelated
        sizes, kinds = sizes / centre, len(centre)

        def law(values: np.ndarray) -> PowerLaw:
            return cls(values[0], np.exp(values[1 : kinds + 1]), values[kinds + 1 :])

        def errors(values: np.ndarray) -> np.ndarray:
            return np.log(law(values)(sizes) / losses)

        def start(exponents: tuple[float, ...]) -> np.ndarray:
            """At given exponents the law is linear in the rest."""
            columns = np.c_[np.ones(len(sizes)), sizes ** -np.array(exponents)] / losses[:, None]
            floor, *factors = optimize.nnls(columns, np.ones(len(sizes)))[0] + 1e-9 * losses.min()
            return np.r_[floor, np.log(factors), exponents]

        starts = [start(each) for each in itertools.product(_STARTS, repeat=kinds)]
        starts.sort(key=lambda values: special.huber(delta, errors(values)).sum())
        limits = np.array([(0, np.inf), *[(-np.inf, np.inf)] * kinds, *[EXPONENTS] * kinds])
        fits = (
            optimize.least_squares(
                errors,
                values,
                lambda values: law(values).gradient(sizes),
                limits.T,
                loss="huber",
                f_scale=delta,
                gtol=1e-12,
            )
            for values in starts[:kinds]
        )
        best = law(min(fits, key=lambda found: found.cost).x)
        return cls(float(best.floor), best.factors * centre**best.exponents, best.exponents)


@dataclass(frozen=True)
class ScalingLaw:
    """The loss as `E + A / parameters**alpha + B / tokens**beta`."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float
    intervals: dict[str, tuple[float, float]]
    """The interval of each of the five, by its name."""
    confidence: float = field(repr=False)

    def predict(self, parameters: ArrayLike, tokens: ArrayLike) -> Any:
        """The loss of a run, or an array for several. Beyond the fitted runs it extrapolates."""
        parameters, tokens = _positive("parameters", parameters), _positive("tokens", tokens)
        try:
            np.broadcast_shapes(parameters.shape, tokens.shape)
        except ValueError:
            raise TzooError("predict: give one number of tokens, or one for each size.") from None
        losses = self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta
        return losses if np.ndim(losses) else float(losses)


def scaling_law(
    parameters: ArrayLike, tokens: ArrayLike, losses: ArrayLike, confidence: float = 0.95
) -> ScalingLaw:
    """Fits Chinchilla's law to runs, with Huber's loss on the log of their losses.

    The intervals take the runs' scatter around the law to be independent.
    """
    given = {"parameters": parameters, "tokens": tokens, "losses": losses}
    columns = [_positive(name, values) for name, values in given.items()]
    if any(column.shape != (columns[0].size,) for column in columns):
        shapes = ", ".join(str(column.shape) for column in columns)
        raise TzooError(f"scaling_law: expected three lists of one length (got {shapes}).")
    if not 0.5 <= confidence < 1:
        raise TzooError(f"confidence: expected at least 0.5 and less than 1 (got {confidence}).")
    sizes, observed = np.stack(columns[:2], 1), columns[2]
    if reason := why_inseparable(sizes):
        raise TzooError(f"scaling_law: {reason}.")
    law = PowerLaw.fit(sizes, observed, HUBER_DELTA)
    for name, term in zip(("parameters", "tokens"), law.terms(sizes).T, strict=True):
        if np.ptp(term) < _NO_EFFECT * observed.min():
            raise TzooError(f"scaling_law: these losses do not fall with {name}, so no law fits.")
    values = np.r_[law.floor, np.log(law.factors), law.exponents]
    half = student(1 - confidence, len(sizes) - len(values)) * _errors(law, sizes, observed)
    table = np.stack([values, values - half, values + half], 1)
    table[1:3] = np.exp(table[1:3].clip(max=700))
    rows = dict(zip(("E", "A", "B", "alpha", "beta"), table.clip(min=0).tolist(), strict=True))
    intervals = {name: (low, high) for name, (_, low, high) in rows.items()}
    estimates = {name: row[0] for name, row in rows.items()}
    if law.floor < NO_FLOOR or min(intervals["alpha"][0], intervals["beta"][0]) == 0:
        logging.getLogger("tzoo").warning(
            "scaling_law: these runs show no floor, or leave an exponent open, so the law holds "
            "only near them. See its intervals, and add runs over a wider range."
        )
    return ScalingLaw(**estimates, intervals=intervals, confidence=confidence)


def why_inseparable(sizes: np.ndarray) -> str | None:
    """Why runs of these (parameters, tokens) cannot tell the effects of the two apart."""
    if len(sizes) < FEWEST_RUNS:
        return f"{len(sizes)} runs are too few for a law with five unknowns. Give {FEWEST_RUNS}"
    for name, column in zip(("model sizes", "numbers of tokens"), sizes.T, strict=True):
        if count_distinct(column) < 3:
            return f"the runs have too few {name} to show a power. Give at least three"
    parameters, tokens = np.log(sizes).T
    off_line = tokens - np.polyval(np.polyfit(parameters, tokens, 1), parameters)
    if np.ptp(off_line) < 2 * np.log(DISTINCT):
        return (
            "the tokens follow from the parameters, so their effects cannot be told apart. Train "
            "some sizes on several numbers of tokens"
        )
    return None


def count_distinct(sizes: np.ndarray) -> int:
    count, last = 0, 0.0
    for size in np.sort(sizes):
        if size >= DISTINCT * last:
            count, last = count + 1, size
    return count


def _errors(law: PowerLaw, sizes: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Standard errors: those of least squares, widened by what Huber's loss gives up to it."""
    gradient = law.gradient(sizes)
    weights = np.linalg.pinv(gradient)
    errors, leverage = np.log(losses / law(sizes)), (gradient * weights.T).sum(1)
    # Huber's fit passes through some runs, so its own residuals would understate the scatter.
    residuals = errors - gradient @ (weights @ errors)
    variance = residuals @ residuals / (len(sizes) - len(weights))
    alike = variance * (weights**2).sum(1)
    # Small runs often scatter more than large ones, which the sandwich estimate (HC2) allows for.
    unlike = weights**2 @ (residuals**2 / (1 - leverage).clip(min=1e-6))
    return np.sqrt(np.maximum(alike, unlike) / _efficiency(np.sqrt(variance)))


def _efficiency(deviation: float) -> float:
    """Of Huber's estimate under normal noise: from 1 for little noise to the median's 2 / pi."""
    k = HUBER_DELTA / max(deviation, HUBER_DELTA / 10)
    inside, density = special.erf(k / np.sqrt(2)), np.exp(-(k**2) / 2) / np.sqrt(2 * np.pi)
    return float(inside**2 / (inside - 2 * k * density + k**2 * (1 - inside)))


def _positive(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError, RuntimeError):  # the last for a tensor with a gradient
        raise TzooError(f"{name}: expected numbers.") from None
    if (wrong := array[~(np.isfinite(array) & (array > 0))]).size:
        raise TzooError(f"{name}: expected finite numbers above 0 (got {wrong[0]:g}).")
    return array
