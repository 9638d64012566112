"""Linear maps with another weight for each group of rows, where only the device knows the groups.

Rows are sorted into tiles that each belong to one group. The number of tiles follows from the
shapes alone, so the host never waits and the compiler sees one graph.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_ALIGNMENT = 16  # rows; the fused kernel needs groups that start at multiples of 16 bytes
_MOST_GROUPS = 1024
FUSED_WIDTH = 8  # the fused kernel takes only widths that are multiples of this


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


def has_fused_kernel(x: Tensor, count: int, widths: tuple[int, ...]) -> bool:
    """Whether `grouped_mm` has a kernel for this. Otherwise it reads its sizes on the host."""
    fits = count < _MOST_GROUPS and all(width % FUSED_WIDTH == 0 for width in widths)
    built = sys.platform == "linux" and torch.version.hip is None
    if not (x.is_cuda and x.dtype == torch.bfloat16 and fits and built):
        return False
    return torch.cuda.get_device_properties(x.device).major in (9, 10)  # Hopper, B200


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


def stacked(weights: list[Tensor]) -> Tensor:
    """`torch.stack` without a gradient. It copies nothing after `share_storage`."""
    first = weights[0].detach()
    if not _are_adjacent(weights):
        return torch.stack([it.detach() for it in weights])
    return first.as_strided((len(weights), *first.shape), (first.numel(), *first.stride()))


def share_storage(weights: list[Tensor]) -> None:
    """Moves parameters of one shape into one block of memory. Their values stay as they are."""
    if not _are_adjacent(weights):
        with torch.inference_mode(weights[0].is_inference()):
            for weight, view in zip(weights, stacked(weights), strict=True):
                weight.data = view


def _are_adjacent(weights: list[Tensor]) -> bool:
    first = weights[0]
    return all(
        weight.untyped_storage() is first.untyped_storage()
        and weight.storage_offset() == first.storage_offset() + index * first.numel()
        and weight.is_contiguous()
        for index, weight in enumerate(weights)
    )


def grouped_linear(
    x: Tensor, weights: Tensor | list[Tensor], biases: Tensor | None, tiles: Tiles
) -> Tensor:
    """From (tiles, size, inputs) to (tiles, size, outputs), by (groups, outputs, inputs).

    A list of weights is stacked for each product anew. A stack that was kept for the backward pass
    would hold every layer's experts whole, also where FSDP shards them.
    """
    if isinstance(weights, Tensor):
        y = _multiply(x, weights.mT, tiles.groups, tiles.ends)
    else:
        y = _product(x, weights, tiles.groups, tiles.ends, True)
    return y if biases is None else y + biases.index_select(0, tiles.groups)[:, None].to(y.dtype)


def _multiply(x: Tensor, matrices: Tensor, groups: Tensor, ends: Tensor | None) -> Tensor:
    if ends is not None:
        return F.grouped_mm(x.flatten(0, 1), matrices, offs=ends).unflatten(0, x.shape[:2])
    if matrices.is_contiguous():
        return x @ matrices.index_select(0, groups)
    return x @ matrices.mT.index_select(0, groups).mT  # a copy that transposes is slow


@torch.library.custom_op("tzoo::grouped_product", mutates_args=())
def _product(
    x: Tensor, weights: list[Tensor], groups: Tensor, ends: Tensor | None, transposed: bool
) -> Tensor:
    stacked = torch.stack(weights).to(x.dtype)
    return _multiply(x.contiguous(), stacked.mT if transposed else stacked, groups, ends)


@_product.register_fake
def _(x: Tensor, weights: list[Tensor], groups: Tensor, ends: Any, transposed: bool) -> Tensor:
    return x.new_empty(*x.shape[:2], weights[0].shape[0 if transposed else 1])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, groups, ends, ctx.transposed = inputs
    ctx.save_for_backward(x, groups, ends, *weights)
    ctx.trains = any(weight.requires_grad for weight in weights)


def _gradients(ctx: Any, d_y: Tensor) -> tuple[Any, ...]:
    x, groups, ends, *weights = ctx.saved_tensors
    d_y, d_weights = d_y.contiguous(), [None] * len(weights)
    left, right = (d_y, x) if ctx.transposed else (x, d_y)
    if ctx.trains and ends is not None:
        sums = F.grouped_mm(left.flatten(0, 1).T, right.flatten(0, 1), offs=ends)
        d_weights = [*sums.to(weights[0].dtype)]
    elif ctx.trains:
        sums = weights[0].new_zeros(len(weights), *weights[0].shape)
        d_weights = [*sums.index_add_(0, groups, (left.mT @ right).to(sums.dtype))]
    return _product(d_y, weights, groups, ends, not ctx.transposed), d_weights, None, None, None


_product.register_autograd(_gradients, setup_context=_keep)
