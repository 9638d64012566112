"""Counts FLOPs by running the model, with placeholder weights that use no memory.

This works for any module. Each matrix product is counted and its result is replaced by noise.
Attention is counted by the query-key pairs that it allows.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tzoo.analysis.cost import operators
from tzoo.analysis.cost.pairs import allowed_pairs
from tzoo.blocks.context import Context
from tzoo.blocks.stack import Stack
from tzoo.core.errors import TzooError
from tzoo.models.base import Model
from tzoo.ops.attention.dispatch import AttentionCall, intercept
from tzoo.ops.attention.plan import AttentionPlan

M = TypeVar("M", bound=nn.Module)

LONG = 8192
"""Above this length nearly all activations are placeholders; below it, only large ones are."""
MAX_LENGTH = 2**22
MOST_OPERATIONS = 30_000  # on a long input; a loop over its tokens would take minutes
MOST_INDICES = 2**27
_FEW_VALUES, _MANY_VALUES = 2**12, 2**22

_RECURRENCES = (torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu)
_FUSED_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@dataclass
class Work:
    """What one call takes. With gradients enabled, that includes the backward pass."""

    product_flops: float = 0
    """Of linear maps and convolutions, with a multiply-add as two."""
    attention_flops: float = 0
    """Of the query-key pairs that the patterns allow."""
    saved_bytes: float = 0
    """Activations kept for the backward pass, in float32."""
    plans: list[AttentionPlan] = field(default_factory=list)
    """Each kind of self-attention in each stack, as it was applied."""
    uncounted: set[str] = field(default_factory=set)
    """Operators that ran, and whose FLOPs are not known."""
    repeats: Counter[int] = field(default_factory=Counter)
    """By the index of each layer that ran, how many later ones were like it and were skipped."""

    @property
    def flops(self) -> float:
        return self.product_flops + self.attention_flops

    @property
    def amounts(self) -> np.ndarray:
        return np.array([self.product_flops, self.attention_flops, self.saved_bytes], float)

    @amounts.setter
    def amounts(self, values: np.ndarray) -> None:
        self.product_flops, self.attention_flops, self.saved_bytes = values.tolist()


def with_placeholder_weights(model: M) -> M:
    """A copy in which each weight is one zero, broadcast to its shape.

    It is in float64, where no fast path hides a product inside an operator of its own.
    """
    stand_ins: dict[int, Any] = {id(b): torch.zeros_like(b, device="cpu") for b in model.buffers()}
    for weight in model.parameters():
        zero = torch.zeros((), dtype=torch.promote_types(weight.dtype, torch.float64))
        stand_ins[id(weight)] = nn.Parameter(zero.expand(weight.shape), weight.requires_grad)
    return copy.deepcopy(model, stand_ins).double().train()


def trace(hollow: Model, call: Callable[[], object], length: int, hurried: bool) -> Work:
    """The work of `call`, which runs the `hollow` model on rows of up to `length` tokens.

    With `hurried`, it raises if tracing a long input would take minutes or gigabytes.
    """
    if length > MAX_LENGTH:
        raise TzooError(f"costs are counted for up to {MAX_LENGTH:,} tokens; got {length:,}.")
    tracer = _Tracer(hollow, length, hurried)
    # A modifier or a user's layer may depend on its index, or on what earlier layers pass on.
    parts = hollow.options.parts()
    alike = all(part.is_built_in and part.kind != "modifier" for part in parts)
    with ExitStack() as stack:
        for module in (module for module in hollow.modules() if isinstance(module, Stack)):
            stack.enter_context(tracer.watching(module, alike))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(tracer.keep, lambda it: it))
        stack.enter_context(intercept(tracer.attend))
        stack.enter_context(_Functions(tracer))
        stack.enter_context(tracer)
        torch.default_generator.manual_seed(0)
        call()
    return tracer.work


class _Tracer(TorchDispatchMode):
    def __init__(self, hollow: Model, length: int, hurried: bool) -> None:
        super().__init__()
        self.work, self.length, self.operations = Work(), length, 0
        self.hurried = hurried and length > LONG
        self.trains = torch.is_grad_enabled()
        self.in_stack = self.paused = False
        self.kept = WeakSet(weight.untyped_storage() for weight in hollow.parameters())
        self.sizes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        """The real size in bytes of each placeholder activation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing the compiler takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = func.overloadpacket, kwargs or {}
        if self.paused or func.is_view:
            return func(*args, **kwargs)
        in_place, given = func._schema.is_mutable, args
        if not in_place:
            args = _widened(args)
        if self.hurried:
            self.count_operation()
        known, shaped = operators.formula_of(operator), None
        if operator is _FUSED_ATTENTION:  # as nn.MultiheadAttention calls it
            q, k, v = args[:3]
            self.count_attention(q, k, v, kwargs.get("attn_mask"), causal=any(args[4:]))
        elif known:
            formula, factors = known
            shaped = _on_meta(func, args, kwargs)
            # The backward pass repeats a product for each of its factors that needs a gradient.
            wanted = sum(getattr(x, "requires_grad", 0) for x in given[factors])
            flops = formula(
                *args, **{k: v for k, v in kwargs.items() if k != "out"}, out_val=shaped
            )
            self.work.product_flops += flops * (1 + wanted * self.records_gradients())
        elif operators.may_hide_flops(operator):
            self.work.uncounted.add(str(operator))
            if func.namespace != "aten":
                return func(*args, **kwargs)
        else:
            return self.elementwise(func, args, kwargs, in_place)
        if in_place:
            return kwargs["out"].fill_(0.5) if "out" in kwargs else args[0]
        shaped = _on_meta(func, args, kwargs) if shaped is None else shaped
        return tree_map_only(Tensor, self.stand_in, shaped)

    def elementwise(self, func: Any, args: Any, kwargs: Any, in_place: bool) -> Any:
        if in_place:
            target = kwargs.get("out", args[0])
            return target if _is_hollow(target) else func(*args, **kwargs)
        if self.length > LONG or any(isinstance(x, Tensor) and self.is_large(x) for x in args):
            try:
                shaped = _on_meta(func, args, kwargs)
            except RuntimeError:  # its output's shape depends on values
                shaped = None
            outputs = [leaf for leaf in tree_leaves(shaped) if isinstance(leaf, Tensor)]
            if any(map(self.is_large, outputs)):
                return tree_map_only(Tensor, self.stand_in, shaped)
            if self.hurried and any(output.numel() > MOST_INDICES for output in outputs):
                raise self.too_long("a block makes a mask of all pairs of tokens")
        return func(*args, **kwargs)

    def is_large(self, x: Tensor) -> bool:
        """Whether to use a placeholder. Small tensors stay real: patterns and routers read them."""
        most = 4 * self.length if self.length in x.shape else _FEW_VALUES
        most = most if self.length > LONG else _MANY_VALUES
        return x.numel() > most and (x.is_floating_point() or x.is_complex())

    def stand_in(self, shaped: Tensor) -> Tensor:
        if self.is_large(shaped):
            output = torch.ones((), dtype=shaped.dtype).expand(shaped.shape)
            self.sizes[output.untyped_storage()] = shaped.nbytes
            return output
        if not (shaped.is_floating_point() or shaped.is_complex()):
            return torch.zeros_like(shaped, device="cpu")
        values = _noise().repeat(-(-shaped.numel() // len(_noise())))
        values = values[: shaped.numel()].view(shaped.shape)
        return torch.empty_like(shaped, device="cpu").copy_(values)

    def records_gradients(self) -> bool:
        # Inside an autograd.Function both forward and backward autograd are off, unlike under
        # no_grad. The fused loss is such a function too, but it computes its gradients in the
        # forward pass, where they are already counted.
        in_function = self.in_stack and not torch._C._is_fwd_grad_enabled()
        return torch.is_grad_enabled() or (self.trains and in_function)

    def count_operation(self) -> None:
        self.operations += 1
        if self.operations > MOST_OPERATIONS:
            raise self.too_long("a block goes through them in a loop")

    def too_long(self, reason: str) -> TzooError:
        return TzooError(
            f"the cost of {self.length:,} tokens cannot be counted, since {reason}. "
            "Try a shorter length."
        )

    def keep(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self.kept:
            self.kept.add(storage)
            size = self.sizes.get(storage, storage.nbytes())
            self.work.saved_bytes += size / (2 if tensor.dtype == torch.float64 else 1)

    def attend(self, call: AttentionCall, proceed: object) -> Tensor:
        q, k, v, plan = call.q, call.k, call.v, call.plan
        with self.pausing():
            pairs = q.shape[:2].numel() * plan.derive("pairs", partial(allowed_pairs, plan))
        self.count_pairs(pairs, q, k, v)
        if plan.pattern and plan.aligned:
            self.work.plans.append(plan)
        return self.attended(q, k, v)

    def count_attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool) -> None:
        with self.pausing():
            self.count_pairs(operators.attended_pairs(q, k, mask, causal), q, k, v)

    def count_pairs(self, pairs: float, q: Tensor, k: Tensor, v: Tensor) -> None:
        trained = self.records_gradients() and any(x.requires_grad for x in (q, k, v))
        self.work.attention_flops += 2 * pairs * (q.shape[-1] + v.shape[-1]) * (1 + 2 * trained)

    def attended(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """A tensor of the shape of attention's output, whose gradient reaches all three."""
        first: Any = (..., *[slice(1)] * min(q.ndim - 1, 2), slice(None))
        output = q[..., :1] + k[first][..., :1] + v[first]
        if output.ndim == 4:  # laid out as fused kernels leave it
            output = output.transpose(1, 2).contiguous().transpose(1, 2)
        for tensor in (q, k, v, output) if output.requires_grad else ():
            self.keep(tensor)
        return output

    @contextmanager
    def pausing(self) -> Iterator[None]:
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    @contextmanager
    def watching(self, stack: Stack, skip_alike: bool) -> Iterator[None]:
        known: dict[Any, tuple[int, np.ndarray]] = {}
        own = stack.options

        def run(kind: Any, block: Any, x: Tensor, context: Context) -> Tensor:
            """Traces one layer of each kind and reuses its cost, so depth adds no tracing time."""
            kind = kind, x.requires_grad, *((p.shape, p.requires_grad) for p in block.parameters())
            work = self.work
            if skip_alike and kind in known:
                layer, amounts = known[kind]
                work.amounts += amounts
                work.repeats[layer] += 1
                return x
            before, self.in_stack = work.amounts, True
            x = block.branches(x, context)
            known[kind], self.in_stack = (context.layer, work.amounts - before), False
            return x

        for index, block in enumerate(stack.blocks):
            mixer = getattr(block.attention, "mixer", None)  # a pattern may vary by layer
            kind = index % len(own.attention), index % len(own.feedforward), repr(mixer)
            block.forward = partial(run, kind, block)
        # A hook makes the stack compute every token. Which ones it could skip depends on the device
        # and the batch, and must not decide a budget.
        with stack.register_forward_hook(lambda *_: None):
            yield
        for block in stack.blocks:
            del block.forward


class _Functions(TorchFunctionMode):
    """Sees the calls whose meaning is lost once torch has split them into operators."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return self.attend(*args, **kwargs or {})
        if func in _RECURRENCES and isinstance(args[2], list):  # and so not a PackedSequence
            return self.recur(func, *args)
        leaves_torch = func in (Tensor.numpy, Tensor.__array__) and self.tracer.in_stack
        if leaves_torch and args[0].is_floating_point() and args[0].numel() > 1:
            self.tracer.work.uncounted.add("NumPy")
        return func(*args, **kwargs or {})

    def recur(self, func: Any, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """Runs one step and then two, since every further step costs what the second does."""
        work, axis = self.tracer.work, int(rest[-1])  # the last argument is `batch_first`
        if (steps := x.shape[axis]) <= 2:
            return func(x, *rest)
        before = work.amounts
        func(x.narrow(axis, 0, 1).clone(), *rest)
        one = work.amounts - before
        output, *states = func(x.narrow(axis, 0, 2).clone(), *rest)
        two = work.amounts - before - one
        work.amounts = before + one + (steps - 1) * (two - one)
        shape = *x.shape[:-1], output.shape[-1]
        return output.narrow(axis, 0, 1).expand(shape).clone(), *states

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> Tensor:
        self.tracer.count_attention(query, key, value, attn_mask, is_causal)
        return self.tracer.attended(query, key, value)


@cache
def _noise() -> Tensor:
    """Returns noise of a prime length, so that the rows of a tensor that repeats it all differ."""
    return torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, 16381))


def _is_hollow(x: Any) -> bool:
    """Whether it is one value broadcast, which cannot be written to."""
    axes = zip(x.shape, x.stride(), strict=True) if isinstance(x, Tensor) else ()
    return any(size > 1 and not step for size, step in axes)


def _widened(args: Any) -> Any:
    """Casts float32 arguments to float64 where they meet the traced model's float64 tensors."""
    types = {x.dtype for x in args if isinstance(x, Tensor) and x.ndim}
    if not {torch.float32, torch.float64} <= types:
        return args
    return [x.double() if getattr(x, "dtype", None) == torch.float32 else x for x in args]


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator's outputs, as shapes without values."""

    def emptied(x: Tensor) -> Tensor:
        return torch.empty_like(x, device="meta")

    args, kwargs = tree_map_only(Tensor, emptied, (args, kwargs))
    return func(*args, **kwargs | {"device": "meta"} if "device" in kwargs else kwargs)
