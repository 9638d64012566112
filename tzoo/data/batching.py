"""Which examples make up each batch: a pure function of the seed and the step."""

from itertools import pairwise

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.data.base import OWN_SEED_BITS, Split

Selection = tuple[np.ndarray, np.ndarray]
"""The `rows` and `seeds` that `Split.batch` takes."""

# Sorting by length within this many batches removes most padding and keeps batches varied.
_POOL = 50


class TrainingBatches:
    """`batches[step]` is that step's global batch, of `size` examples or at most `tokens` tokens.

    Each epoch takes `per_epoch` steps and holds every example. Under `size` all batches are full:
    what the last one lacks is drawn again. A budget of `tokens` counts padding.
    """

    def __init__(
        self,
        split: Split,
        seed: int,
        size: int | None = None,
        tokens: int | None = None,
        by_length: bool = True,
    ) -> None:
        self.split, self.count, self.seed, self.tokens = split, len(split), seed, tokens
        self.lengths = split.lengths if by_length or tokens else None
        if tokens:
            longest = split.width if self.lengths is None else int(self.lengths.max())
            if longest and longest > tokens:
                raise TzooError(
                    f"a batch of {tokens} tokens cannot hold an example of {longest}. "
                    "Raise the budget, or lower data.length."
                )
        self.borders = _borders(split, size, tokens)
        self.per_epoch = len(self.borders) - 1
        self._shuffled: tuple[int, np.ndarray, np.ndarray, int] | None = None

    def __getitem__(self, step: int) -> Selection:
        epoch, place = divmod(step, self.per_epoch)
        if self._shuffled is None or self._shuffled[0] != epoch:
            self._shuffled = (epoch, *self._shuffle(epoch))
        _, rows, order, shared = self._shuffled
        rows = rows[self.borders[order[place]] : self.borders[order[place] + 1]]
        own = np.random.default_rng([self.seed, 1, step]).integers(2**OWN_SEED_BITS, size=len(rows))
        return rows, own | shared << OWN_SEED_BITS

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray, int]:
        """The epoch's rows, the order of its batches, and the part of the seed that they share."""
        random = np.random.default_rng([self.seed, 0, epoch])
        local = self.split.local_order(np.arange(self.count), random)
        rows = random.permutation(self.count) if local is None else local
        rows = np.pad(rows, (0, self.borders[-1] - self.count), "wrap")
        if self.lengths is not None:
            # With a token budget, the sorted lengths and batch borders are the same every epoch.
            pool = len(rows) if self.tokens else _POOL * self.borders[1]
            rows = rows[np.lexsort((self.lengths[rows], np.arange(len(rows)) // pool))]
        return (
            rows,
            random.permutation(self.per_epoch) if local is None else np.arange(self.per_epoch),
            int(random.integers(2 ** (63 - OWN_SEED_BITS))),
        )


def evaluation_batches(
    split: Split, size: int | None = None, tokens: int | None = None
) -> list[Selection]:
    """Every example once, short ones first, each with a seed that depends on its row alone."""
    rows = np.arange(len(split)) if split.lengths is None else split.lengths.argsort(kind="stable")
    seeds = np.random.default_rng(0).integers(2**63, size=len(split))
    return [(rows[a:b], seeds[rows[a:b]]) for a, b in pairwise(_borders(split, size, tokens))]


def _borders(split: Split, size: int | None, tokens: int | None) -> np.ndarray:
    """Where batches begin and end, among rows sorted by length if they differ."""
    if tokens and split.lengths is not None:
        lengths, borders = np.sort(split.lengths).clip(1), [0]
        while (start := borders[-1]) < len(lengths):
            ahead = lengths[start : start + tokens // lengths[start]]
            fitting = int((ahead * np.arange(1, len(ahead) + 1) <= tokens).sum())
            borders.append(start + max(1, fitting))
        return np.array(borders)
    if tokens:
        if split.width is None:
            raise TzooError("images are not batched by tokens. Set train.batch_size instead.")
        size = max(1, tokens // split.width)
    assert size, "give a size or a budget of tokens"
    return np.arange(0, len(split) + size, size)
