"""How far a metric would move on another held-out sample of the same size: the jackknife."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse

from tzoo.core.errors import TzooError
from tzoo.core.uncertainty import Influence, student
from tzoo.tasks.base import Metric, Record
from tzoo.tasks.metrics import SummedMetric

TEXT_BLOCKS = 20
"""Neighbouring windows share a subject, so running text is left out in this many long blocks."""
MOST_PARTS = 1000
# A metric that has only `compute` reads all records once for each part.
_FEWEST_PARTS, _RECORDS_READ = 32, 100_000


def intervals(
    metrics: Iterable[Metric],
    records: Sequence[Record],
    running_text: bool = False,
    confidence: float = 0.95,
) -> dict[str, tuple[float, float]]:
    """Each metric's confidence interval by name, from the held-out sample's variance alone.

    A metric has none if the records lack its keys or are too few, or if it is not finite.
    """
    found = {}
    for name, each in influences(metrics, records, running_text).items():
        if bounds := each.interval(student(1 - confidence, len(each.parts) - 1)):
            found[name] = bounds
    return found


def influences(
    metrics: Iterable[Metric], records: Sequence[Record], running_text: bool = False
) -> dict[str, Influence]:
    """`influence` of each metric that has one, by name."""
    known = (metric for metric in metrics if records and set(metric.reads) <= records[0].keys())
    found = {metric.entry().name: influence(metric, records, running_text) for metric in known}
    return {name: each for name, each in found.items() if each}


def influence(
    metric: Metric, records: Sequence[Record], running_text: bool = False
) -> Influence | None:
    """What leaving out each part of the records does to the metric."""
    summed = isinstance(metric, SummedMetric)
    most = MOST_PARTS if summed else max(_FEWEST_PARTS, _RECORDS_READ // len(records))
    part, units = _partition(records, running_text, most)
    if units < 2:
        return None
    found = (
        _from_sums(metric, records, part)
        if isinstance(metric, SummedMetric)
        else _by_computing(metric, records, part)
    )
    if found is None or not np.isfinite([found[0], *found[1]]).all():
        return None
    value, without, resolution = found
    count, moved = len(without), value - without
    # Scaled so that the squares sum to the jackknife's variance.
    parts = (moved - moved.mean()) * math.sqrt((count - 1) / count)
    bounds = getattr(metric, "bounds", (-math.inf, math.inf))
    return Influence(value, parts, resolution, bounds, units, running_text)


def _partition(records: Sequence[Record], running_text: bool, most: int) -> tuple[np.ndarray, int]:
    """The part that each record belongs to, and how many independent units there are."""
    rows = np.arange(len(records))
    if running_text:
        blocks = min(len(records), TEXT_BLOCKS)
        return rows * blocks // len(records), blocks
    if "group" in records[0]:
        rows = np.unique([record["group"] for record in records], return_inverse=True)[1]
    units = int(rows.max()) + 1
    # In a fixed random order, so that a file that is sorted or cycles by class does no harm.
    order = np.random.RandomState(0).permutation(units) if units > most else np.arange(units)
    return order[rows] % most, units


_Replicates = tuple[float, np.ndarray, float]
"""The metric on all records, the metric without each part, and its resolution."""


def _from_sums(
    metric: SummedMetric, records: Sequence[Record], part: np.ndarray
) -> _Replicates | None:
    members = sparse.csr_array((np.ones(len(part)), (part, np.arange(len(part)))))
    by_part = (members @ sparse.csr_array(metric.statistics(records))).toarray()
    sums = by_part.sum(0)
    try:
        with np.errstate(invalid="ignore"):  # a diverged model's sums are not finite
            values = metric.from_sums(np.vstack([sums, sums - by_part]))
    except TzooError:  # one part holds everything that is scored
        return None
    decisions, (least, greatest) = metric.decisions(sums), metric.bounds
    resolution = 0 if decisions is None else (greatest - least) / max(decisions, 1)
    return float(values[0]), values[1:], float(resolution)


def _by_computing(
    metric: Metric, records: Sequence[Record], part: np.ndarray
) -> _Replicates | None:
    subsets = (np.flatnonzero(part != left).tolist() for left in range(part.max() + 1))
    try:
        without = np.array([metric.compute([records[i] for i in kept]) for kept in subsets], float)
    except Exception:  # a user's metric may be undefined on a subset, such as one with one class
        return None
    value = float(metric.compute(records))
    least, greatest = getattr(metric, "bounds", (-math.inf, math.inf))
    if math.isfinite(greatest - least):
        return value, without, (greatest - least) / len(records)
    # A metric that counts moves in steps, and the smallest gap between its values is one step.
    gaps = np.diff(np.unique(without))
    gaps = gaps[gaps > 1e-9 * np.ptp(without)]
    return value, without, float(gaps.min()) if gaps.size else 0
