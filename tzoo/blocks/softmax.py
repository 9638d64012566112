"""From queries, keys and values to a layer's output, by a fused kernel or step by step."""

from functools import reduce
from typing import ClassVar

import torch
from einops import rearrange
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.linear import Linear
from tzoo.blocks.norms.rms_norm import RootMeanSquare
from tzoo.ops.attention import dispatch, reference
from tzoo.ops.attention.dispatch import AttentionCall
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias, ScoreMod
from tzoo.ops.attention.selection import narrowed
from tzoo.ops.exporting import is_exporting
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

    def merge(self, heads: Tensor, context: Context) -> Tensor:
        """Concatenates the heads and maps them to (batch, length, dim)."""
        joined = self.hooked("heads", heads, context).transpose(1, 2).flatten(2)  # b n (h d)
        return context.tokenwise(self.output, joined, only_read_tokens=True)

    def kernel(
        self, q: Tensor, k: Tensor, v: Tensor, plan: AttentionPlan, bias: Bias | None
    ) -> Tensor:
        """The same in one fused step."""
        if not q.dtype == k.dtype == v.dtype:  # autocast widens the output of norms on some devices
            q, k = q.to(v.dtype), k.to(v.dtype)
        plan = self._narrowed(q, k, plan, bias)
        return dispatch.attend(self._call(q, k, v, plan, bias, self.sinks()))

    def prepare_kernel(self, x: Tensor, plan: AttentionPlan, bias: Bias | None) -> None:
        """Does the kernel's work on the host now, for a layer whose input will be like `x`."""
        blank = x.new_empty((), dtype=compute_dtype(x)).requires_grad_(torch.is_grad_enabled())
        q = blank.expand(len(x), 1, plan.queries.length, self.width)
        v = blank.expand(len(x), 1, plan.keys.length, self.value_width)
        sinks = blank if self.sink_modifiers else None  # under FSDP their weights are not here yet
        dispatch.prepare(self._call(q, v, v, plan, bias, sinks))

    def materializes_scores(self, context: Context) -> bool:
        """Whether `scores`, `weights` and `weighted` stand in for the kernel.

        They do where a hook wants every pair, and in an export, which cannot choose by length.
        """
        if is_exporting():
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

    def weighted(self, weights: Tensor, v: Tensor) -> Tensor:
        return reference.average(weights, v, self.dropout if self.training else 0.0)

    def sinks(self) -> Tensor | None:
        """For each head, a score that takes weight from the keys."""
        if not self.sink_modifiers:
            return None
        return reduce(torch.logaddexp, [modifier() for modifier in self.sink_modifiers])

    def hooked(self, point: str, value: Tensor, context: Context) -> Tensor:
        """The value at one of the `recording_points`, after any hook."""
        if context.hooks and (name := f"{self.name}.{point}") in context.hooks:
            return context.eagerly(context.hooks[name], value)
        return value

    def _call(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        plan: AttentionPlan,
        bias: Bias | None,
        sinks: Tensor | None,
    ) -> AttentionCall:
        how = self.scale, self.dropout if self.training else 0.0, self._score_mod(), sinks
        return AttentionCall(self.kernel_name, q, k, v, plan, bias, *how)

    def _score_mod(self) -> ScoreMod | None:
        return ScoreMod(self.score_modifiers) if self.score_modifiers else None

    def _narrowed(
        self, q: Tensor, k: Tensor, plan: AttentionPlan, bias: Bias | None
    ) -> AttentionPlan:
        """The plan after any choice of keys by their scores."""
        if plan.pattern is not None and plan.pattern.reads_scores:
            return narrowed(q, k, plan, bias, self.scale, self._score_mod())
        return plan
