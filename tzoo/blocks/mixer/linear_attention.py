"""Attention without a softmax, whose sums over keys can be shared between queries."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.attention import SelfAttention
from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.mixer.base import Mixer
from tzoo.blocks.patterns.dense import Dense
from tzoo.core.errors import TzooError
from tzoo.ops.attention import reference
from tzoo.ops.recurrence.carry import carry
from tzoo.ops.tokens import Tokens, readable

CHUNK = 64  # about a head's width, where pairs within a chunk cost as much as its state
EPSILON = 1e-6


class LinearAttention(Mixer):
    """Weighs values by `f(q) . f(k)`, with `f = elu + 1` (Katharopoulos et al., 2020).

    Rotary positions rotate the features in the numerator only, which keeps the denominator positive
    (Su et al., 2021). No weights are ever formed, so `dropout` does not act on them.
    """

    points: ClassVar[tuple[str, ...]] = ("qkv", "heads")
    takes_projection: ClassVar[bool] = True

    @property
    def subquadratic(self) -> bool:
        return True

    def build(self, stack: LayerOptions) -> nn.Module:
        return Kernelized(self, stack)

    def conflict(self, stack: LayerOptions, causal: bool) -> str | None:
        if stack.position.biases_scores:
            return "it forms no scores to add a position bias to; use rotary or added positions"
        if stack.attention_dropout:
            return "it forms no weights to drop; set attention_dropout to 0"
        if stack.attention_scale:
            return "it has no softmax, so a scale cancels; set attention_scale to null"
        if stack.kernel != "auto" and not _has_pattern(stack):
            return "kernels compute a masked softmax, and it has none; use kernel: auto"
        return None


def _has_pattern(stack: LayerOptions) -> bool:
    return any(mixer.attention_mask for mixer in stack.attention)


class Kernelized(SelfAttention):
    recording_points = ("weights", "heads")
    ends_tokenwise = True

    def __init__(self, mixer: LinearAttention, stack: LayerOptions) -> None:
        super().__init__(mixer, stack)
        self.beside_patterns = _has_pattern(stack)
        self.dropout = 0.0

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.project(x, context, self.qkv, self.modifiers_at["qkv"])
        # Sums over thousands of keys lose their small terms in 16 bits.
        wide = torch.promote_types(v.dtype, torch.float32)
        q, k = (F.elu(part.to(wide)) + 1 for part in (q, k))
        rotated = context.rotate(q), context.rotate(k)
        heads = self.average(*rotated, q, k, v.to(wide), context).to(v.dtype)
        return self._merge_modified(heads, x, context)

    def plan_call(self, x: Tensor, context: Context) -> None:
        self._refuse_global_tokens(context.tokens)
        _one_document_a_row(context)

    def average(
        self,
        turned_q: Tensor,
        turned_k: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        context: Context,
    ) -> Tensor:
        if readable(q):
            self._refuse_global_tokens(context.tokens)
        if self.materializes_scores(context):
            implied = _implied_weights(turned_q, turned_k, q, k, context)
            return self.weighted(self.hooked("weights", implied, context), v)
        values = weights = None
        if context.cache:
            values, weights = context.cache.states.get((context.layer, "linear"), (None, None))
        if values is not None and values.shape[0] != v.shape[0]:
            raise TzooError(f"the cache holds {len(values)} rows, but this call has {len(v)}.")
        with torch.autocast("cpu" if v.is_meta else v.device.type, enabled=False):
            above, values = _sums(turned_q, turned_k, v, context, values)
            below, weights = _sums(q, k, torch.ones_like(v[..., :1]), context, weights)
        if context.cache:
            context.cache.states[context.layer, "linear"] = values, weights
        return above / (below + EPSILON)

    def _refuse_global_tokens(self, tokens: Tokens) -> None:
        if self.beside_patterns or tokens.layout is not None or "is_global" not in tokens.marks:
            return
        if (tokens.host["is_global"] * tokens.host.position).any():
            raise TzooError(
                "under linear attention every token already sees all others; "
                "leave out global_attention_mask."
            )


def _one_document_a_row(context: Context) -> bool:
    """Whether that is known, which saves a bidirectional stack the chunks."""
    tokens = context.tokens
    if tokens.layout is not None:
        return True
    if context.causal or context.planned.traced:
        return False
    return context.planned.derive("unpacked", lambda: bool(tokens.host.segment.max() <= 1))


def _implied_weights(
    turned_q: Tensor, turned_k: Tensor, q: Tensor, k: Tensor, context: Context
) -> Tensor:
    """The weights that linear attention implies. Under rotary positions some are negative."""
    if context.cache:
        raise TzooError(
            "linear attention keeps no keys in a cache. Record its weights without one."
        )
    plan = context.plan(Dense())
    above, below = (
        reference.scores(*pair, plan, None, 1.0).where(plan.mask, 0)
        for pair in ((turned_q, turned_k), (q, k))
    )
    return above / (below.sum(-1, keepdim=True) + EPSILON)


def _sums(
    q: Tensor, k: Tensor, v: Tensor, context: Context, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each query's sum of `(q . k) v` over the keys that it sees, and the last sum of `k v`."""
    tokens, length = context.tokens, q.shape[2]
    # Query heads that share keys get an axis of their own: (batch, groups, sharers, length, width).
    q, k, v = q.unflatten(1, (k.shape[1], -1)), k[:, :, None], v[:, :, None]
    segment = tokens.segment[:, :, None, :, None]
    if not context.causal and _one_document_a_row(context):
        state = (k if tokens.layout is not None else k * segment).mT @ v
        return (q @ state).flatten(1, 2), state
    q, k, v, segment = (_chunks(x, min(CHUNK, length)) for x in (q, k, v, segment))
    sees = (segment == segment.mT) & (segment > 0)
    total = (q @ k.mT * (sees.tril() if context.causal else sees)) @ v
    earlier, state = _from_earlier_chunks(q, k, v, segment, state)
    total = total + earlier
    if not context.causal:
        q, k, v, segment = (x.flip(3, 4) for x in (q, k, v, segment))
        total = total + _from_earlier_chunks(q, k, v, segment, None)[0].flip(3, 4)
    return total.flatten(3, 4)[..., :length, :].flatten(1, 2), state


