"""Picks an attention kernel for each call, by device, type and shape, and runs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.ops.attention import dense, flex, reference, tiled
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias, ScoreMod

KernelName = Literal["auto", "reference", "dense", "tiled", "flex"]

KERNELS: dict[str, Callable[..., Tensor]] = {
    "reference": reference.attend,
    "dense": dense.attend,
    "tiled": tiled.attend,
    "flex": flex.attend,
}
REFUSALS: dict[str, Callable[[Tensor, Tensor, AttentionPlan, float], str | None]] = {
    "flex": flex.refusal
}
"""For each kernel that cannot take every call: why not, given `(q, v, plan, dropout)`."""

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


Proceed = Callable[[AttentionCall], Tensor]

_interceptor: ContextVar[Proceed | None] = ContextVar("attention_interceptor", default=None)


def attend(
    asked: KernelName,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: AttentionPlan,
    bias: Bias | None,
    scale: float,
    dropout: float,
    score_mod: ScoreMod | None,
    sinks: Tensor | None,
) -> Tensor:
    """`softmax(score_mod(q @ k.T * scale + bias)) @ v`, over the pairs that `plan` allows."""
    name = choose(asked, q, v, plan, bias, dropout, score_mod or sinks is not None)
    kernel = KERNELS[name]
    if torch.compiler.is_compiling():
        if name == "tiled":  # it cuts its tiles in NumPy, by the data
            kernel = torch.compiler.disable(kernel)
    elif interceptor := _interceptor.get():
        return interceptor(
            AttentionCall(name, q, k, v, plan, bias, scale, dropout, score_mod, sinks)
        )
    return kernel(q, k, v, plan, bias, scale, dropout, score_mod, sinks)


def choose(
    asked: str,
    q: Tensor,
    v: Tensor,
    plan: AttentionPlan,
    bias: Bias | None,
    dropout: float,
    score_mod: object = None,
) -> str:
    """The name of the kernel to run. One asked for by name is used or refused, never replaced."""
    training = q.requires_grad
    if q.is_meta:
        return "reference"
    if asked != "auto":
        if asked in REFUSALS and (reason := REFUSALS[asked](q, v, plan, dropout)):
            raise TzooError(f"kernel '{asked}' cannot run this model: {reason}. Use kernel: auto.")
        return asked
    queries, keys = q.shape[2], v.shape[2]
    if queries <= FEW_QUERIES and not (dropout or training):
        return "dense"
    large_mask = (bias or score_mod or plan.needs_mask) and queries * keys > LARGEST_MASK**2
    if q.device.type != "cpu":
        if not large_mask:
            return "dense"
        return "flex" if q.is_cuda and not flex.refusal(q, v, plan, dropout) else "tiled"
    # torch's CPU kernel falls back to N x N scores with dropout or a trained bias, takes no
    # function of the scores, and gains nothing from 16 bits.
    many = q.shape[:3].numel() * keys > MANY_SCORES * (1 if training else 4)
    slow_fused = dropout or score_mod or (bias and bias.needs_gradient)
    slow_fused = slow_fused or (many and q.dtype == torch.bfloat16)
    return "tiled" if slow_fused or large_mask or (plan.sparse and keys > SHORT) else "dense"


@contextmanager
def intercept(handler: Callable[[AttentionCall, Proceed], Tensor]) -> Iterator[None]:
    """Sends this thread's attention through `handler(call, proceed)`, which gives the output.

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

    def note(call: AttentionCall, proceed: Proceed) -> Tensor:
        if call.kernel not in names and torch.is_grad_enabled() == training:
            names.append(call.kernel)
        return proceed(call)

    with intercept(note):
        yield names


def _handled(handler: Callable[..., Tensor], proceed: Proceed, call: AttentionCall) -> Tensor:
    return handler(call, proceed)


def _run(call: AttentionCall) -> Tensor:
    name = choose(call.kernel, call.q, call.v, call.plan, call.bias, call.dropout, call.score_mod)
    return KERNELS[name](*call[1:])
