"""Linear maps with another weight for each group of rows, where only the device knows the groups.

Rows are sorted into tiles that each belong to one group. The number of tiles follows from the
shapes alone, so the host never waits and the compiler sees one graph.
"""

import sys
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_ALIGNMENT = 16  # rows; the fused kernel needs groups that start at multiples of 16 bytes


class Tiles(NamedTuple):
    size: int
    """Rows in a tile."""
    groups: Tensor
    """The group of each tile."""
    sources: Tensor
    """For each row of the tiles, the given row that it holds. Filling repeats the first."""
    places: Tensor
    """For each given row, its place in the tiles."""
    ends: Tensor | None = None
    """The row after each group's last, for the fused kernel."""


def has_fused_kernel(weights: Tensor) -> bool:
    """Whether `grouped_mm` has a kernel for these. Otherwise it reads its sizes on the host."""
    aligned = weights.shape[1] % 8 == weights.shape[2] % 8 == 0
    if not (weights.is_cuda and weights.dtype == torch.bfloat16 and aligned):
        return False
    built = sys.platform == "linux" and torch.version.hip is None
    takes = weights.shape[0] < 1024 and torch.cuda.get_device_properties(weights.device).major
    return built and takes in (9, 10)  # Hopper, and Blackwell's cards for data centres


def group_sizes(groups: Tensor, count: int, counted: Tensor | None = None) -> Tensor:
    """`bincount`, which on a GPU would wait to learn the length of its result."""
    ones = torch.ones_like(groups) if counted is None else counted.expand_as(groups).long()
    return groups.new_zeros(count).scatter_add_(0, groups.flatten(), ones.flatten())


def laid_out(groups: Tensor, sizes: Tensor, rooms: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """`sources` and `places` as in `Tiles`, for `total` rows of which each group has its room."""
    index, gaps = torch.arange(groups.shape[0], device=groups.device), rooms - sizes
    in_order, order = groups.sort(stable=True)
    places = torch.empty_like(index).scatter_(0, order, index + (gaps.cumsum(0) - gaps)[in_order])
    return index.new_zeros(total).scatter_(0, places, index), places


def tiled(groups: Tensor, count: int, fused: bool) -> Tiles:
    """Lays out rows that belong to `groups`, each of which is below `count`."""
    rows = groups.shape[0]
    if rows <= count:  # as in decoding, where most groups are empty
        index = torch.arange(rows, device=groups.device)
        return Tiles(1, groups, index, index)
    if fused:
        size, tiles = _ALIGNMENT, rows // _ALIGNMENT + count
    else:  # each tile copies its weight, so they are few: two for a group of the mean size
        size, tiles = (rows + 2 * count - 1) // (2 * count), 3 * count
    sizes = group_sizes(groups, count)
    # An empty group gets a tile too, so that the fused kernel writes its weight's gradient.
    taken = ((sizes + size - 1) // size).clamp(min=1)
    sources, places = laid_out(groups, sizes, taken * size, tiles * size)
    # The last group takes the tiles that are left over, so that every row is computed.
    ends = torch.cat([taken[:-1].cumsum(0), taken.new_full((1,), tiles)])
    owners = (torch.arange(tiles, device=groups.device)[:, None] >= ends).sum(1)
    return Tiles(size, owners, sources, places, (ends * size).int() if fused else None)


def grouped_linear(x: Tensor, weights: Tensor, biases: Tensor | None, tiles: Tiles) -> Tensor:
    """From (tiles, size, inputs) to (tiles, size, outputs), by (groups, outputs, inputs)."""
    if tiles.ends is None:
        y = x @ weights.index_select(0, tiles.groups).mT
    else:
        y = F.grouped_mm(x.flatten(0, 1), weights.mT, offs=tiles.ends).unflatten(0, x.shape[:2])
    return y if biases is None else y + biases.index_select(0, tiles.groups)[:, None].to(y.dtype)