def _chunks(x: Tensor, size: int) -> Tensor:
    missing = -x.shape[3] % size
    return (F.pad(x, (0, 0, 0, missing)) if missing else x).contiguous().unflatten(3, (-1, size))


def _from_earlier_chunks(
    q: Tensor, k: Tensor, v: Tensor, segment: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A state is handed from chunk to chunk, for the document that is open at their border."""
    flat = segment.flatten(3)
    latest = (torch.arange(flat.shape[-1], device=flat.device) * (flat > 0)).cummax(-1).values
    # Until a row's first token, the open document is the first: the one that a cache holds.
    leaving = flat.gather(-1, latest).view_as(segment)[..., -1:, :].clamp(min=1)
    entering = F.pad(leaving, (0, 0, 0, 0, 1, -1), value=1)
    updates = (k * (segment == leaving)).mT @ v
    state = torch.zeros_like(updates[:, :, :, 0]) if state is None else state
    # A cumulative sum would need a subtraction at each border, whose rounding leaks.
    continues = (entering == leaving).to(updates.dtype).expand(*updates.shape[:4], 1, 1)
    if updates.shape[3] == 1:  # as in decoding
        handed = state[:, :, :, None]
        state = torch.addcmul(updates, handed, continues)[:, :, :, 0]
    else:
        states = carry(continues.movedim(3, 0), updates.movedim(3, 0), state).movedim(0, 3)
        handed, state = states[:, :, :, :-1], states[:, :, :, -1].clone()
    return q @ handed * (segment == entering), state
