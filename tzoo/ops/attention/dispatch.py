"""Picks an attention kernel for each call, by device, type and shape, and runs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.ops.attention import dense, flex, reference, tiled, varlen
from tzoo.ops.attention.block_mask import BLOCK
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias, ScoreMod
from tzoo.ops.compiling import eagerly, is_compiler_error, notice

KernelName = Literal["auto", "reference", "dense", "tiled", "flex"]
"""What a config may ask for. `varlen` cannot decode, so only `auto` picks it."""

KERNELS: dict[str, Callable[..., Tensor]] = {
    "reference": reference.attend,
    "dense": dense.attend,
    "tiled": tiled.attend,
    "flex": flex.attend,
    "varlen": varlen.attend,
}
REFUSALS: dict[str, Callable[[Tensor, Tensor, AttentionPlan, bool], str | None]] = {
    "flex": flex.refusal,
    "varlen": varlen.refusal,
}
"""For each kernel that cannot take every call: why not, given `(q, v, plan, changes_scores)`."""
PREPARATIONS: dict[str, Callable[[Tensor, AttentionPlan, Bias | None], object]] = {
    "reference": lambda q, plan, bias: plan.mask,
    "dense": dense.prepare,
    "flex": flex.prepare,
    "varlen": varlen.prepare,
}
"""What each kernel derives from the plan and the bias alone, given `(q, plan, bias)`."""

FEW_QUERIES = 16  # up to here, as in decoding, a full mask is linear in the keys anyway
SHORT = 256  # up to here, sparsity saves less than its bookkeeping costs
MANY_SCORES = 2**17  # above this many scores, bf16 tiles beat the dense kernel on a CPU
LARGEST_MASK = 1024  # the side of the largest mask that is held whole


class AttentionCall(NamedTuple):
    """A kernel's name and its arguments. Tensors are (batch, heads, length, width)."""

    kernel: str
    q: Tensor
    k: Tensor
    v: Tensor
    plan: AttentionPlan
    bias: Bias | None
    scale: float
    dropout: float
    score_mod: ScoreMod | None
    sinks: Tensor | None = None
    """For each head, a score that joins the softmax and has no value."""

    @property
    def changes_scores(self) -> bool:
        return self.bias is not None or self.score_mod is not None


Proceed = Callable[[AttentionCall], Tensor]

_interceptor: ContextVar[Proceed | None] = ContextVar("attention_interceptor", default=None)
_listeners: ContextVar[tuple[Callable[[str], None], ...]] = ContextVar("kernels", default=())


def attend(call: AttentionCall) -> Tensor:
    """`softmax(score_mod(q @ k.T * scale + bias)) @ v`, over the pairs that `plan` allows."""
    if torch.compiler.is_compiling():
        name = _choose(call, compiled=True)
        # The tiled kernel cuts its tiles in NumPy, by the data.
        return eagerly(KERNELS[name], *call[1:]) if name == "tiled" else KERNELS[name](*call[1:])
    if interceptor := _interceptor.get():
        return interceptor(call._replace(kernel=_choose(call)))
    return _run(call)


def prepare(call: AttentionCall) -> None:
    """Does on the host all that such a call would stop a compiled graph for. It reads no values."""
    name = _choose(call, compiled=True)
    _announce(name)
    if name == "dense" and (call.score_mod or call.sinks is not None):
        name = "reference"  # to which it hands such calls
    if name in PREPARATIONS:
        PREPARATIONS[name](call.q, call.plan, call.bias)


def choose(
    asked: str,
    q: Tensor,
    v: Tensor,
    plan: AttentionPlan,
    bias: Bias | None,
    dropout: float,
    score_mod: ScoreMod | None = None,
    sinks: Tensor | None = None,
) -> str:
    """The name of the kernel to run. One asked for by name is used or refused, never replaced."""
    return _choose(AttentionCall(asked, q, v, v, plan, bias, 1.0, dropout, score_mod, sinks))


def _choose(call: AttentionCall, compiled: bool = False) -> str:
    asked, q = call.kernel, call.q
    if q.is_meta:
        return "reference"
    if asked != "auto":
        reason = _refusal(asked, call)
        if asked == "flex" and q.is_cuda:
            reason = reason or flex.fault(q, call.v, call.plan, call.changes_scores)
        if reason:
            raise TzooError(f"kernel '{asked}' cannot run this model: {reason}. Use kernel: auto.")
        return asked
    if q.shape[2] <= FEW_QUERIES and not (call.dropout or q.requires_grad):
        return "dense"
    return _for_cpu(call, compiled) if q.is_cpu else _for_gpu(call)


