"""Attention a few tiles at a time: linear in length under a sparse pattern, on any device.

A tile holds all keys of its queries, so its softmax is final and no running maximum is needed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import Bias, ScoreMod, share_of_keys
from tzoo.ops.attention.tiling import TileBatch, Tiling, cut
from tzoo.ops.dropout import draw_seed, keep_mask

KEPT_SCORES = 2**26  # beyond this many in a layer, recomputing beats holding them for backward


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
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    with torch.autocast(q.device.type, enabled=False):
        if not plan.rounds:
            out, lse = _attend(q, k, v, plan, bias, scale, dropout, score_mod, sinks is not None)
            return out if sinks is None else out * share_of_keys(lse, sinks).to(out.dtype)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        outs, totals = [], []
        for part in plan.rounds:
            assert part.round
            there, back = _permutations(part.round.order.expand(q.shape[:3]))
            queries, keys, values = (_Permute.apply(x, there, back) for x in (q, k, v))
            out, total = _attend(queries, keys, values, part, bias, scale, dropout, score_mod, True)
            outs.append(_Permute.apply(out, back, there))
            totals.append(_Permute.apply(total, back, there))
        # Rounds share no pair, so weighting by their softmax denominators gives the union's.
        logs = torch.stack(totals)
        weights = logs.softmax(0) * (logs > torch.finfo(q.dtype).min / 4)
        if sinks is not None:
            weights = weights * share_of_keys(logs.logsumexp(0), sinks)
        first, *shares = weights.to(q.dtype)
        merged = outs[0] * first
        for out, share in zip(outs[1:], shares, strict=True):
            merged = torch.addcmul(merged, out, share)
        return merged


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: AttentionPlan,
    bias: Bias | None,
    scale: float,
    dropout: float,
    score_mod: ScoreMod | None,
    gives_lse: bool,
) -> tuple[Tensor, Tensor]:
    rows = q.shape[0] * q.shape[1]
    tiling = plan.derive((q.dtype, rows), lambda: cut(plan, q.dtype, rows))
    seed = int(draw_seed()) if dropout else 0
    small = rows * tiling.pairs <= KEPT_SCORES
    shares_bias = small and not plan.round
    by_column = bias is not None and bias.by_distance and plan.contiguous
    job = _Job(
        tiling,
        bias,
        by_column,
        score_mod,
        scale,
        dropout,
        seed,
        q.dtype,
        small,
        shares_bias,
        gives_lse,
    )
    trained = map(job.bias_term, tiling.batches) if bias and bias.needs_gradient else []
    return _Tiled.apply(job, torch.is_grad_enabled(), q, k, v, *job.mod_parameters, *trained)


@dataclass
class _Job:
    """One call's settings, and the steps that its forward and backward pass share."""

    tiling: Tiling
    bias: Bias | None
    by_column: bool
    """The bias can be read at the tokens' places, and so is the same in all rows."""
    score_mod: ScoreMod | None
    scale: float
    dropout: float
    seed: int
    dtype: torch.dtype
    small: bool
    """The weights are kept for the backward pass, and not recomputed."""
    shares_bias: bool
    """A round's tiles serve one layer only, and a long input's terms are too large to hold."""
    gives_lse: bool

    @cached_property
    def mod_parameters(self) -> list[Tensor]:
        return self.score_mod.parameters if self.score_mod else []

    def bias_term(self, batch: TileBatch) -> Tensor:
        bias = self.bias
        assert bias

        def make() -> Tensor:
            if self.by_column:
                return bias.at_positions(*batch.columns).to(self.dtype)
            return bias(batch.query_tokens, batch.key_tokens).to(self.dtype)

        return bias.of_tiles(batch, make) if self.shares_bias else make()

    def queries(self, batch: TileBatch, q: Tensor) -> Tensor:
        """The queries of these tiles, scaled while they are gathered."""
        count = sum(run.stop - run.start for run in batch.queries)
        taken = q.new_empty(*q.shape[:2], batch.tiles, count // batch.tiles, q.shape[-1])
        for place, piece in _pieces(q, batch.queries, taken):
            torch.mul(place, self.scale, out=piece)
        return taken

    def blank(self, q: Tensor, width: int) -> Tensor:
        """Allocates a result with a row for each query, in the memory layout of `q`."""
        if width != q.shape[-1]:
            return q.new_zeros(len(q), q.shape[2], q.shape[1], width).transpose(1, 2)
        return torch.empty_like(q) if self.tiling.complete else torch.zeros_like(q)

    def scores(self, batch: TileBatch, q: Tensor, k: Tensor) -> Tensor:
        scores = self._biased(batch, q, k)
        if self.score_mod:
            scores = self.score_mod(scores, batch.query_tokens, batch.key_tokens)
        if batch.mask is not None:
            scores[..., batch.masked].add_(batch.mask)
        return scores

    def mod_backward(
        self, batch: TileBatch, q: Tensor, k: Tensor, d_scores: Tensor, d_parameters: list[Tensor]
    ) -> Tensor:
        """The gradient before the score function. That of its parameters is added in place."""
        assert self.score_mod
        inputs = self._biased(batch, q, k).requires_grad_(), *self.mod_parameters
        with torch.enable_grad():
            changed = self.score_mod(inputs[0], batch.query_tokens, batch.key_tokens)
        d_before, *found = torch.autograd.grad(changed, inputs, d_scores, materialize_grads=True)
        for total, part in zip(d_parameters, found, strict=True):
            total += part
        return d_before

    def _biased(self, batch: TileBatch, q: Tensor, k: Tensor) -> Tensor:
        scores = q @ k.mT
        return scores.add_(self.bias_term(batch)) if self.bias else scores

    def keep(self, number: int, weights: Tensor) -> Tensor:
        return keep_mask(self.seed + number, weights, self.dropout)


def _take(x: Tensor, runs: list[slice], tiles: int) -> Tensor:
    """Runs of tokens as (batch, heads, tiles, tokens, width)."""
    parts = [x[:, :, run] for run in runs]
    joined = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, 2)
    return joined.view(*x.shape[:2], tiles, -1, x.shape[-1])


