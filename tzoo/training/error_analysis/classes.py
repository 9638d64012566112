"""Precision and recall for each class, and which classes are taken for which."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tzoo.tasks.base import Record, holds_label_sets

Confusions = Counter[tuple[str, str]]
"""How often each label got each prediction."""

_Z = 1.959964  # for 95%


class ClassScores(NamedTuple):
    """As in scikit-learn, a share of nothing is 0."""

    label: str
    support: int
    """How often it is the right answer."""
    predicted: int
    hits: int

    @property
    def precision(self) -> float:
        return self.hits / max(self.predicted, 1)

    @property
    def recall(self) -> float:
        return self.hits / max(self.support, 1)

    @property
    def f1(self) -> float:
        return 2 * self.hits / max(self.support + self.predicted, 1)

    def interval(self, count: int) -> tuple[float, float]:
        """Wilson's 95% interval for the hits among `count`, which holds for few examples too."""
        centre = self.hits + _Z**2 / 2
        spread = _Z * (self.hits * (count - self.hits) / max(count, 1) + _Z**2 / 4) ** 0.5
        low, high = ((centre + sign * spread) / (count + _Z**2) for sign in (-1, 1))
        return max(low, 0), min(high, 1)

    def dump(self) -> dict[str, str | float]:
        found: dict[str, str | float] = {"label": self.label}
        found |= {"precision": self.precision, "recall": self.recall, "f1": self.f1}
        found |= {"support": self.support, "predicted": self.predicted, "hits": self.hits}
        for name, count in (("precision", self.predicted), ("recall", self.support)):
            found[f"{name}_low"], found[f"{name}_high"] = self.interval(count)
        return found


def confusions(records: Sequence[Record]) -> Confusions:
    """Empty for sets of labels, where no prediction stands in the place of a label."""
    if holds_label_sets(records[0]):
        return Counter()
    pairs = (zip(it["labels"], it["predictions"], strict=False) for it in records)
    return Counter(pair for it in pairs for pair in it)


def class_scores(records: Sequence[Record], names: Sequence[str]) -> list[ClassScores]:
    """For each of the model's classes, in its order."""
    support, predicted = (
        Counter(name for record in records for name in record[key])
        for key in ("labels", "predictions")
    )
    hits = Counter(name for record in records for name in record.get("hits", ()))
    hits.update({label: n for (label, given), n in confusions(records).items() if label == given})
    every = dict.fromkeys([*names, *support, *predicted])
    return [ClassScores(name, support[name], predicted[name], hits[name]) for name in every]


def weakest_first(classes: Sequence[ClassScores]) -> list[ClassScores]:
    """Those that occur or are predicted, by their F1, and then by how much is at stake."""
    seen = (it for it in classes if it.support or it.predicted)
    return sorted(seen, key=lambda it: (it.f1, -it.support - it.predicted))
