from collections.abc import Mapping
from functools import lru_cache, partial, reduce
from operator import or_
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.attention import SelfAttention
from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.limits import Few
from tzoo.blocks.patterns.base import Pattern, Round
from tzoo.blocks.projections.standard import FusedHeads
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens


class Lsh(Pattern):
    """Each token sees nearby tokens that hash to its bucket (Kitaev et al., 2020).

    Queries and keys are shared. In each round a query sees a window of its bucket, taken in order
    of position; it attends to the union over rounds, and to itself only if that is empty. Unlike
    chunks of the sorted sequence, a window never depends on later tokens.
    """

    reads_content: ClassVar[bool] = True
    takes_projection: ClassVar[bool] = False

    buckets: Annotated[int, Field(ge=2, le=2**14, multiple_of=2)] = 32
    """Buckets in each round; even."""
    window: Annotated[int, Field(ge=2, le=2**16)] = 64
    """Per round, a causal query sees the last `window` of its bucket; else half on each side."""
    hashes: Few = 2
    """Rounds of hashing."""
    seed: NonNegativeInt = 0
    """Fixes the random rotations."""

    def allows(self, q: Tokens, k: Tokens, causal: bool) -> Tensor:
        found = reduce(or_, (self._near(q, k, causal, index) for index in range(self.hashes)))
        return found & ((q["place0"] != k["place0"]) | q["alone"])

    def mark(self, tokens: Tokens, causal: bool, keys: Tensor | None) -> Tokens:
        assert keys is not None
        _, heads, length, width = keys.shape
        shape = self.hashes, heads, width, self.buckets // 2
        rotations = torch.from_numpy(_rotations(self.seed, shape))
        exact = torch.promote_types(keys.dtype, torch.float32)
        with torch.autocast(keys.device.type, enabled=False):
            rotated = keys.detach().to(exact) @ upload(rotations.to(exact), keys.device)[:, None]
        # The argmax of [rotated, -rotated], of shape (rounds, batch, heads, length).
        axis = rotated.abs().max(-1, keepdim=True).indices
        bucket = (2 * axis + (rotated.gather(-1, axis) < 0))[..., 0]
        groups, order = (tokens.segment * self.buckets + bucket).int().sort(stable=True)
        opens = F.pad(groups.diff() != 0, (1, 0), value=True)
        lonely = opens if causal else opens & opens.roll(-1, -1)
        # Ranks in bucket order, with a gap wider than the window between buckets. One subtraction
        # tells whether two tokens share a bucket and lie within a window of it.
        place = torch.arange(length, device=keys.device) + opens.cumsum(-1) * self.window
        place, lonely = (x.scatter(-1, order, x) for x in (place.int(), lonely))
        places = {f"place{index}": place[index] for index in range(self.hashes)}
        return tokens.marked(alone=lonely.all(0), **places)

    def rounds(self, tokens: Tokens, causal: bool) -> list[Round]:
        span = (-self._side(causal), 0 if causal else self._side(causal))
        return [
            Round(
                tokens[f"place{index}"].argsort(), span, partial(self._first_found, causal, index)
            )
            for index in range(self.hashes)
        ]

    @property
    def subquadratic(self) -> bool:
        return True

    def build(self, stack: LayerOptions) -> nn.Module:
        return SelfAttention(self, stack, SharedQueryKey(stack))

    def conflict(self, stack: LayerOptions, causal: bool) -> str | None:
        if stack.key_heads != stack.heads:
            return "it makes each head's keys from its queries, so kv_heads must equal heads"
        if stack.value_width != stack.head_width and any(
            {"qkv", "heads"} & set(it.points) for it in stack.modifiers
        ):
            return "its values are as wide as its keys, and the modifiers expect the projection's"
        return None

    def _side(self, causal: bool) -> int:
        return self.window if causal else self.window // 2

    def _near(self, q: Tokens, k: Tokens, causal: bool, index: int) -> Tensor:
        return (q[f"place{index}"] - k[f"place{index}"]).abs() <= self._side(causal)

    def _first_found(self, causal: bool, index: int, q: Tokens, k: Tokens) -> Tensor:
        found = self._near(q, k, causal, index)
        if index == 0:
            return found & ((q["place0"] != k["place0"]) | q["alone"])
        return found & ~reduce(or_, (self._near(q, k, causal, past) for past in range(index)))


@lru_cache(16)
def _rotations(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases; saved models depend on it.
    return np.random.RandomState(seed % 2**32).standard_normal(shape)


class SharedQueryKey(FusedHeads):
    """Keys are the queries, normalized, so that a query hashes as its own key does."""

    def __init__(self, stack: LayerOptions) -> None:
        super().__init__(stack, [stack.heads, stack.heads])

    def project(self, x: Tensor, context: Context) -> list[Tensor]:
        q, v = super().project(x, context)
        return [q, F.rms_norm(q, q.shape[-1:], eps=1e-6), v]

    def inherit(self, name: str, weights: Mapping[str, Tensor], source: nn.Module) -> Tensor | None:
        """taken from the query and value projections"""
        if name not in weights or len(weights[name]) % 3:
            return None
        q, _, v = weights[name].chunk(3)
        return torch.cat([q, v])
