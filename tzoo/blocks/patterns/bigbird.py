from functools import reduce
from operator import or_
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from tzoo.blocks.limits import Count, CountOrZero
from tzoo.blocks.patterns.base import Pattern, Span
from tzoo.ops.tokens import Tokens


class BigBird(Pattern):
    """Blocks of tokens see neighbouring, global and random blocks (Zaheer et al., 2020).

    Random blocks are distinct, lie outside the window and the global blocks, and depend only on
    the seed, the query's block and, in a bidirectional stack, the length of its document.
    """

    block_size: Count = 64
    """Tokens in a block."""
    window_blocks: Count = 3
    """A causal block sees itself and `window_blocks - 1` before; else half of them each side."""
    global_blocks: CountOrZero = 2
    """How many first blocks of each document see and are seen by all."""
    random_blocks: Annotated[int, Field(ge=0, le=64)] = 3
    """How many more blocks each block sees."""
    seed: NonNegativeInt = 0
    """Fixes the random blocks."""

    def allows(self, q: Tokens, k: Tokens, causal: bool) -> Tensor:
        near = (q["block"] - k["block"]).abs() <= self._side(causal)
        drawn = (q[f"random{draw}"] == k["block"] for draw in range(self.random_blocks))
        return reduce(or_, drawn, near)

    def spans(self, q: Tokens, causal: bool) -> list[Span]:
        blocks = [(q["block"] - self._side(causal), q["block"] + self._side(causal))]
        blocks += [(q[f"random{draw}"],) * 2 for draw in range(self.random_blocks)]
        size = self.block_size
        return [(a * size - q.position, (b + 1) * size - 1 - q.position) for a, b in blocks]

    def mark(self, tokens: Tokens, causal: bool, keys: Tensor | None) -> Tokens:
        block = tokens.position // self.block_size
        side, first = self._side(causal), self.global_blocks
        blocks = block if causal else (tokens.lengths() + self.block_size - 1) // self.block_size
        before = (block - side - first).clamp(min=0)
        candidates = before + (blocks - block - side - 1).clamp(min=0)
        marks = {"block": block.int()}
        taken: list[Tensor] = []
        for draw in range(self.random_blocks):
            # Without replacement: draw among those left, then step over each one taken.
            pick = self._hash(block, draw) % (candidates - draw).clamp(min=1)
            for earlier in torch.stack(taken).sort(0).values if taken else []:
                pick = pick + (pick >= earlier)
            taken.append(pick)
            chosen = torch.where(pick < before, first + pick, block + side + 1 + pick - before)
            marks[f"random{draw}"] = torch.where(draw < candidates, chosen, block).int()
        tokens = tokens.marked(**marks)
        return tokens.with_global(block < first) if first else tokens

    def _side(self, causal: bool) -> int:
        return self.window_blocks - 1 if causal else self.window_blocks // 2

    def _hash(self, block: Tensor, draw: int) -> Tensor:
        mixed = block
        for salt in (self.seed % 2**31, draw, 1):
            mixed = (mixed + salt + 1) * 0x45D9F3B % 2**32
            mixed = mixed ^ (mixed >> 16)
        return mixed
