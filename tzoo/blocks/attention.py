"""Multi-head attention. Queries, keys, values and heads are (batch, heads, length, width)."""

from typing import Any

from einops import rearrange
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.declarations import overrides
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.linear import Linear
from tzoo.blocks.modifiers.base import ATTENTION_POINTS, attach_modifiers
from tzoo.blocks.softmax import Attention
from tzoo.ops.exporting import is_exporting

__all__ = ["Attention", "CrossAttention", "SelfAttention"]


class SelfAttention(Attention):
    """Attention under the pattern `mixer`, with the stack's projection and modifiers."""

    ends_tokenwise = True
    """Nothing mixes tokens after `merge`, which may therefore skip those that no head reads."""

    def __init__(self, mixer: Any, stack: LayerOptions, qkv: nn.Module | None = None) -> None:
        """`qkv` stands in for the stack's projection, and makes values as wide as keys."""
        super().__init__(stack, stack.value_width if qkv is None else stack.head_width)
        self.mixer = mixer
        self.qkv: Any = stack.projection.build(stack) if qkv is None else qkv
        points = ATTENTION_POINTS if "scores" in mixer.points else ("qkv", "heads")
        self.modifiers_at = attach_modifiers(self, stack, points)
        self.score_modifiers = self.modifiers_at.get("scores", ())
        self.sink_modifiers = self.modifiers_at.get("sinks", ())
        self.compresses = qkv is None and stack.projection.compresses
        # Keys that a modifier has changed can no longer be made from the latents.
        self.caches_latents = self.compresses and not self.modifiers_at["qkv"]
        reads_keys = stack.qk_norm or getattr(mixer, "reads_content", False)
        own_heads = overrides(self, SelfAttention, "attend")
        self.absorbs = (
            self.caches_latents and stack.projection.absorbs and not (reads_keys or own_heads)
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x` is (batch, length, dim). With a cache, `k` and `v` grow longer than `q`."""
        if self.absorbs and context.cache and not is_exporting() and x.shape[1] == 1:
            return self._merge_modified(self._absorbed_heads(x, context), x, context)
        q, k, v = self.project(x, context, self.qkv, self.modifiers_at["qkv"], self.caches_latents)
        q = context.rotate(q)
        if self.caches_latents:  # then `k` and `v` cover the earlier tokens already
            k = context.rotate_cached(self.mixer, k)
        else:
            k, v = context.append_to_cache(self.mixer, context.rotate(k), v)
        heads = self.attend(q, k, v, x, context)  # softmax(q k^T * scale + bias) v, under the mask
        return self._merge_modified(heads, x, context)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, context: Context) -> Tensor:
        """A subclass may compute the heads otherwise, and from the layer's input `x`."""
        if self.mixer.reads_content:  # its plan is made here, from the keys
            plan = context.eagerly(context.plan, self.mixer, k)
        else:
            plan = context.plan(self.mixer)
        return self.softmax(q, k, v, plan, context.bias, context)

    def plan_call(self, x: Tensor, context: Context) -> None:
        if not (self.mixer.reads_content or self.mixer.reads_scores):
            self.prepare_kernel(x, context.plan(self.mixer), context.bias)

    def project(
        self,
        x: Tensor,
        context: Context,
        qkv: Any,
        modifiers: tuple[nn.Module, ...],
        caches_latents: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, modified and normalized but not yet rotated."""
        q, *kv = qkv.project(x, context)
        if caches_latents:
            kv = [*context.append_to_cache(self.mixer, *kv)]
        k, v = qkv.expand(*kv) if self.compresses else kv
        for modifier in modifiers:
            q, k, v = modifier(q, k, v, context)
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        return q, k, v

    def _merge_modified(self, heads: Tensor, x: Tensor, context: Context) -> Tensor:
        for modifier in self.modifiers_at["heads"]:
            heads = modifier(heads, x, context)
        return self.merge(heads, context)

    def _absorbed_heads(self, x: Tensor, context: Context) -> Tensor:
        """One new token attends to the cached latents as they are."""
        q, *latents = self.qkv.project(x, context)
        q, k, v = self.qkv.absorb(q, *context.append_to_cache(self.mixer, *latents), context)
        q, k = context.rotate(q), context.rotate_cached(self.mixer, k)
        return self.qkv.expand_heads(self.attend(q, k, v, x, context), context)


class CrossAttention(Attention):
    """Dense attention over an encoder's output, which has its positions already."""

    name = "cross_attention"

    def __init__(self, stack: LayerOptions) -> None:
        super().__init__(stack, stack.head_width)
        self.query = Linear(stack.dim, stack.heads * self.width, stack.bias)
        self.key_value = Linear(stack.dim, [stack.key_heads * self.width] * 2, stack.bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q = self.query(x).view(*x.shape[:2], -1, self.width).transpose(1, 2)  # b h n d
        q = self.query_norm(q) if self.query_norm else q
        assert context.memory is not None
        if context.cache is None:
            k, v = self.keys_of(context.memory.hidden)
        elif (key := (context.layer, "cross")) in context.cache.states:
            k, v = context.cache.states[key]
        else:
            k, v = context.cache.states[key] = self.keys_of(context.memory.hidden)
        heads = self.softmax(q, k, v, context.planned.cross_attention, None, context)
        return self.merge(heads, context)

    def plan_call(self, x: Tensor, context: Context) -> None:
        self.prepare_kernel(x, context.planned.cross_attention, None)

    def keys_of(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of an encoder's output."""
        both = rearrange(self.key_value(source), "b n (h d) -> b n h d", d=self.width)
        k, v = (part.transpose(1, 2) for part in both.chunk(2, 2))  # each b h n d
        return self.key_norm(k) if self.key_norm else k, v
