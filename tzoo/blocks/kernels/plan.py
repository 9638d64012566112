"""What a kernel is told: which pairs count, and what to add to their scores."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import and_
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from tzoo.blocks.tokens import Tokens

if TYPE_CHECKING:
    from tzoo.blocks.patterns.base import Pattern, Round, Span
    from tzoo.blocks.positions.base import Site

T = TypeVar("T")


@dataclass(eq=False)
class AttentionPlan:
    """A pattern applied to particular tokens. Kernels keep here what they derive from it."""

    pattern: "Pattern | None"
    """None for cross-attention, which is dense."""
    causal: bool
    queries: Tokens
    keys: Tokens
    unpadded: bool
    """Each row is one whole document."""
    aligned: bool = True
    """The queries are the last of the keys."""
    round: "Round | None" = None
    """Set where this is one round of a pattern, on reordered tokens."""
    first_round: bool = True
    kept: Tensor | None = None
    """Set once the pattern has chosen by the scores: a flat table, indexed by the `pair` marks."""
    derived: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, pattern: "Pattern", causal: bool, seen: Tokens, new: int, keys: Tensor | None = None
    ) -> "AttentionPlan":
        """Self-attention of the last `new` of the tokens `seen`."""
        marked = pattern.mark(seen, causal, keys)
        queries = marked if new == seen.length else marked.last(new)
        return cls(pattern, causal, queries, marked, unpadded=seen.layout is not None)

    def allows(self, q: Tokens, k: Tokens) -> Tensor:
        """The whole definition: the pattern, with global tokens, causality and documents."""
        pattern, conditions = self.pattern, []
        if pattern and not (pattern.allows_all and self.kept is None):
            own = self.round.allows(q, k) if self.round else pattern.allows(q, k, self.causal)
            if self.kept is not None:
                own = own & self.kept[q["pair"] + k["pair"]]
            if "is_global" in q.marks:
                is_global = q["is_global"] | k["is_global"]
                own = own | is_global if self.first_round else own & ~is_global
            conditions.append(own)
        if pattern and self.causal:
            ahead = pattern.lookahead(q)
            conditions.append(k.position <= (q.position if ahead is None else q.position + ahead))
        if not (self.unpadded and conditions):
            conditions.append(q.segment == torch.where(k.real, k.segment, -1))
        allowed = reduce(and_, conditions)
        return torch.broadcast_tensors(allowed, q.position, k.position)[0]

    @cached_property
    def mask(self) -> Tensor:
        """Every pair at once: (batch or 1, heads or 1, queries, keys)."""
        return self.allows(self.queries.as_queries(), self.keys.as_keys())

    @cached_property
    def spans(self) -> "list[Span] | None":
        if self.round:
            return [self.round.span]
        if self.pattern is None or not self.aligned:
            return None
        return self.pattern.spans(self.queries, self.causal)

    @cached_property
    def rounds(self) -> "list[AttentionPlan]":
        """The pattern's rounds as plans over reordered tokens, if it has any."""
        if self.pattern is None or self.queries is not self.keys:
            return []
        plans = []
        for number, turn in enumerate(self.pattern.rounds(self.keys, self.causal) or []):
            tokens = _reordered(self.keys, turn.order)
            plans.append(
                replace(self, queries=tokens, keys=tokens, round=turn, first_round=number == 0)
            )
        return plans

    @property
    def sparse(self) -> bool:
        return self.pattern is not None and self.pattern.subquadratic

    @property
    def sees_all(self) -> bool:
        """No band or diagonal cuts through the pairs."""
        return self.pattern is None or (self.pattern.allows_all and not self.causal)

    @cached_property
    def needs_mask(self) -> bool:
        """False if all pairs count, or just the lower triangle of a square."""
        if not self.unpadded or self.pattern is None:
            return not self.unpadded
        if not (self.pattern.allows_all and self.aligned and self.kept is None):
            return True
        square_or_row = len(self.queries) in (1, len(self.keys))
        return self.causal and not (square_or_row and self.pattern.prefix_length is None)

    def rows(self, index: Tensor) -> "AttentionPlan":
        """The plan of some of the queries."""
        return replace(self, queries=self.queries.map(lambda x: x[..., index]), aligned=False)

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]


class Bias:
    """A position scheme's bias in one forward pass, whose layers share what it computes."""

    def __init__(self, site: "Site", device: torch.device) -> None:
        self.site = site
        self.heads = torch.arange(site.heads, device=device)
        trained = any(parameter.requires_grad for parameter in site.parameters())
        self.needs_gradient = trained and torch.is_grad_enabled()
        self.terms: dict[Hashable, Tensor] = {}

    def __call__(self, q: Tokens, k: Tokens, head: Tensor | None = None) -> Tensor:
        if head is None:
            head = self.heads.view(1, -1, *[1] * (q.position.ndim - 2))
        return self.site.scheme.bias(q, k, head, self.site)

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self.terms:
            # Other layers use the term too, so a checkpointed block must not claim its graph.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                self.terms[key] = make()
        return self.terms[key]


def as_term(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask to add to scores. It is finite, so that a row without keys gives no NaN."""
    return (~allowed).view(torch.uint8).to(dtype).mul_(torch.finfo(dtype).min / 2)


def rows_with_keys(allowed: Tensor) -> Tensor | None:
    """Which queries see any key, or None if all do."""
    filled = allowed.view(torch.uint8).amax(-1, keepdim=True).bool()
    return None if filled.all() else filled


def _reordered(tokens: Tokens, order: Tensor) -> Tokens:
    return tokens.map(lambda fact: fact.expand_as(order).gather(-1, order))
