"""Multi-head attention: projections around a kernel."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from tzoo.blocks.hooks import through
from tzoo.blocks.linear import Linear
from tzoo.blocks.norms import RootMeanSquare
from tzoo.ops.attention import dispatch, reference
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias
from tzoo.ops.attention.selection import narrowed

if TYPE_CHECKING:
    from tzoo.blocks.context import Context
    from tzoo.blocks.options import StackOptions


class Attention(nn.Module):
    """What self- and cross-attention share. Heads are (batch, heads, length, width)."""

    name: ClassVar[str] = "attention"
    points: ClassVar[tuple[str, ...]] = ("scores", "weights", "heads")
    """The values that hooks can be set on, as `name.point`."""

    def __init__(self, stack: "StackOptions") -> None:
        super().__init__()
        self.width = stack.head_width
        self.scale = stack.attention_scale or self.width**-0.5
        self.dropout = stack.dropout_of_weights
        self.kernel_name = stack.kernel
        self.query_norm = RootMeanSquare(self.width, 1e-6) if stack.qk_norm else None
        self.key_norm = RootMeanSquare(self.width, 1e-6) if stack.qk_norm else None
        self.output = Linear(stack.heads * self.width, stack.dim, stack.bias, ends_branch=True)

    def forward(self, x: Tensor, context: "Context") -> Tensor:
        heads = self.mix(x, context)
        if (point := f"{self.name}.heads") in context.hooks:
            heads = context.eagerly(through, context.hooks, point, heads)
        return context.tokenwise(self.output, heads.transpose(1, 2).flatten(2), mixed=True)

    def mix(self, x: Tensor, context: "Context") -> Tensor:
        raise NotImplementedError

    def kernel(
        self, q: Tensor, k: Tensor, v: Tensor, plan: AttentionPlan, bias: Bias | None
    ) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if not q.dtype == k.dtype == v.dtype:  # autocast widens the output of norms on some devices
            q, k = q.to(v.dtype), k.to(v.dtype)
        plan = self._narrowed(q, k, plan, bias)
        return dispatch.attend(self.kernel_name, q, k, v, plan, bias, self.scale, dropout, None)

    def shows_maps(self, context: "Context") -> bool:
        """Whether the three steps below stand in for the kernel.

        They do where a hook wants every pair, and in an export, which cannot choose by length.
        """
        if torch.compiler.is_exporting():
            return True
        hooks = context.hooks
        return bool(hooks) and (f"{self.name}.scores" in hooks or f"{self.name}.weights" in hooks)

    def scores(self, q: Tensor, k: Tensor, plan: AttentionPlan, bias: Bias | None) -> Tensor:
        return reference.scores(q, k, self._narrowed(q, k, plan, bias), bias, self.scale)

    def weights(self, scores: Tensor, context: "Context") -> Tensor:
        weights = reference.weights(through(context.hooks, f"{self.name}.scores", scores))
        return through(context.hooks, f"{self.name}.weights", weights)

    def weighted(self, weights: Tensor, v: Tensor) -> Tensor:
        return reference.average(weights, v, self.dropout if self.training else 0.0)

    def apply_plan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        plan: AttentionPlan,
        bias: Bias | None,
        context: "Context",
    ) -> Tensor:
        if self.shows_maps(context):
            return self.weighted(self.weights(self.scores(q, k, plan, bias), context), v)
        return self.kernel(q, k, v, plan, bias)

    def _narrowed(
        self, q: Tensor, k: Tensor, plan: AttentionPlan, bias: Bias | None
    ) -> AttentionPlan:
        selects = plan.pattern and plan.pattern.reads_scores
        return narrowed(q, k, plan, bias, self.scale, None) if selects else plan


class SelfAttention(Attention):
    def __init__(self, mixer: Any, stack: "StackOptions") -> None:
        super().__init__(stack)
        self.mixer = mixer
        self.heads = self.head_counts(stack)
        self.qkv = Linear(stack.dim, [count * self.width for count in self.heads], stack.bias)

    def head_counts(self, stack: "StackOptions") -> list[int]:
        return [stack.heads, stack.key_heads, stack.key_heads]

    def split(self, heads: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values from (batch, length, all heads, width)."""
        return tuple(part.transpose(1, 2) for part in heads.split_with_sizes(self.heads, 2))

    def project(self, x: Tensor, qkv: nn.Module, context: "Context") -> tuple[Tensor, ...]:
        q, k, v = self.split(context.tokenwise(qkv, x).view(*x.shape[:2], -1, self.width))
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        return context.rotate(q), context.rotate(k), v

    def mix(self, x: Tensor, context: "Context") -> Tensor:
        return context.eagerly(self.attend, *self.project(x, self.qkv, context), context)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: "Context") -> Tensor:
        k, v = context.remember(self.mixer, k, v)
        return self.apply_plan(q, k, v, context.plan(self.mixer, k), context.bias, context)


class CrossAttention(Attention):
    """Dense attention over an encoder's output, which has its positions already."""

    name = "cross_attention"

    def __init__(self, stack: "StackOptions") -> None:
        super().__init__(stack)
        self.query = Linear(stack.dim, stack.heads * self.width, stack.bias)
        self.key_value = Linear(stack.dim, [stack.key_heads * self.width] * 2, stack.bias)

    def mix(self, x: Tensor, context: "Context") -> Tensor:
        q = self.query(x).view(*x.shape[:2], -1, self.width).transpose(1, 2)
        return context.eagerly(self.attend, self.query_norm(q) if self.query_norm else q, context)

    def keys_of(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of an encoder's output."""
        both = self.key_value(source).unflatten(-1, (-1, self.width))
        k, v = (part.transpose(1, 2) for part in both.chunk(2, 2))
        return self.key_norm(k) if self.key_norm else k, v

    def attend(self, q: Tensor, context: "Context") -> Tensor:
        assert context.memory
        states = context.cache.states if context.cache else {}
        if (context.layer, "cross") not in states:
            states[context.layer, "cross"] = self.keys_of(context.memory.hidden)
        k, v = states[context.layer, "cross"]
        return self.apply_plan(q, k, v, context.cross_plan, None, context)
