"""A language model's loss against the number of tokens that it has read."""

from collections.abc import Sequence

import numpy as np

from tzoo.tasks.base import Record

KEY = "by_position"
# Two bins for each doubling: the loss changes with the logarithm of the context.
_EDGES = np.unique(np.round(2 ** (np.arange(50) / 2)).astype(int))


def binned(positions: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """(3, bins): each bin's count of targets, their summed loss and their summed context."""
    bins = _EDGES.searchsorted(positions + 1)
    return np.stack([np.bincount(bins, each) for each in (None, losses, positions + 1)])


def curve(records: Sequence[Record]) -> dict[str, list[float]]:
    """For each bin, the mean `position` (tokens read, from 1), mean `loss` and `count`."""
    totals = np.zeros((3, len(_EDGES) + 1))
    for sums in (record[KEY] for record in records if KEY in record):
        totals[:, : sums.shape[1]] += sums
    count, loss, position = totals[:, totals[0] > 0]
    columns = {"position": position / count, "loss": loss / count, "count": count.astype(int)}
    return {name: column.tolist() for name, column in columns.items()} if len(count) else {}
