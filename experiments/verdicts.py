"""Measures how often verdicts are false, and how many trials they take (docs/verdicts.md).

    python experiments/verdicts.py errors     # false winners, on simulated scores
    python experiments/verdicts.py designs    # `seeds: auto` against other stopping rules
    python experiments/verdicts.py real DIR   # both, on a pool of small models trained in DIR

Every verdict of tzoo's comes from `Judge.decide`, as in a report.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy import stats

from tzoo.comparison.looks import InterimAnalysis, nominal_error
from tzoo.comparison.statistics import SeedScores
from tzoo.comparison.verdicts import Judge
from tzoo.core.uncertainty import Influence
from tzoo.tasks.intervals import TEXT_BLOCKS

MOST = 20
DESIGNS = {
    **{f"{n} seeds": [InterimAnalysis(n, n)] for n in (2, 3, 5, MOST)},
    "auto": [InterimAnalysis(3, MOST, began_auto=True)],
    "reruns": [InterimAnalysis(n, n, number) for number, n in enumerate(range(3, MOST + 1), 1)],
}
MIX = (1, 1.5, 2.5, 4, 8)
"""Five challengers' effects, in deviations of a paired difference."""
PARTS = 60
"""Simulated examples are drawn in this many equal groups, from the groups' sums."""

Draw = Callable[[np.random.Generator, int, int, int], list[SeedScores]]
"""Equally good variants, from a generator and the numbers of variants, seeds and examples."""


def from_means(means: np.ndarray, resolution: float = 0, trained: bool = True) -> list[SeedScores]:
    """From the mean score of each equal part of the sample: (variants, seeds, parts)."""
    values, count = means.mean(-1), means.shape[-1]
    parts = (means - values[..., None]) / math.sqrt(count * (count - 1))
    return [SeedScores(*each, resolution, trained) for each in zip(values, parts, strict=True)]


def losses(ratio: float, unequal: bool = False) -> Draw:
    """Normal noise. At 600 examples, one seed's luck is `ratio` times that of the sample."""

    def draw(
        rng: np.random.Generator, variants: int, seeds: int, examples: int
    ) -> list[SeedScores]:
        scales = 3 ** rng.uniform(-1, 1, (3, variants, 1, 1)) if unequal else np.ones((3, 1, 1, 1))
        of_part = math.sqrt(PARTS / examples)
        means = scales[0] * rng.normal(size=(variants, 1, PARTS)) * of_part
        if ratio:
            means = means + scales[1] * rng.normal(size=(variants, seeds, 1)) * ratio / 600**0.5
            means += scales[2] * rng.normal(size=(variants, seeds, PARTS)) * of_part * min(ratio, 1)
        shared = rng.normal(size=(seeds, 1)) + rng.normal(size=PARTS)  # what pairing removes
        return from_means(means + shared, trained=bool(ratio))

    return draw


def answers(disputed: float, trained: bool = True) -> Draw:
    """Accuracy. Models agree but on a share of the examples, where each variant has its bent."""

    def draw(
        rng: np.random.Generator, variants: int, seeds: int, examples: int
    ) -> list[SeedScores]:
        size = examples // PARTS
        part = np.repeat(np.arange(PARTS), rng.binomial(size, disputed, PARTS))
        bent = rng.beta(0.5, 0.5, (variants, 1, len(part)))
        luck = np.exp(rng.normal(0, 0.2 * trained, (variants, seeds, 1)))
        chance = bent * luck / (bent * luck + 1 - bent)
        right = rng.random((variants, seeds if trained else 1, len(part))) < chance
        wrong = (~right).astype(float) @ np.eye(PARTS)[part]
        means = np.broadcast_to(1 - wrong / size, (variants, seeds, PARTS))
        return from_means(means, 1 / (size * PARTS), trained)

    return draw


WORLDS = {
    "loss, seeds dominate": losses(10),
    "loss, both alike": losses(1),
    "loss, sample dominates": losses(0.1),
    "loss, unequal variances": losses(1, unequal=True),
    "accuracy, 20% disputed": answers(0.2),
    "accuracy, 3% disputed": answers(0.03),
}
SCORED = {"loss": losses(0, unequal=True), "accuracy": answers(0.2, trained=False)}


def against_first(variants: Sequence[SeedScores]) -> list[SeedScores]:
    return [SeedScores.weighted([(1, each), (-1, variants[0])]) for each in variants[1:]]


def false_winners(
    draw: Draw, looks: Sequence[InterimAnalysis], variants: int, examples: int, experiments: int
) -> float:
    """The share of experiments in which a winner is named at any look, though all are equal."""
    rng, named = np.random.default_rng([variants, examples, looks[-1].last]), 0
    for _ in range(experiments):
        family = against_first(draw(rng, variants, looks[-1].last, examples))
        named += any(each.first_found for each in Judge(True, looks).decide(family))
    return named / experiments


