"""Which keys a group of queries can reach, worked out without looking at every pair."""

import numpy as np
import torch
from torch import Tensor

from tzoo.ops.attention.plan import AttentionPlan


class Reach:
    """For each query, ranges of key indices that cover all of its allowed keys."""

    def __init__(self, plan: AttentionPlan) -> None:
        plan = plan.host
        facts = [plan.keys.segment, *plan.keys.marks.values(), plan.queries.segment]
        rows = np.broadcast_shapes(*(fact.shape[:2] for fact in facts))
        same_band = plan.round and all(isinstance(offset, int) for offset in plan.round.span)
        if plan.unpadded and same_band and "is_global" not in plan.keys.marks:
            rows = (1, 1)  # however each head orders its tokens, the band is the same
        count = len(plan.queries)

        def flat(fact: Tensor | int, length: int) -> Tensor:
            needed = torch.atleast_3d(torch.as_tensor(fact))[: rows[0], : rows[1]]
            return needed.expand(*rows, length).flatten(0, 1).contiguous()

        self.rows, self.keys = rows, len(plan.keys)
        segment, wanted = flat(plan.keys.segment, self.keys), flat(plan.queries.segment, count)
        # Offsets count real tokens, so they are turned into indices through this running count.
        rank = (segment > 0).cumsum(-1)
        own = rank[:, -count:]

        def first_at(offset: Tensor | int) -> Tensor:
            if plan.unpadded:
                return (own - 1 + flat(offset, count)).clamp(0, self.keys)
            return torch.searchsorted(rank, own + flat(offset, count))

        start, stop = torch.zeros_like(wanted), torch.full_like(wanted, self.keys)
        if not plan.unpadded:
            documents = segment.cummax(-1).values
            start = torch.searchsorted(documents, wanted)
            stop = torch.searchsorted(documents, wanted, right=True)
            stop = torch.searchsorted(rank, rank.gather(-1, (stop - 1).clamp(min=0))) + 1
        if plan.causal and plan.pattern and plan.aligned and not plan.round:
            ahead = plan.pattern.lookahead(plan.queries)
            stop = stop.minimum(first_at(0 if ahead is None else ahead) + 1)
        stop = torch.where(wanted > 0, stop.clamp(max=self.keys), 0)
        self.document = start[None].numpy(), stop[None].numpy()

        self.global_queries = np.zeros(count, bool)
        self.global_keys = np.zeros(0, np.int64)
        self.stretches = self.document
        if plan.spans is None:
            return
        starts = torch.stack([first_at(first) for first, _ in plan.spans]).maximum(start)
        stops = torch.stack([first_at(last) + 1 for _, last in plan.spans]).minimum(stop)
        if "is_global" in plan.keys.marks and plan.first_round:
            is_global = flat(plan.keys["is_global"], self.keys)
            wide = is_global[:, -count:]
            starts, stops = torch.where(wide, start, starts), torch.where(wide, stop, stops)
            self.global_queries = wide.any(0).numpy()
            self.global_keys = np.flatnonzero(is_global.any(0).numpy())
        self.stretches = starts.numpy(), stops.numpy()

    def typical(self) -> int:
        """About how many keys one query reaches."""
        starts, stops = self.stretches
        return int(np.median((stops - starts).clip(min=0).sum(0).max(0)))

    def blocks(self, queries: np.ndarray, size: int) -> np.ndarray:
        """The blocks of `size` keys that these queries reach in any row, in order."""
        starts, stops = _filled(self.stretches, queries)
        if len(starts) and len(self.global_keys):
            first, last = _filled(self.document, queries)
            inside = (self.global_keys >= first.min()) & (self.global_keys < last.max())
            starts = np.concatenate([starts, self.global_keys[inside]])
            stops = np.concatenate([stops, self.global_keys[inside] + 1])
        if not len(starts):
            return starts
        starts, stops = starts // size, (stops + size - 1) // size
        low, span = starts.min(), stops.max() - starts.min() + 1
        opened = np.bincount(starts - low, minlength=span) - np.bincount(
            stops - low, minlength=span
        )
        return low + np.flatnonzero(opened.cumsum())

    def grid(self, size: int) -> np.ndarray:
        """Marks the blocks of pairs within reach: (rows, heads, query blocks, key blocks)."""
        starts, stops = self.stretches
        shape = starts.shape[1], -(-starts.shape[2] // size), -(-self.keys // size) + 1
        _, row, query = place = np.nonzero(starts < stops)
        line = (row * shape[1] + query // size) * shape[2]
        opened, closed = (
            np.bincount(line + block, minlength=np.prod(shape)).reshape(shape)
            for block in (starts[place] // size, -(-stops[place] // size))
        )
        reached = (opened - closed).cumsum(-1)[..., :-1] > 0
        reached[..., self.global_keys // size] = True
        return reached.reshape(*self.rows, *reached.shape[1:])


def _filled(
    stretches: tuple[np.ndarray, np.ndarray], queries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    starts, stops = (bound[..., queries] for bound in stretches)
    filled = starts < stops
    return starts[filled], stops[filled]