def _for_cpu(call: AttentionCall, compiled: bool) -> str:
    q, plan, bias, keys = call.q, call.plan, call.bias, call.v.shape[2]
    if plan.traced and not plan.sparse:  # the caller wants one graph, at any length
        return "dense"
    if plan.sparse and keys > SHORT:
        return "tiled"
    # torch's CPU kernel falls back to N x N scores with dropout or a trained bias, takes no
    # function of the scores, and gains nothing from 16 bits.
    trained_bias = bias is not None and bias.needs_gradient
    forms_scores = call.dropout or call.score_mod or call.sinks is not None or trained_bias
    if (forms_scores or bias or plan.needs_mask) and q.shape[2] * keys > LARGEST_MASK**2:
        return "tiled"
    if compiled:  # tiles would cut the graph
        return "dense"
    many = q.shape[:3].numel() * keys > MANY_SCORES * (1 if q.requires_grad else 4)
    return "tiled" if forms_scores or (many and q.dtype == torch.bfloat16) else "dense"


def _for_gpu(call: AttentionCall) -> str:
    q, plan = call.q, call.plan
    if not (call.changes_scores or call.sinks is not None or plan.needs_mask):
        return "dense"  # flash attention
    large = q.shape[2] * call.v.shape[2] > LARGEST_MASK**2
    if plan.kept is not None or (plan.traced and not large):  # the host knows nothing of the pairs
        return "dense"
    if not _refusal("varlen", call):
        return "varlen"
    if q.is_cuda and not _refusal("flex", call) and (large or _flex_repays(call)):
        if not (fault := flex.fault(q, call.v, plan, call.changes_scores)):
            return "flex"
        if not torch.compiler.is_compiling():
            notice("FlexAttention", fault)
    return "tiled" if large else "dense"


def _flex_repays(call: AttentionCall) -> bool:
    """Whether it beats a mask that is small enough to hold, by enough to be worth compiling."""
    if not (torch.is_grad_enabled() and call.q.shape[2] > BLOCK and call.v.shape[2] > SHORT):
        return False
    if call.dropout and not call.plan.sparse:  # for which it takes a second pass
        return False
    # On older cards Triton uses no matrix units.
    return torch.cuda.get_device_properties(call.q.device).major >= 8


def _refusal(name: str, call: AttentionCall) -> str | None:
    refusal = REFUSALS.get(name)
    return refusal(call.q, call.v, call.plan, call.changes_scores) if refusal else None


@contextmanager
def intercept(handler: Callable[[AttentionCall, Proceed], Tensor]) -> Iterator[None]:
    """Sends this thread's uncompiled attention through `handler(call, proceed)`.

    `proceed(call)` runs a call, which the handler may have changed, as with another kernel.
    """
    token = _interceptor.set(partial(_handled, handler, _interceptor.get() or _run))
    try:
        yield
    finally:
        _interceptor.reset(token)


@contextmanager
def kernels_used(training: bool) -> Iterator[list[str]]:
    """Yields a list that fills with the kernels that run with gradients, or else without."""
    names: list[str] = []

    def note(name: str) -> None:
        if name not in names and torch.is_grad_enabled() == training:
            names.append(name)

    token = _listeners.set((*_listeners.get(), note))
    try:
        yield names
    finally:
        _listeners.reset(token)


def _handled(handler: Callable[..., Tensor], proceed: Proceed, call: AttentionCall) -> Tensor:
    return handler(call, proceed)


def _run(call: AttentionCall) -> Tensor:
    name = _choose(call)
    try:
        out = KERNELS[name](*call[1:])
    except Exception as error:
        if not (name == "flex" and call.q.is_cuda and is_compiler_error(error)):
            raise
        flex.note_fault(call.q, call.v, call.plan, call.changes_scores, error)
        return _run(call)  # which now picks another kernel, or refuses
    _announce(name)
    return out


def _announce(name: str) -> None:
    for listener in _listeners.get():
        listener(name)
