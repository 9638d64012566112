"""Batches for inference."""

from collections.abc import Iterator, Sequence

import torch

# More tokens at once leave a CPU's caches, and take a quarter longer each.
_TOKENS_ON_A_CPU = 1024


def by_length(lengths: Sequence[int], size: int, device: torch.device) -> Iterator[list[int]]:
    """The rows of each batch, of at most `size`. Rows of like length share one."""
    rows: list[int] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        spills = device.type == "cpu" and (len(rows) + 1) * lengths[row] > _TOKENS_ON_A_CPU
        if rows and (spills or len(rows) == size):
            yield rows
            rows = []
        rows.append(row)
    if rows:
        yield rows
