"""Each image ranks all captions of a split, and each caption all its images."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from tzoo.tasks.base import Record, by_row
from tzoo.tasks.metrics import Proportion

_SCORES_AT_ONCE = 2**22


def ranked(records: Sequence[Record]) -> list[Record]:
    """From each pair's embeddings to its loss and ranks, among distinct images and captions.

    Only the first pair of an image holds its `caption_rank`, so that each query counts once; and
    likewise for `image_rank`. The captions of one image fare alike, so they form one `group`.
    """
    (images, image), (captions, caption) = (_distinct(records, key) for key in ("image", "caption"))
    caption_ranks, caption_losses = _search(images, captions, image, caption)
    image_ranks, image_losses = _search(captions, images, caption, image)
    return by_row(
        loss=(caption_losses + image_losses) / 2,
        count=[1] * len(records),
        group=image,
        caption_rank=[caption_ranks.pop(query, None) for query in image.tolist()],
        image_rank=[image_ranks.pop(query, None) for query in caption.tolist()],
    )


def _distinct(records: Sequence[Record], key: str) -> tuple[Tensor, Tensor]:
    """The distinct embeddings, and which of them each record has."""
    ids = [record[f"{key}_id"] for record in records]
    _, firsts, which = np.unique(ids, return_index=True, return_inverse=True)
    return torch.from_numpy(np.stack([records[i][key] for i in firsts])), torch.from_numpy(which)


def _search(
    queries: Tensor, answers: Tensor, query: Tensor, answer: Tensor
) -> tuple[dict[int, float], Tensor]:
    """The rank of each query's best right answer, and for each pair its query's loss.

    `query` and `answer` list the right pairs. The loss is that of choosing any right answer.
    """
    ranks, losses, step = [], [], max(1, _SCORES_AT_ONCE // len(answers))
    for start in range(0, len(queries), step):
        scores = queries[start : start + step] @ answers.T
        here = (query >= start) & (query < start + step)
        wrong = torch.ones_like(scores, dtype=torch.bool)
        wrong[query[here] - start, answer[here]] = False
        right = scores.masked_fill(wrong, -torch.inf)
        # Ties count against, or a model that gives all inputs one embedding would score 100%.
        ranks += (1 + (wrong & ~(scores < right.amax(1, keepdim=True))).sum(1)).tolist()
        losses.append(scores.logsumexp(1) - right.logsumexp(1))
    return dict(enumerate(ranks)), torch.cat(losses)[query]


class CaptionRecall(Proportion):
    """The share of images with a right caption among their best `k`, from 0 to 1."""

    reads: ClassVar[tuple[str, ...]] = ("caption_rank",)

    k: PositiveInt = 1
    """How many answers may be tried."""

    def statistics(self, records: Sequence[Record]) -> np.ndarray:
        ranks = np.array([record[self.reads[0]] or 0 for record in records])  # 0: a repeat
        return np.stack([(ranks > 0) & (ranks <= self.k), ranks > 0], 1).astype(np.float64)


class CaptionRecall5(CaptionRecall):
    """The share of images with a right caption among their best five, from 0 to 1."""

    k: PositiveInt = 5
    """How many answers may be tried."""


class ImageRecall(CaptionRecall):
    """The share of captions with a right image among their best `k`, from 0 to 1."""

    reads = ("image_rank",)


class ImageRecall5(CaptionRecall5):
    """The share of captions with a right image among their best five, from 0 to 1."""

    reads = ("image_rank",)