def auto(scores: np.ndarray, most: int = MOST) -> tuple[np.ndarray, int]:
    """Which challengers of (variants, seeds) are found better, and the trials that it takes."""
    family = against_first([SeedScores(each, np.zeros((len(each), PARTS))) for each in scores])
    findings = Judge(True, [InterimAnalysis(3, most, began_auto=True)]).decide(family)
    seeds, verdicts = zip(*(each.first_found or (most, None) for each in findings), strict=True)
    return np.array(verdicts) == "better", sum(seeds) + max(seeds)


def rival(levels: Callable[[float], np.ndarray], holm: bool = True) -> Callable:
    """Stops a challenger once its p-value at n seeds is below `levels(error)[n - 2]`."""

    def run(scores: np.ndarray) -> tuple[np.ndarray, int]:
        differences, n = scores[1:] - scores[0], np.arange(2, MOST + 1)
        means = differences.cumsum(1)[:, 1:] / n
        variances = ((differences**2).cumsum(1)[:, 1:] - n * means**2) / (n - 1)
        p = 2 * stats.t.sf(abs(means) / np.sqrt(variances.clip(min=1e-12) / n), n - 1)
        count = len(p)
        last = n[levels(0.05 / count) > 0][-1]
        stops, done, better = np.full(count, last), np.zeros(count, bool), np.zeros(count, bool)
        for look, _ in itertools.product(range(last - 1), range(count)):
            new = ~done & (p[:, look] < levels(0.05 / max(count - holm * done.sum(), 1))[look])
            stops[new], better[new], done[new] = n[look], means[new, look] > 0, True
        return better, stops.sum() + stops.max()

    return run


def rules() -> dict[str, Callable]:
    n = np.arange(2, MOST + 1)

    def pocock(first: int) -> Callable:
        return cache(lambda error: nominal_error(error, first, MOST) * (n >= first))

    @cache
    def mixture(error: float) -> np.ndarray:
        """Where the t-test's likelihood ratio, mixed over effects of about 2, passes 1 / error."""
        root = (error**2 / (1 + 4 * n)) ** (1 / n) * (1 + 4 * n)
        squares = (n - 1) * (1 + 4 * n - root) / np.maximum(root - 1, 1e-300)
        return 2 * stats.t.sf(np.sqrt(squares.clip(max=1e200)), n - 1)

    late = cache(
        lambda error: np.diff(
            2 * stats.norm.sf(stats.norm.isf(error / 2) / np.sqrt(np.r_[1e-9, n / MOST]))
        )
    )
    return {
        "16 seeds for all, Bonferroni": rival(lambda error: error * (n == 16), holm=False),
        "tzoo's auto": auto,
        "Pocock, nothing kept for reruns": rival(pocock(3)),
        "the same from 4 seeds": rival(pocock(4)),
        "the same without Holm": rival(pocock(3), holm=False),
        "O'Brien-Fleming spending": rival(late),
        "mixture e-value": rival(mixture),
        "a plain test after each seed": rival(lambda error: error * (n >= 3), holm=False),
    }


def measure(rule: Callable, noise: Callable[[], np.ndarray], effects, experiments: int) -> tuple:
    """The mean trials, the power on the weakest challenger, and how often any is found better."""
    runs = [rule(noise() + np.array([0, *effects])[:, None]) for _ in range(experiments)]
    better = np.array([found for found, _ in runs])
    return np.mean([trials for _, trials in runs]), better[:, 0].mean(), better.any(1).mean()


def normal_noise(seed: int) -> Callable[[], np.ndarray]:
    rng = np.random.default_rng(seed)
    return lambda: rng.normal(size=(len(MIX) + 1, MOST)) / math.sqrt(2)


def print_designs(noise: Callable[[int], Callable], experiments: int) -> None:
    print("| rule | trials | power on the weakest | any of five equal ones found better |")
    for name, rule in rules().items():
        trials, power, _ = measure(rule, noise(0), MIX, experiments)
        false = measure(rule, noise(1), [0] * len(MIX), experiments)[2]
        print(f"| {name} | {trials:.1f} | {power:.1%} | {false:.1%} |", flush=True)


def print_errors(experiments: int) -> None:
    """A cell has the mean and the worst of 2, 5 and 10 variants on 60, 600 and 10,020 examples."""
    sizes = list(itertools.product((2, 5, 10), (60, 600, 10_020)))

    def cell(draw: Draw, looks: list[InterimAnalysis]) -> str:
        count = experiments // 2 if looks[0].first < looks[-1].last else experiments
        rates = [false_winners(draw, looks, *size, count) for size in sizes]
        return f"{np.mean(rates):.1%} ({max(rates):.1%})"

    print("| |", " | ".join(DESIGNS), "|")
    for name, draw in WORLDS.items():
        print(f"| {name} |", " | ".join(cell(draw, it) for it in DESIGNS.values()), "|", flush=True)
    for name, draw in SCORED.items():
        print(f"only scored, {name}, 1 seed:", cell(draw, [InterimAnalysis(1, 1)]))


