"""Multi-head attention. Queries, keys, values and heads are (batch, heads, length, width)."""

from functools import reduce
from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.linear import Linear
from tzoo.blocks.modifiers.base import ATTENTION_POINTS, attach_modifiers
from tzoo.blocks.norms.rms_norm import RootMeanSquare
from tzoo.ops.attention import dispatch, reference
from tzoo.ops.attention.dispatch import AttentionCall
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias, ScoreMod
from tzoo.ops.attention.selection import narrowed
from tzoo.ops.hardware import compute_dtype


class FullWidthNorm(RootMeanSquare):
    """Normalizes all heads of a token together, as in OLMo 2."""

    def forward(self, x: Tensor) -> Tensor:
        joined = super().forward(rearrange(x, "b h n d -> b n (h d)"))
        return rearrange(joined, "b n (h d) -> b h n d", d=x.shape[-1])


def _qk_norm(stack: LayerOptions, heads: int) -> nn.Module | None:
    if stack.qk_norm == "full":
        return FullWidthNorm(heads * stack.head_width, stack.qk_norm_eps)
    return RootMeanSquare(stack.head_width, stack.qk_norm_eps) if stack.qk_norm else None


class Attention(nn.Module):
    """What self- and cross-attention share: the softmax, and the map of the heads' output."""

    name: ClassVar[str] = "attention"
    recording_points: ClassVar[tuple[str, ...]] = ("scores", "weights", "heads")
    """The values that can be recorded, as `name.point`."""
    keeps_cache = True

    def __init__(self, stack: LayerOptions, value_width: int) -> None:
        super().__init__()
        self.width, self.value_width = stack.head_width, value_width
        self.scale = stack.score_scale
        self.dropout = stack.dropout_of_weights
        self.kernel_name = stack.kernel
        self.score_modifiers: tuple[nn.Module, ...] = ()
        self.sink_modifiers: tuple[nn.Module, ...] = ()
        self.query_norm = _qk_norm(stack, stack.heads)
        self.key_norm = _qk_norm(stack, stack.key_heads)
        self.output = Linear(stack.heads * value_width, stack.dim, stack.bias, ends_branch=True)

    def merge(self, heads: Tensor, context: Context) -> Tensor:
        """Concatenates the heads and maps them to (batch, length, dim)."""
        joined = (
            self.hooked("heads", heads, context).transpose(1, 2).flatten(2)
        )  # b h n d -> b n (h d)
        return context.tokenwise(self.output, joined, only_read_tokens=True)

    def softmax(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        plan: AttentionPlan,
        bias: Bias | None,
        context: Context,
    ) -> Tensor:
        """`softmax(q @ k.T * scale + bias) @ v` over the pairs that `plan` allows."""
        if self.materializes_scores(context):
            return self.weighted(self.weights(self.scores(q, k, plan, bias), context), v)
        return self.kernel(q, k, v, plan, bias)

    def kernel(
        self, q: Tensor, k: Tensor, v: Tensor, plan: AttentionPlan, bias: Bias | None
    ) -> Tensor:
        """The same in one fused step."""
        if not q.dtype == k.dtype == v.dtype:  # autocast widens the output of norms on some devices
            q, k = q.to(v.dtype), k.to(v.dtype)
        return dispatch.attend(self._call(q, k, v, self._narrowed(q, k, plan, bias), bias))

    def prepare_kernel(self, x: Tensor, plan: AttentionPlan, bias: Bias | None) -> None:
        """Does the kernel's work on the host now, for a layer whose input will be like `x`."""
        blank = x.new_empty((), dtype=compute_dtype(x)).requires_grad_(torch.is_grad_enabled())
        q = blank.expand(len(x), 1, plan.queries.length, self.width)
        v = blank.expand(len(x), 1, plan.keys.length, self.value_width)
        dispatch.prepare(self._call(q, v, v, plan, bias))

    def materializes_scores(self, context: Context) -> bool:
        """Whether the three steps below stand in for the kernel.

        They do where a hook wants every pair, and in an export, which cannot choose by length.
        """
        if torch.compiler.is_exporting():
            return True
        hooks = context.hooks
        return bool(hooks) and (f"{self.name}.scores" in hooks or f"{self.name}.weights" in hooks)

    def scores(self, q: Tensor, k: Tensor, plan: AttentionPlan, bias: Bias | None) -> Tensor:
        """(batch, heads, queries, keys), as are the weights."""
        plan = self._narrowed(q, k, plan, bias)
        return reference.scores(q, k, plan, bias, self.scale, self._score_mod())

    def weights(self, scores: Tensor, context: Context) -> Tensor:
        weights = reference.weights(self.hooked("scores", scores, context), self.sinks())
        return self.hooked("weights", weights, context)

    def hooked(self, point: str, value: Tensor, context: Context) -> Tensor:
        """The value at one of the `recording_points`, after any hook."""
        if context.hooks and (name := f"{self.name}.{point}") in context.hooks:
            return context.eagerly(context.hooks[name], value)
        return value

    def sinks(self) -> Tensor | None:
        """For each head, a score that takes weight from the keys."""
        if not self.sink_modifiers:
            return None
        return reduce(torch.logaddexp, [modifier() for modifier in self.sink_modifiers])

    def weighted(self, weights: Tensor, v: Tensor) -> Tensor:
        return reference.average(weights, v, self.dropout if self.training else 0.0)

    def _call(
        self, q: Tensor, k: Tensor, v: Tensor, plan: AttentionPlan, bias: Bias | None
    ) -> AttentionCall:
        how = self.scale, self.dropout if self.training else 0.0, self._score_mod(), self.sinks()
        return AttentionCall(self.kernel_name, q, k, v, plan, bias, *how)

    def _score_mod(self) -> ScoreMod | None:
        return ScoreMod(self.score_modifiers) if self.score_modifiers else None

    def _narrowed(
        self, q: Tensor, k: Tensor, plan: AttentionPlan, bias: Bias | None
    ) -> AttentionPlan:
        """The plan after any choice of keys by their scores."""
        if plan.pattern and plan.pattern.reads_scores:
            return narrowed(q, k, plan, bias, self.scale, self._score_mod())
        return plan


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

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x` is (batch, length, dim). With a cache, `k` and `v` grow longer than `q`."""
        q, k, v = self.project(x, context, self.qkv, self.modifiers_at["qkv"], self.caches_latents)
        q = context.rotate(q)
        if self.caches_latents:  # then `k` and `v` cover the earlier tokens already
            k = context.rotate_cached(self.mixer, k)
        else:
            k, v = context.append_to_cache(self.mixer, context.rotate(k), v)
        heads = self.attend(q, k, v, x, context)
        for modifier in self.modifiers_at["heads"]:
            heads = modifier(heads, x, context)
        return self.merge(heads, context)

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
