"""How the allowed rate of false verdicts is spent over all the times that scores are looked at."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from tzoo.core.uncertainty import student

FIRST_SHARE = 0.8
"""Of the error rate, for a folder's first number of seeds. The rest pays for all its reruns."""
FIRST_SHARE_IF_AUTO = 0.9
"""`seeds: auto` adds seeds itself, so less is kept for reruns."""
_PATHS = 4000


@dataclass(frozen=True)
class Look:
    """One command's seeds: a verdict is sought at each count from `first` to `last`."""

    first: int
    last: int
    number: int = 1
    """1 for a folder's first command, and one more for each rerun with other seeds."""
    began_auto: bool = False
    """The folder's first command had `seeds: auto`."""

    @property
    def share(self) -> float:
        """Of the error rate. The shares of all numbers sum to 1."""
        n, first = self.number, FIRST_SHARE_IF_AUTO if self.began_auto else FIRST_SHARE
        return first if n == 1 else (1 - first) / (n * (n - 1))

    def critical(self, error: float, seeds: int) -> float:
        """The t that a mean over `seeds` must pass, if all looks together may err at `error`."""
        if seeds < 2:
            return 0
        return student(nominal_error(error * self.share, self.first, self.last), seeds - 1)


@cache
def nominal_error(error: float, first: int, last: int) -> float:
    """The level of t-tests at each count of seeds at which any of them errs at the rate `error`.

    This is Pocock's boundary for Student's t. The rate is found by the importance sampling of Owen,
    Maximov and Chertkov (2019), which is as precise for tiny rates as for large ones: draw paths
    on which one test errs, and weigh each by one over the number of tests that err on it.
    """
    if first >= last:
        return error
    random = np.random.RandomState(0)  # its stream is frozen, so a verdict never moves with numpy
    counts, tests = np.arange(1, last + 1), last - first + 1
    erring = first + np.arange(_PATHS)[:, None] % tests
    draws, tail = random.standard_normal((_PATHS, last)), random.uniform(size=(_PATHS, 1))
    early = counts <= erring
    radius = np.linalg.norm(draws * early, axis=1, keepdims=True)
    residuals = (draws - (draws * early).sum(1, keepdims=True) / erring) * early
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True)
    n, level = counts[first - 1 :], error / tests
    for _ in range(4):
        # The early draws keep their length, and turn towards their mean until they give this t.
        angle = np.arctan2(np.sqrt(erring - 1), -special.stdtrit(erring - 1, tail * level / 2))
        turned = radius * (np.cos(angle) / np.sqrt(erring) + np.sin(angle) * residuals)
        paths = np.where(early, turned, draws)
        sums, squares = (each.cumsum(1)[:, first - 1 :] for each in (paths, paths**2))
        critical = special.stdtrit(n - 1, level / 2) ** 2
        errs = sums**2 * (n - 1 + critical) >= critical * n * squares
        level = error / (tests * float(np.mean(1 / errs.sum(1).clip(min=1))))
    return level
