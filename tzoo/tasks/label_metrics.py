"""Metrics for many classes, and for several labels an example."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tzoo.tasks.base import Metric, Record
from tzoo.tasks.metrics import Proportion, Ratio
from tzoo.tasks.trivial import Trivial

TOP = 5


class Top5Accuracy(Proportion):
    """The share of labels that are among the five likeliest classes, from 0 to 1."""

    reads = ("correct_top5", "count")


class MicroF1(Proportion):
    """F1 over all decisions of `multi_label` together, from 0 to 1."""

    reads = ("hits", "labels", "predictions")

    def statistics(self, records: Sequence[Record]) -> np.ndarray:
        hits, labels, given = (np.array([len(r[key]) for r in records]) for key in self.reads)
        return np.stack([hits, (labels + given) / 2], 1)

    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        return sums[:, 0] / sums[:, 1].clip(min=0.5)  # 0 where no label is wanted or given


class HammingLoss(Ratio):
    """The share of the decisions of `multi_label` that are wrong, from 0 to 1."""

    higher_is_better = False
    bounds = (0, 1)
    reads = ("wrong", "decisions")

    def decisions(self, sums: np.ndarray) -> float:
        return sums[1]


class MeanAveragePrecision(Metric):
    """The area under each label's precision-recall curve, averaged over all labels, from 0 to 1."""

    higher_is_better = True
    bounds: ClassVar[tuple[float, float]] = (0, 1)
    reads = ("logits", "label_indices")

    def compute(self, records: Sequence[Record]) -> float:
        scores = np.stack([record["logits"] for record in records], 1)
        wanted = np.zeros(scores.shape, bool)
        rows = np.repeat(np.arange(len(records)), [len(it["label_indices"]) for it in records])
        wanted[[index for record in records for index in record["label_indices"]], rows] = True
        return math.fsum(map(_average_precision, scores, wanted)) / len(scores)


def _average_precision(scores: np.ndarray, wanted: np.ndarray) -> float:
    """The mean precision at each wanted example's score, ties included. 0 without any."""
    everything, own = np.sort(scores), np.sort(scores[wanted])
    right, given = (len(each) - each.searchsorted(own) for each in (own, everything))
    return float((right / given).mean()) if len(own) else 0


def only_label_set(records: Sequence[Record]) -> str | None:
    """The model's answer if it is the same for all examples though their labels vary."""
    answers, truths = ({tuple(it[key]) for it in records} for key in ("predictions", "labels"))
    return ", ".join(answers.pop()) or "(no label)" if len(answers) == 1 < len(truths) else None


def constant_label_sets(records: Sequence[Record]) -> list[Trivial]:
    """The best constant answers: for micro-F1, the accuracy, the Hamming loss and the loss."""
    total, classes = len(records), len(records[0]["logits"])
    counts = Counter(label for record in records for label in record["labels"])
    ranked, sizes = [it for it, _ in counts.most_common()], np.sort([*counts.values()])[::-1]
    f1 = sizes.cumsum() / (counts.total() + total * np.arange(1, len(sizes) + 1))
    given = ranked[: f1.argmax() + 1] if ranked else []
    answers = [
        {"labels": labels, "predictions": given, "hits": [it for it in labels if it in given]}
        | {"logits": np.zeros(classes), "label_indices": record["label_indices"]}
        for record, labels in ((record, record["labels"]) for record in records)
    ]
    usual = Counter(tuple(record["labels"]) for record in records).most_common(1)[0][1]
    wrong = int(np.minimum(sizes, total - sizes).sum())
    shares = np.concatenate([sizes, total - sizes]) / total
    entropy = -float(sum(share * math.log(share) for share in shares if share)) / classes
    named = ", ".join(f"'{label}'" for label in given[:3]) + " and others" * (len(given) > 3)
    return [
        Trivial(f"always answering {named or 'with no label'}", answers),
        Trivial("always giving the commonest set of labels", [{"correct": usual, "count": total}]),
        Trivial(
            "giving the labels that most examples have",
            [{"wrong": wrong, "decisions": total * classes}],
        ),
        Trivial("guessing labels by their frequency", [{"loss": entropy * total, "count": total}]),
    ]
