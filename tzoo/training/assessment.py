"""Scores with what is needed to judge them: intervals, the trivial baseline, and notices."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from tzoo.blocks.plain_parts import unread_positions
from tzoo.core.notices import Notice
from tzoo.data.base import Batch
from tzoo.tasks import trivial
from tzoo.tasks.intervals import intervals
from tzoo.training.loaders import EvaluationLoader
from tzoo.training.scoring import Scores
from tzoo.training.setup import Setup

T = TypeVar("T")
log = logging.getLogger("tzoo")

# Enough training text to tell the frequent tokens, and little beside one evaluation.
_COUNTED_TOKENS, _MOST_ROWS = 2**18, 4096


@dataclass
class Assessment:
    """Keys are a split and a metric, as in `val/accuracy`."""

    metrics: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The 95% confidence interval of each metric, over the sampling of held-out data."""
    baselines: dict[str, float] = field(default_factory=dict)
    """Each metric for a model that never reads its input."""
    notices: list[Notice] = field(default_factory=list)
    by_position: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """For each split, a language model's loss against the tokens that it has read."""

    @classmethod
    def of(cls, setup: Setup, scores: Mapping[str, Scores]) -> Self:
        whole = cls(notices=[*setup.data.notices, *setup.notices])
        for name, examples in setup.data.splits.items():
            whole.notices += examples.notices(name)
        unread = dict.fromkeys(filter(None, map(unread_positions, setup.options.stacks)))
        whole.notices += [Notice("unread", "", text) for text in unread]
        for split, found in scores.items():
            whole._add(setup, split, found)
        return whole

    @classmethod
    def stored(cls, result: Mapping[str, Any]) -> Self:
        """From a result.json. One of format 1 has metrics alone."""
        return cls(
            result["metrics"],
            {name: (low, high) for name, (low, high) in result.get("intervals", {}).items()},
            result.get("baselines", {}),
            [Notice(**notice) for notice in result.get("notices", ())],
            result.get("by_position", {}),
        )

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    def _add(self, setup: Setup, split: str, scores: Scores) -> None:
        task = setup.run.task.scored.reporting(setup.options)
        if task is not setup.run.task.scored:
            scores = replace(scores, values=task.summarize(scores.records))
        baseline = _TrivialBaseline(setup, split, scores)
        bounds = intervals(task.metrics, scores.records, scores.running_text)
        self.metrics |= _prefixed(split, scores.values)
        self.intervals |= _prefixed(split, bounds)
        self.baselines |= _prefixed(split, baseline.values)
        if scores.by_position:
            self.by_position[split] = scores.by_position
        if text := baseline.verdict(bounds):
            self.notices.append(Notice("trivial", split, text))
        self.notices += task.notices(split, scores.records)


def _prefixed(split: str, figures: Mapping[str, T]) -> dict[str, T]:
    return {f"{split}/{name}": figure for name, figure in figures.items()}


class _TrivialBaseline:
    """The scores of a model that never reads its input."""

    def __init__(self, setup: Setup, split: str, scores: Scores) -> None:
        self.task, self.scores = setup.run.task.scored.reporting(setup.options), scores
        self.values: dict[str, float] = {}
        self.how: dict[str, str] = {}
        for guess in _trivial_models(setup, split, scores):
            values = self.task.summarize(guess.records)
            self.values |= values
            self.how |= dict.fromkeys(values, guess.how)

    def verdict(self, bounds: Mapping[str, tuple[float, float]]) -> str | None:
        """Why the main metric shows no skill, if it does not."""
        if (answer := trivial.only_answer(self.scores.records)) is not None:
            return f"The model gives one answer, '{answer[:60]}', to every example."
        metric = self.task.metrics[0]
        if (name := metric.entry().name) not in self.values:
            return None
        sign, baseline = 1 if metric.higher_is_better else -1, self.values[name]
        value = self.scores.values[name]
        worst = min(sign * bound for bound in (value, *bounds.get(name, ())))
        if worst > sign * baseline:
            return None
        degree = "not clearly" if sign * value > sign * baseline else "no"
        return (
            f"Its {name} of {value:.4g} is {degree} better than {self.how[name]} ({baseline:.4g})."
        )


def _trivial_models(setup: Setup, split: str, scores: Scores) -> Iterator[trivial.Trivial]:
    data = setup.data
    writer = data.target_tokenizer or data.tokenizer
    if setup.run.task.predicts_tokens and writer:
        held_out = (each.batch for each in EvaluationLoader(setup, split, 0, 1))
        yield trivial.from_token_counts(_training_sample(setup), held_out, writer.token_bytes)
    yield from trivial.from_answers(scores.records)


def _training_sample(setup: Setup) -> Iterator[Batch]:
    """Evenly spaced rows, which are the same for every seed and batch size."""
    if (split := setup.data.splits.get("train")) is None:
        return
    width = split.width or (1 if split.lengths is None else max(int(split.lengths.mean()), 1))
    count = min(len(split), _MOST_ROWS, max(_COUNTED_TOKENS // width, 1))
    for rows in np.array_split(np.arange(count) * len(split) // count, math.ceil(count / 64)):
        yield setup.batch("train", rows, rows)


def announce(notices: Sequence[Notice]) -> None:
    for notice in notices:
        log.warning("Notice: %s", notice)
