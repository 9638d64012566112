"""Cuts a plan into tiles: a few queries, and only the keys that they can reach."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tzoo.ops.attention.plan import AttentionPlan, additive_mask, rows_with_keys
from tzoo.ops.attention.reach import Reach
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens

KEY_BLOCK = 16  # matrix units want sizes in multiples of this
# Bytes of scores computed at once: what a CPU's cache holds, or enough to keep a GPU busy.
CPU_SCORES, GPU_SCORES = 2**21, 2**27


@dataclass(frozen=True, eq=False)
class TileBatch:
    """Tiles of one shape, computed at once. Scores are (batch, heads, tiles, queries, keys)."""

    tiles: int
    queries: list[slice]
    keys: list[slice]
    """Contiguous ranges of token indices, in the order of the tiles."""
    query_tokens: Tokens
    key_tokens: Tokens
    columns: tuple[Tensor, Tensor]
    """The places in the row of the queries and of the keys, shaped like their tokens."""
    masked: slice
    """The columns in which some pair is not allowed."""
    mask: Tensor | None
    """What to add to the scores in those columns."""
    filled: Tensor | None
    """Marks the queries that see any key; None if all do."""


@dataclass(frozen=True)
class Tiling:
    batches: list[TileBatch]
    pairs: int
    """Scores computed for each row and head."""
    overlap: int
    """The most tiles that share one key."""
    complete: bool
    """Every query is in a tile."""


def cut(plan: AttentionPlan, dtype: torch.dtype, rows: int) -> Tiling:
    """Tiles for scores of `dtype`, over `rows` = batch x heads."""
    on_cpu = plan.keys.position.is_cpu
    budget = (CPU_SCORES if on_cpu else GPU_SCORES) // (rows * dtype.itemsize)
    reach = Reach(plan)
    batches: list[TileBatch] = []
    pairs, covered, uses = 0, 0, np.zeros(reach.keys, np.int32)
    tiles = _tiles(reach, _height(reach.typical(), budget, plan.sees_all))
    for (height, width), run in groupby(tiles, lambda tile: (len(tile[0]), len(tile[1]))):
        queries, keys = (np.stack(side) for side in zip(*run, strict=True))
        step = max(budget // (height * width), 1)
        for start in range(0, len(queries), step):
            part, previous = slice(start, start + step), batches[-1] if batches else None
            batches.append(_batch(plan, queries[part], keys[part], dtype, previous))
        pairs += queries.size * width
        covered += queries.size
        np.add.at(uses, keys.ravel(), np.int32(1))
    return Tiling(batches, pairs, int(uses.max()), covered == len(plan.queries))


def _height(keys: int, budget: int, sees_all: bool) -> int:
    """Tall tiles copy keys less often; short ones waste less beside a band or diagonal."""
    if (sees_all or keys >= 2048) and 256 * keys <= 4 * budget:
        return 256
    return 128 if sees_all or keys >= 640 else 64


def _tiles(reach: Reach, height: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The indices of each tile's queries and keys."""
    # Global queries reach every key, so they get tiles of their own.
    for group in (np.flatnonzero(reach.global_queries), np.flatnonzero(~reach.global_queries)):
        for queries in _parts(group, height):
            keys = (
                reach.blocks(queries, KEY_BLOCK)[:, None] * KEY_BLOCK + np.arange(KEY_BLOCK)
            ).ravel()
            if len(keys):
                yield queries, keys[keys < reach.keys]


def _parts(indices: np.ndarray, size: int) -> list[np.ndarray]:
    """Split at multiples of `size`, where blocks of keys begin, unless that leaves slivers."""
    if len(indices) < 1.5 * size:
        return [indices]
    by_index = np.flatnonzero(np.diff(indices // size)) + 1
    by_count = np.arange(size, len(indices), size)
    return np.split(indices, by_index if len(by_index) <= len(by_count) + 1 else by_count)


def _runs(indices: np.ndarray) -> list[slice]:
    flat = indices.ravel()
    ends = np.flatnonzero(np.diff(flat) != 1)
    starts, stops = flat[np.append(0, ends + 1)], flat[np.append(ends, -1)] + 1
    return list(map(slice, starts.tolist(), stops.tolist()))


def _batch(
    plan: AttentionPlan,
    queries: np.ndarray,
    keys: np.ndarray,
    dtype: torch.dtype,
    previous: TileBatch | None,
) -> TileBatch:
    device = plan.keys.position.device
    down, across = (
        upload(torch.from_numpy(it), device) for it in (queries[:, :, None], keys[:, None])
    )
    q, k = _pick(plan.queries, down), _pick(plan.keys, across)
    allowed = plan.allows(q, k)
    place = len(queries), _runs(queries), _runs(keys), q, k, (down[None, None], across[None, None])
    if plan.round:  # planned anew in each layer, and merging the rounds drops rows without keys
        return TileBatch(*place, slice(None), additive_mask(allowed, dtype), None)
    if not allowed.is_cpu:  # looking for the columns that need no mask would wait for the device
        return TileBatch(
            *place, slice(None), additive_mask(allowed, dtype), rows_with_keys(allowed)
        )
    columns = allowed.view(torch.uint8).flatten(0, -2).amin(0)
    partial = np.flatnonzero(columns.numpy() == 0)
    if not len(partial):
        return TileBatch(*place, slice(0), None, None)
    masked = slice(int(partial[0]) // KEY_BLOCK * KEY_BLOCK, int(partial[-1]) + 1)
    mask = additive_mask(allowed[..., masked], dtype)
    if plan.unpadded and previous and previous.mask is not None and mask.equal(previous.mask):
        mask = previous.mask  # along a band, one mask serves all batches and stays in cache
    return TileBatch(*place, masked, mask, rows_with_keys(allowed))


def _pick(tokens: Tokens, indices: Tensor) -> Tokens:
    flat = indices.flatten()
    return tokens.map(
        lambda fact: fact.gather(2, flat.expand(*fact.shape[:2], -1)).unflatten(2, indices.shape)
    )
