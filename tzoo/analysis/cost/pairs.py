"""How many query-key pairs a pattern allows, counted from its definition."""

import numpy as np
import torch

from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.reach import Reach

TILE = 128
EXACT_LENGTH = 16384
"""Beyond this many tokens, a sample of the queries stands for all."""
SAMPLED_TILES = 64
PAIRS_AT_ONCE = 2**20


def allowed_pairs(plan: AttentionPlan) -> float:
    """The mean number of allowed query-key pairs per row and head."""
    queries, keys = len(plan.queries), len(plan.keys)
    if not plan.needs_mask:
        return queries * keys - (queries * (queries - 1) // 2 if plan.causal else 0)
    return sum(map(_pairs_of_round, plan.rounds or [plan]))


def _pairs_of_round(plan: AttentionPlan) -> float:
    reach, queries = Reach(plan), np.arange(len(plan.queries))
    if len(queries) <= EXACT_LENGTH:
        tiles = np.split(queries, np.arange(TILE, len(queries), TILE))
        return sum(_pairs(plan, reach, tile) for tile in tiles)
    # The first queries are counted whole, since global tokens lie there.
    pairs, random = _pairs(plan, reach, queries[:TILE]), np.random.default_rng(0)
    for stretch in np.array_split(queries[TILE:], SAMPLED_TILES):
        start = (len(stretch) - TILE) // 2 + random.integers(-TILE // 4, TILE // 4)
        tile = stretch[start : start + TILE]
        near = TILE * max(len(reach.blocks(tile, TILE)), 1)
        some = random.permutation(tile)[: max(PAIRS_AT_ONCE // near, 1)]
        pairs += _pairs(plan, reach, some) * len(stretch) / len(some)
    return pairs


def _pairs(plan: AttentionPlan, reach: Reach, rows: np.ndarray) -> float:
    near = (reach.blocks(rows, TILE)[:, None] * TILE + np.arange(TILE)).ravel()
    q, pairs = plan.queries.as_queries(torch.from_numpy(rows)), 0.0
    for k in torch.from_numpy(near[near < len(plan.keys)]).split(PAIRS_AT_ONCE // len(rows)):
        allowed = plan.allows(q, plan.keys.as_keys(k))
        pairs += int(allowed.count_nonzero()) / allowed.shape[:2].numel()
    return pairs
