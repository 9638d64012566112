"""Alpha spending: divides the false-positive rate over repeated looks at the scores."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from tzoo.core.uncertainty import student

FIRST_SHARE = 0.8
"""The share of alpha for a folder's first command. The rest is for reruns with other seeds."""
FIRST_SHARE_IF_AUTO = 0.9
"""`seeds: auto` adds seeds itself, so less is kept for reruns."""
_PATHS = 4000


@dataclass(frozen=True)
class InterimAnalysis:
    """One command's look at the scores, which tests at each seed count from `first` to `last`."""

    first: int
    last: int
    number: int = 1
    """1 for a folder's first command, and one more for each rerun with other seeds."""
    began_auto: bool = False
    """The folder's first command had `seeds: auto`."""

    @property
    def share(self) -> float:
        """The share of alpha that this look may spend. The shares of all looks sum to 1."""
        n, first = self.number, FIRST_SHARE_IF_AUTO if self.began_auto else FIRST_SHARE
        return first if n == 1 else (1 - first) / (n * (n - 1))

    def critical(self, error: float, seeds: int) -> float:
        """The critical t for a mean over `seeds`, given the alpha `error` over all looks."""
        if seeds < 2:
            return 0
        return student(nominal_error(error * self.share, self.first, self.last), seeds - 1)


@cache
def nominal_error(error: float, first: int, last: int) -> float:
    """The per-test alpha that gives t-tests at all these seed counts an overall alpha of `error`.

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
        # Rotate the early draws towards their mean, keeping their norm, until they give this t.
        angle = np.arctan2(np.sqrt(erring - 1), -special.stdtrit(erring - 1, tail * level / 2))
        turned = radius * (np.cos(angle) / np.sqrt(erring) + np.sin(angle) * residuals)
        paths = np.where(early, turned, draws)
        sums, squares = (each.cumsum(1)[:, first - 1 :] for each in (paths, paths**2))
        critical = special.stdtrit(n - 1, level / 2) ** 2
        errs = sums**2 * (n - 1 + critical) >= critical * n * squares
        level = error / (tests * float(np.mean(1 / errs.sum(1).clip(min=1))))
    return level
