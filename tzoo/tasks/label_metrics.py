"""Metrics for many classes, and for several labels an example."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tzoo.tasks.base import Metric, Record
from tzoo.tasks.metrics import Proportion, Ratio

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
