"""Trains unmasked or causal attention in float32, where oneDNN's products beat those of MKL.

It works on one head and a few of its queries at a time, so that their scores stay in the cache.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tzoo.ops import onednn
from tzoo.ops.exporting import is_exporting
from tzoo.ops.gradients import takes_custom_gradient

HEIGHT = 256  # queries at a time
LEAST_HEAD = 2**15  # a head's tokens times its width, for each thread, that repay the calls
KEPT_SCORES = 2**24  # the weights that a layer keeps for the backward pass; it recomputes the rest


def speeds_up(q: Tensor, k: Tensor) -> bool:
    """Whether `attend` can stand in for torch's fused kernel here, and gains by it."""
    return (
        onednn.OUTRUNS_MKL
        and q.is_cpu
        and q.dtype == k.dtype == torch.float32
        and takes_custom_gradient(q)
        and not (is_exporting() or torch.is_autocast_enabled("cpu"))
        and min(q.shape[2], k.shape[2]) * q.shape[3] >= LEAST_HEAD * max(torch.get_num_threads(), 2)
    )


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    """As `scaled_dot_product_attention`. If `causal`, queries and keys are equally many."""
    return _Attention.apply((q * scale).contiguous(), k.contiguous(), v.contiguous(), causal)


def _tiles(q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[Any, Any]]:
    """The index of each tile's queries, and that of the keys which they see."""
    (batch, heads, length, _), group = q.shape, q.shape[1] // k.shape[1]
    for row, head, start in product(range(batch), range(heads), range(0, length, HEIGHT)):
        seen = slice(start + HEIGHT if causal else None)
        yield (row, head, slice(start, start + HEIGHT)), (row, head // group, seen)


def _weights(queries: Tensor, keys: Tensor, future: Tensor | None) -> Tensor:
    scores, height = onednn.matmul(queries, keys.T), len(queries)
    if future is not None:
        scores[:, -height:].add_(future[:height, :height])
    return scores.softmax(-1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        future = q.new_full((HEIGHT, HEIGHT), -torch.inf).triu(1) if causal else None
        # Token by token, so that merging the heads copies nothing.
        out = q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        kept, room = [], KEPT_SCORES
        for own, seen in _tiles(q, k, causal):
            weights = _weights(q[own], k[seen], future)
            out[own] = onednn.matmul(weights, v[seen])
            if (room := room - weights.numel()) >= 0:
                kept.append(weights)
        ctx.save_for_backward(q, k, v, future, *kept)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, future, *kept = ctx.saved_tensors
        d_out, d_q = d_out.contiguous(), torch.empty_like(q)
        # These are summed transposed, or oneDNN would copy the weights to transpose them.
        d_k, d_v = (x.new_zeros(x.mT.shape).mT for x in (k, v))
        for number, (own, seen) in enumerate(_tiles(q, k, future is not None)):
            weights = kept[number] if number < len(kept) else _weights(q[own], k[seen], future)
            d_weights = onednn.matmul(d_out[own], v[seen].T)
            d_scores = torch.ops.aten._softmax_backward_data(d_weights, weights, -1, q.dtype)
            d_q[own] = onednn.matmul(d_scores, k[seen])
            d_k[seen].T.add_(onednn.matmul(q[own].T, d_scores))
            d_v[seen].T.add_(onednn.matmul(d_out[own].T, weights))
        return d_q, d_k, d_v, None