def _pieces(whole: Tensor, runs: list[slice], part: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The inverse of `_take`: each run of `whole` beside its piece of `part`."""
    pieces = part.flatten(2, 3).split_with_sizes([run.stop - run.start for run in runs], 2)
    return zip((whole[:, :, run] for run in runs), pieces, strict=True)


def _put(whole: Tensor, runs: list[slice], part: Tensor, scale: float = 1) -> None:
    for place, piece in _pieces(whole, runs, part):
        if scale == 1:
            place.copy_(piece)
        else:
            torch.mul(piece, scale, out=place)


def _add(whole: Tensor, runs: list[slice], part: Tensor) -> None:
    for place, piece in _pieces(whole, runs, part):
        place.add_(piece)


class _Tiled(torch.autograd.Function):
    """Gives the output and, for rounds and sinks, the log of each softmax's denominator."""

    @staticmethod
    def forward(
        ctx: Any, job: _Job, training: bool, q: Tensor, k: Tensor, v: Tensor, *trained: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`trained` are the score function's parameters, and then each batch's bias term."""
        terms = trained[len(job.mod_parameters) :]
        wide = torch.promote_types(q.dtype, torch.float32)
        out = job.blank(q, v.shape[-1])  # so that merging the heads copies nothing
        totals = q.new_full((*q.shape[:3], 1), torch.finfo(wide).min, dtype=wide)
        kept = []
        for number, batch in enumerate(job.tiling.batches):
            keys, values = (_take(x, batch.keys, batch.tiles) for x in (k, v))
            scores = job.scores(batch, job.queries(batch, q), keys)
            weights = scores.softmax(-1)
            if job.gives_lse:
                top, share = (x.amax(-1, keepdim=True).to(wide) for x in (scores, weights))
                _put(totals, batch.queries, top - share.log())
            if training and job.small:
                kept.append(weights)
            mixed = (job.keep(number, weights).mul_(weights) if job.dropout else weights) @ values
            mixed = mixed if batch.filled is None else mixed.mul_(batch.filled)
            _put(out, batch.queries, mixed, 1 / (1 - job.dropout))
        ctx.job, ctx.term_shapes = job, [term.shape for term in terms]
        ctx.save_for_backward(q, k, v, *kept)
        return out, totals

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_totals: Tensor) -> tuple[Tensor | None, ...]:
        job: _Job = ctx.job
        q, k, v, *kept = ctx.saved_tensors
        if job.dropout:
            d_out = d_out / (1 - job.dropout)
        batches = job.tiling.batches
        # Last batch first: if it has every key once, its gradients need no zeros to be added to.
        whole = bool(batches) and batches[-1].keys == [slice(0, k.shape[2])]
        long_sums = job.tiling.overlap > 16 and k.dtype.itemsize < 4  # would lose small terms
        start = torch.empty_like if whole else torch.zeros_like
        d_k, d_v = (start(x, dtype=torch.float32 if long_sums else None) for x in (k, v))
        d_q = job.blank(q, q.shape[-1])
        d_terms: list[Tensor] = []
        d_parameters = [torch.zeros_like(parameter) for parameter in job.mod_parameters]
        for number, batch in reversed(list(enumerate(batches))):
            add = _put if whole and batch is batches[-1] else _add
            queries, d_mixed = job.queries(batch, q), _take(d_out, batch.queries, batch.tiles)
            keys, values = (_take(x, batch.keys, batch.tiles) for x in (k, v))
            used = weights = kept[number] if kept else job.scores(batch, queries, keys).softmax(-1)
            if batch.filled is not None:
                d_mixed = d_mixed * batch.filled
            d_weights = d_mixed @ values.mT
            if job.dropout:
                keep = job.keep(number, weights)
                d_weights *= keep
                used = keep.mul_(weights)
            add(d_v, batch.keys, used.mT @ d_mixed)
            d_scores = torch.ops.aten._softmax_backward_data(d_weights, weights, -1, q.dtype)
            if job.gives_lse:
                d_scores.addcmul_(weights, _take(d_totals, batch.queries, batch.tiles).to(q.dtype))
            if job.score_mod:
                d_scores = job.mod_backward(batch, queries, keys, d_scores, d_parameters)
            if ctx.term_shapes:
                d_terms.append(d_scores.sum_to_size(ctx.term_shapes[number]))
            _put(d_q, batch.queries, d_scores @ keys, job.scale)
            add(d_k, batch.keys, d_scores.mT @ queries)
        return None, None, d_q, d_k.to(k.dtype), d_v.to(v.dtype), *d_parameters, *reversed(d_terms)


def _permutations(order: Tensor) -> tuple[Tensor, Tensor]:
    """`order` and its inverse, as indices into all rows and heads at once."""
    places = torch.arange(order.numel(), device=order.device)
    there = (order + places.view_as(order)[..., :1]).flatten()
    return there, torch.empty_like(there).scatter_(0, there, places)


class _Permute(torch.autograd.Function):
    """Reorders each head's tokens. Knowing that none repeats makes backward a gather too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Tensor, back: Tensor) -> Tensor:
        ctx.back = back
        return x.flatten(0, 2).index_select(0, there).view(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.flatten(0, 2).index_select(0, ctx.back).view(gradient.shape), None, None
