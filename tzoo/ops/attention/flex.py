"""FlexAttention: the pattern and the bias are compiled into one fused CUDA kernel."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tzoo.core.errors import is_out_of_memory
from tzoo.ops import compiling
from tzoo.ops.attention.block_mask import BLOCK, at, block_mask
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias, ScoreMod, outside_checkpoints, share_of_keys

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Change = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""FlexAttention's `score_mod`: `(score, row, head, query, key) -> score`."""

_NARROWEST = 16
_failures: dict[tuple[object, ...], str] = {}  # by kind of call, where only the trial compiled


def refusal(q: Tensor, v: Tensor, plan: AttentionPlan, changes_scores: bool) -> str | None:
    """Why FlexAttention cannot do this, if so."""
    if q.requires_grad and q.device.type != "cuda":
        return "its backward pass needs CUDA"
    if q.dtype == torch.float64 or min(q.shape[-1], v.shape[-1]) < _NARROWEST:
        return f"it needs heads of {_NARROWEST} channels or more, in 32 bits or fewer"
    if plan.pattern is not None and plan.pattern.reads_content:
        return "it cannot reorder tokens by their content"
    return None


def fault(q: Tensor, v: Tensor, plan: AttentionPlan, changes_scores: bool) -> str | None:
    """Why it cannot be compiled for this card, type, width and pattern, if that is known."""
    kind = _kind(q, v)
    return plan.noted(
        ("flex fault", *kind, changes_scores),
        lambda: _failures.get((plan.pattern, changes_scores, *kind)) or _fault(q.device, *kind),
    )


def note_fault(
    q: Tensor, v: Tensor, plan: AttentionPlan, changes_scores: bool, error: Exception
) -> None:
    """Makes `fault` give this error for such calls, whose pattern or bias failed to compile."""
    _failures[plan.pattern, changes_scores, *_kind(q, v)] = compiling.cause(error)


def _kind(q: Tensor, v: Tensor) -> tuple[torch.dtype, int, int, bool]:
    return q.dtype, q.shape[-1], v.shape[-1], torch.is_grad_enabled()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: AttentionPlan,
    bias: Bias | None,
    scale: float,
    dropout: float,
    score_mod: ScoreMod | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    mask, by_distance = prepare(q, plan, bias)

    def changed(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        pair = at(plan.queries, row, head, query), at(plan.keys, row, head, key)
        if by_distance is not None:
            place = pair[1].position - pair[0].position + by_distance.shape[1] // 2
            score = score + by_distance[head, place].to(score.dtype)
        elif bias:
            score = score + bias(*pair, head).to(score.dtype)
        return score_mod(score, *pair, head) if score_mod else score

    change = changed if bias or score_mod else None
    run = _flex if torch.compiler.is_compiling() else compiling.compiled(_flex, fullgraph=True)
    if not dropout:
        out, lse = run(q, k, v, change, mask, scale, sinks is not None)
        return out if sinks is None else out * share_of_keys(lse, sinks).to(out.dtype)
    # FlexAttention has no dropout. One pass attends to the pairs that are kept, and another, with
    # zeros for values, finds the denominator of all pairs, by which the first is rescaled.
    out, of_kept = run(q, k, v, _dropping(change, q, k, dropout), mask, scale, True)
    zeros, lse = run(q, k, v.new_zeros(*v.shape[:3], _NARROWEST), change, mask, scale, True)
    lse = lse + zeros[..., :1]  # Inductor cannot compile the gradient of an unused output
    share = (of_kept - lse).exp() / (1 - dropout)
    return out * (share if sinks is None else share * share_of_keys(lse, sinks)).to(out.dtype)


def prepare(q: Tensor, plan: AttentionPlan, bias: Bias | None) -> "tuple[BlockMask, Tensor | None]":
    """The block lists, and a trained bias at each distance. All layers share both.

    Read from its own small table, all pairs would queue up to add to the same few gradients.
    """
    mask = plan.derive("flex", lambda: compiling.eagerly(block_mask, plan))
    if plan.has_gaps or not (bias and bias.by_distance and bias.needs_gradient and plan.is_square):
        return mask, None
    return mask, bias.shared(plan, "flex", lambda: bias.at_each_distance(plan.keys))


def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    change: Change | None,
    mask: "BlockMask",
    scale: float,
    gives_lse: bool,
) -> tuple[Tensor, Any]:
    """The output and, if asked for, the log of each softmax's denominator, which is finite."""
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    arguments = q, k, v, change, mask, scale, q.shape[1] != k.shape[1]
    if not gives_lse:
        return flex_attention(*arguments), None
    out, aux = flex_attention(*arguments, return_aux=AuxRequest(lse=True))
    assert aux.lse is not None
    return out, aux.lse[..., None].clamp(min=torch.finfo(torch.float32).min)


def _dropping(change: Change | None, q: Tensor, k: Tensor, rate: float) -> Change:
    """Hides each pair by a hash of two random numbers, one its query's and one its key's."""
    of_query, of_key = (
        torch.randint(
            -(2**31), 2**31, (*q.shape[:2], x.shape[2]), dtype=torch.int32, device=q.device
        )
        for x in (q, k)
    )
    least = int(rate * 2**32) - 2**31

    def dropped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        bits = (of_query[row, head, query] ^ of_key[row, head, key]) * 0x21F0AAAD
        bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x735A2D97
        score = change(score, row, head, query, key) if change else score
        return torch.where(bits >= least, score, -torch.inf)

    return dropped


@cache
def _fault(
    device: torch.device, dtype: torch.dtype, width: int, value_width: int, trains: bool
) -> str | None:
    """Tries a small call. A failure in a real backward pass could no longer be undone."""
    if missing := compiling.missing_tool(device):
        return missing
    q, k, v = (
        torch.zeros(1, 1, BLOCK, each, dtype=dtype, device=device, requires_grad=trains)
        for each in (width, width, value_width)
    )
    try:
        out = outside_checkpoints(lambda: compiling.compiled(_trial, fullgraph=True)(q, k, v))
        if trains:
            torch.autograd.grad(out.sum(), (q, k, v))
    except Exception as error:  # Triton, its C compiler and the driver each raise their own
        if is_out_of_memory(error):
            raise
        return compiling.cause(error)
    return None


def _trial(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A function of its own, or the compiler would take its shapes for a sign that shapes vary."""
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(q, k, v)
