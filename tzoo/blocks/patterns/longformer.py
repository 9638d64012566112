from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from tzoo.blocks.attention import SelfAttention
from tzoo.blocks.limits import Count, CountOrZero
from tzoo.blocks.linear import Linear
from tzoo.blocks.patterns.sliding_window import SlidingWindow
from tzoo.blocks.tokens import Tokens

if TYPE_CHECKING:
    from tzoo.blocks.context import Context
    from tzoo.blocks.options import StackOptions


class Longformer(SlidingWindow):
    """A dilated window, and global tokens that see and are seen by all (Beltagy et al., 2020).

    `global_attention_mask` chooses further global tokens for each example.
    """

    dilation: Count = 1
    """The window takes every `dilation`-th token, and so reaches that much farther."""
    global_tokens: CountOrZero = 1
    """How many first tokens of each document are global."""
    global_projections: bool = False
    """Global queries use projections of their own, as in the paper's pretrained models."""

    def reach(self, causal: bool) -> int:
        return super().reach(causal) * self.dilation

    def allows(self, q: Tokens, k: Tokens, causal: bool) -> Tensor:
        near = super().allows(q, k, causal)
        return near & (q.position % self.dilation == k.position % self.dilation)

    def mark(self, tokens: Tokens, causal: bool, keys: Tensor | None) -> Tokens:
        if not self.global_tokens:
            return tokens
        return tokens.with_global(tokens.position < self.global_tokens)

    def build(self, stack: "StackOptions") -> nn.Module:
        return (GlobalProjections if self.global_projections else SelfAttention)(self, stack)


class GlobalProjections(SelfAttention):
    """Recomputes the global queries' rows from a second set of queries, keys and values."""

    def __init__(self, pattern: Longformer, stack: "StackOptions") -> None:
        super().__init__(pattern, stack)
        self.global_qkv = Linear(stack.dim, list(self.qkv.sections), stack.bias)

    def mix(self, x: Tensor, context: "Context") -> Tensor:
        if self.shows_maps(context):
            return context.eagerly(self._from_one_map, x, context)
        local = super().mix(x, context)
        return context.eagerly(self._replace_global_rows, local, x, context)

    def _from_one_map(self, x: Tensor, context: "Context") -> Tensor:
        plan = context.plan(self.mixer)
        if "is_global" not in plan.queries.marks:
            return super().mix(x, context)
        scores, values = [], []
        for name, qkv in (("global", self.global_qkv), ("", self.qkv)):
            q, k, v = self.project(x, qkv, context)
            k, v = context.remember(self.mixer, k, v, name)
            scores.append(self.scores(q, k, plan, context.bias))
            values.append(v)
        is_global = plan.queries["is_global"][..., None]
        weights = self.weights(scores[0].where(is_global, scores[1]), context)
        own, local = (self.weighted(weights, v) for v in values)
        return own.where(is_global, local)

    def _replace_global_rows(self, local: Tensor, x: Tensor, context: "Context") -> Tensor:
        plan = context.plan(self.mixer)
        if "is_global" not in plan.queries.marks:
            return local
        q, k, v = self.project(x, self.global_qkv, context)
        k, v = context.remember(self.mixer, k, v, name="global")
        is_global = plan.queries["is_global"]
        rows = is_global.any(0)[0].nonzero()[:, 0]
        if not len(rows):
            return local
        own = self.kernel(q[:, :, rows], k, v, plan.rows(rows), context.bias)
        chosen = torch.where(is_global[:, :, rows, None], own, local[:, :, rows])
        return local.index_copy(2, rows, chosen)

    def inherit(self, name: str, weights: Mapping[str, Tensor], source: nn.Module) -> Tensor | None:
        """copied from the local projections"""
        return weights.get(name.removeprefix("global_"))
