"""Measures how often the intervals of scaling laws and ladders hold the truth (docs/scaling.md).

python experiments/scaling.py laws       # tzoo.scaling_law, on runs that scatter around a law
python experiments/scaling.py ladders    # a report's multipliers, exponents and trends
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tzoo.comparison.looks import InterimAnalysis
from tzoo.comparison.scaling_law import scaling_law
from tzoo.comparison.statistics import Estimate, SeedScores
from tzoo.comparison.trends import Rung, across_scales
from tzoo.comparison.verdicts import Judge

CHINCHILLA = {"E": 1.817, "A": 478, "B": 2144, "alpha": 0.347, "beta": 0.367}
EXPONENT = 0.2
PARTS = 20


def law_coverage(sizes: int, budgets: int, noise: str, experiments: int) -> dict[str, float]:
    """Each size trains on each of several numbers of tokens a parameter."""
    grid = np.meshgrid(np.geomspace(1e7, 1e9, sizes), np.geomspace(5, 80, budgets))
    parameters, tokens = grid[0].ravel(), (grid[0] * grid[1]).ravel()
    e, a, b, alpha, beta = CHINCHILLA.values()
    truth, rng = e + a / parameters**alpha + b / tokens**beta, np.random.default_rng(0)
    draw = {
        "normal": lambda: rng.normal(size=len(truth)),
        "heavy tails": lambda: rng.standard_t(3, len(truth)),
        "more in small runs": lambda: rng.normal(size=len(truth)) * (1e8 / parameters) ** 0.25,
    }[noise]
    laws = [
        scaling_law(parameters, tokens, truth * np.exp(0.005 * draw())) for _ in range(experiments)
    ]
    return {
        name: float(np.mean([it.intervals[name][0] <= x <= it.intervals[name][1] for it in laws]))
        for name, x in CHINCHILLA.items()
    }


def power_law(flops: np.ndarray) -> np.ndarray:
    return 1.2 + (flops / 1e12) ** -EXPONENT


def bent(flops: np.ndarray) -> np.ndarray:
    """No power law: it drops by a further 0.1 around its third rung."""
    return power_law(flops) - 0.05 * np.tanh(np.log(flops / 16e12) / 2)


@dataclass(frozen=True)
class Ladder:
    """A variant whose true loss is the baseline's at `multiplier` times the compute."""

    rungs: int = 4
    seeds: int = 3
    multiplier: float = 1.6
    by_seed: float = 0.004
    """The deviation of one trial's loss."""
    by_sample: float = 0.002
    """The deviation of what the held-out sample adds to one variant at one scale."""
    shared: float = 0
    """The share of a seed's variance that its rungs have in common, as from one trunk."""
    curve: Callable[[np.ndarray], np.ndarray] = power_law

    @property
    def flops(self) -> np.ndarray:
        return 1e12 * 4.0 ** np.arange(self.rungs)

    def draw(self, rng: np.random.Generator, lead: float = 0) -> dict[str, list[Rung]]:
        """The variant is also ahead by `lead` at every scale."""
        shape, hard = (self.rungs, self.seeds, 1), 0.01 * rng.normal(size=PARTS)
        curves = {}
        for name, factor, less in (("baseline", 1, 0), ("variant", self.multiplier, lead)):
            luck = math.sqrt(1 - self.shared) * rng.normal(size=shape)
            luck += math.sqrt(self.shared) * rng.normal(size=shape[1:])
            sample = hard + self.by_sample * rng.normal(size=(self.rungs, 1, PARTS))
            means = self.curve(factor * self.flops)[:, None, None] - less
            means = means + self.by_seed * luck + math.sqrt(PARTS) * sample
            values = means.mean(-1)
            parts = (means - values[..., None]) / math.sqrt(PARTS * (PARTS - 1))
            curves[name] = [
                Rung(str(n), int(size**0.5), size**0.5, size, SeedScores(*scores), "better")
                for n, (size, *scores) in enumerate(zip(self.flops, values, parts, strict=True))
            ]
        return curves

    @property
    def judge(self) -> Judge:
        return Judge(False, [InterimAnalysis(self.seeds, self.seeds)])

    def coverage(self, experiments: int) -> dict[str, float]:
        def holds(found: Estimate, truth: float) -> bool:
            return (found.low or 0) <= truth <= (found.high or math.inf)

        rng, hits = np.random.default_rng(0), []
        change = np.ptp(np.log(self.flops)) * np.polyfit(
            np.log(self.flops), self.curve(self.multiplier * self.flops) - self.curve(self.flops), 1
        )
        for _ in range(experiments):
            found = across_scales(self.draw(rng), "baseline", self.judge)
            (lead,), exponent = found.leads, found.fits[0].exponents[0]
            check = found.fits[0].check
            assert lead.multiplier and lead.change
            hits.append(
                [
                    holds(lead.multiplier, self.multiplier),
                    np.mean([holds(it, self.multiplier) for it in lead.multipliers.values()]),
                    holds(lead.change, change[0]),
                    holds(exponent, EXPONENT) if self.curve is power_law else math.nan,
                    holds(check.interval, 0) if check and self.curve is power_law else math.nan,
                    (lead.multiplier.high or math.inf) / (lead.multiplier.low or 1e-9),
                ]
            )
        names = ("multiplier", "at one scale", "change", "exponent", "error")
        rates = dict(zip(names, np.mean(hits, 0)[:-1].tolist(), strict=True))
        return rates | {"width": float(np.median(hits, 0)[-1])}


LADDERS = {
    "3 rungs, 2 seeds": Ladder(3, 2),
    "3 rungs, 3 seeds": Ladder(3),
    "4 rungs, 3 seeds": Ladder(),
    "6 rungs, 5 seeds": Ladder(6, 5),
    "seeds dominate": Ladder(by_seed=0.015, by_sample=0),
    "the sample dominates": Ladder(by_seed=0.001, by_sample=0.01),
    "one trunk (correlation 0.9)": Ladder(by_seed=0.015, by_sample=0, shared=0.9),
    "no lead": Ladder(multiplier=1, by_seed=0.015, by_sample=0),
    "a curve that is no power law": Ladder(curve=bent),
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["laws", "ladders"])
    parser.add_argument("--experiments", type=int, default=400)
    given = parser.parse_args()
    if given.part == "laws":
        cases = [(3, 2, "normal"), (3, 3, "normal"), (6, 5, "normal")]
        for sizes, budgets, noise in [*cases, (4, 4, "heavy tails"), (4, 4, "more in small runs")]:
            rates = law_coverage(sizes, budgets, noise, given.experiments)
            print(sizes * budgets, noise, *(f"{k} {v:.1%}" for k, v in rates.items()), sep=" | ")
    else:
        for title, ladder in LADDERS.items():
            rates = ladder.coverage(given.experiments)
            width = f"high / low {rates.pop('width'):.2f}"
            print(title, *(f"{k} {v:.1%}" for k, v in rates.items()), width, sep=" | ", flush=True)
