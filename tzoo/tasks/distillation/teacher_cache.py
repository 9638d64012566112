"""A teacher's activations on disk, so that it reads each training example only once."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tzoo.data.base import Batch, Split
from tzoo.data.batching import evaluation_batches
from tzoo.data.cache import cached
from tzoo.models.storage import read_weights, write_weights
from tzoo.tasks.distillation.activations import Activations, Ragged

_PAGE_ROWS = 32
_OPEN_PAGES = 4096  # each is a mapped file


class TeacherCache:
    """Rows are cached in fixed batches, called pages, so that all runs get the same values."""

    def __init__(self, split: Split, batch: Callable[[np.ndarray, np.ndarray], Batch]) -> None:
        self.batch = batch
        self.pages = evaluation_batches(split, _PAGE_ROWS)
        self.rank = np.concatenate([rows for rows, _ in self.pages]).argsort()
        self._open = lru_cache(_OPEN_PAGES)(self._page)

    def read(
        self,
        rows: list[int],
        names: Iterable[str],
        key: Any,
        compute: Callable[[Batch], Activations],
    ) -> Activations:
        """`compute` fills the pages that are missing. `key` says all that its values depend on."""
        places = [divmod(rank, _PAGE_ROWS) for rank in self.rank[rows].tolist()]
        pages = {page: self._open(page, key, compute) for page, _ in places}
        parts = {name: [pages[page][name][row] for page, row in places] for name in names}
        return {
            name: Ragged(torch.cat(each), torch.tensor([len(part) for part in each]))
            for name, each in parts.items()
        }

    def _page(
        self, number: int, key: Any, compute: Callable[[Batch], Activations]
    ) -> dict[str, tuple[torch.Tensor, ...]]:
        batch = self.batch(*self.pages[number])

        def write(folder: Path) -> None:
            activations = compute(batch)
            for field, file in _files(folder):
                values = {name: getattr(each, field) for name, each in activations.items()}
                write_weights(values, file, folder.parent)

        content = {
            name: [value.shape, sha256(value.numpy().tobytes()).hexdigest()]
            for name, value in batch.items()
        }
        folder = cached("teachers", [key, content], write)
        items, counts = (read_weights(file) for _, file in _files(folder))
        return {name: items[name].split(counts[name].tolist()) for name in items}


def _files(folder: Path) -> list[tuple[str, Path]]:
    return [(field, folder / f"{field}.safetensors") for field in Ragged._fields]