SMALL = {"dim": 16, "depth": 1, "heads": 2, "init": "fan_in"}
POOLS = {
    "sentences": {
        "model": {"type": "encoder", **SMALL, "head": {"type": "classifier", "pooling": "mean"}},
        "task": "classification",
        "data": {"type": "sst2", "val": 0.15, "tokenizer": {"type": "bpe", "vocab_size": 1000}},
    },
    "running text": {
        "model": {"type": "decoder", **SMALL},
        "task": "causal_lm",
        "data": {"type": "shakespeare", "val": 0.2, "length": 32},
    },
}


def train_pool(name: str, folder: Path, seeds: int) -> dict[str, np.ndarray]:
    """Accuracy and loss of small models on a large held-out set: (variants, seeds, examples)."""
    import tzoo

    train = {"steps": 60, "batch_size": 64, "eval_batch_size": 512, "eval_every": 60}
    train |= {"optimizer": {"type": "adamw", "lr": 0.02}, "precision": "32-true"}
    variants = {"plain": {}, "wide": {"model.dim": 24}, "post": {"model.norm_position": "post"}}
    experiment = {"base": POOLS[name] | {"train": train}, "variants": variants, "seeds": seeds}
    results = tzoo.compare(experiment, folder / name, progress=False).results
    records = [[results.records(trial, "val") for trial in row.trials] for row in results.rows]
    return {
        metric: np.array([[[r[key] / r["count"] for r in it] for it in row] for row in records])
        for metric, key in {"accuracy": "correct", "loss": "loss"}.items()
    }


def from_pool(pool: np.ndarray, running_text: bool, counts_answers: bool) -> Draw:
    """Seeds and a small held-out set from the pool, less each variant's mean on all of it."""
    pool = pool - pool.mean((1, 2), keepdims=True)

    def draw(
        rng: np.random.Generator, variants: int, seeds: int, examples: int
    ) -> list[SeedScores]:
        rows = rng.integers(pool.shape[2], size=examples)
        if running_text:  # one stretch of the text
            rows = (rows[0] + np.arange(examples)) % pool.shape[2]
        # For each variant on its own: drawing one seed twice for all would fake a lack of noise.
        chosen = rng.integers(pool.shape[1], size=(variants, seeds, 1))
        drawn = pool[np.arange(variants)[:, None, None], chosen, rows]
        if running_text:
            drawn = drawn.reshape(variants, seeds, TEXT_BLOCKS, -1).mean(-1)
        like = Influence(0, drawn[0, 0], 0, (0, math.inf), drawn.shape[2], running_text)
        found = from_means(drawn, counts_answers / examples, trained=pool.shape[1] > 1)
        return [replace(each, like=like) for each in found]

    return draw


def print_real(folder: Path, seeds: int, experiments: int) -> None:
    pools = {name: train_pool(name, folder, seeds) for name in POOLS}
    designs = {"only scored": [InterimAnalysis(1, 1)], **DESIGNS}
    print("| |", " | ".join(designs), "|")
    cases = [("sentences", "accuracy"), ("sentences", "loss"), ("running text", "loss")]
    for (name, metric), examples in itertools.product(cases, (60, 600)):
        pool, rates = pools[name][metric], []
        for looks in designs.values():
            sets = np.split(pool, seeds, axis=1) if looks[0].last == 1 else [pool]
            draws = (from_pool(each, name == "running text", metric == "accuracy") for each in sets)
            count = experiments // len(sets)
            found = [false_winners(draw, looks, len(pool), examples, count) for draw in draws]
            rates.append(f"{np.mean(found):.1%}")
        print(f"| {name}, {metric}, {examples} of {pool.shape[2]} |", " | ".join(rates), "|")
    scores = np.concatenate([each["loss"].mean(2) for each in pools.values()])
    scores = ((scores - scores.mean(1, keepdims=True)) / scores.std(1, keepdims=True)).ravel()

    def noise(seed: int) -> Callable[[], np.ndarray]:
        rng = np.random.default_rng(seed)
        return lambda: rng.choice(scores, (len(MIX) + 1, MOST)) / math.sqrt(2)

    print_designs(noise, experiments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["errors", "designs", "real"])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/pool"))
    parser.add_argument("--experiments", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=10, help="of each variant in the pool")
    given = parser.parse_args()
    if given.part == "errors":
        print_errors(given.experiments)
    elif given.part == "designs":
        print_designs(normal_noise, given.experiments)
    else:
        print_real(given.folder, given.seeds, given.experiments)
