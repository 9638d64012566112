"""What a kernel is told about which query-key pairs count."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import and_
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tzoo.ops.compiling import eagerly
from tzoo.ops.tokens import Subset, Tokens, readable

T = TypeVar("T")

Span = tuple[Tensor | int, Tensor | int]
"""The first and last key of a stretch, as offsets from the query."""


class Round(NamedTuple):
    """A subset of the allowed pairs that is banded once tokens are reordered, like an LSH round."""

    order: Tensor
    """Token indices, (batch, heads, length). Documents stay contiguous and in their order."""
    span: Span
    allows: Callable[[Tokens, Tokens], Tensor]


class Mask(Protocol):
    """All that kernels know of a pattern. `tzoo.blocks.patterns.base.Pattern` explains each."""

    reads_content: ClassVar[bool]
    reads_scores: ClassVar[bool]
    allows_all: ClassVar[bool]

    @property
    def subquadratic(self) -> bool: ...
    @property
    def prefix_length(self) -> int | None: ...
    def allows(self, q: Tokens, k: Tokens, causal: bool) -> Tensor: ...
    def keeps(self, scores: Tensor) -> Tensor: ...
    def reach(self, causal: bool) -> int | None: ...
    def band(self, causal: bool) -> int | None: ...
    def spans(self, q: Tokens, causal: bool) -> list[Span] | None: ...
    def mark(self, tokens: Tokens, causal: bool, keys: Tensor | None) -> Tokens: ...
    def rounds(self, tokens: Tokens, causal: bool) -> list[Round] | None: ...
    def lookahead(self, q: Tokens) -> Tensor | None: ...


@dataclass(eq=False)
class AttentionPlan:
    """A pattern applied to particular tokens. Kernels keep here what they derive from it."""

    pattern: Mask | None
    """None for cross-attention, which is dense."""
    causal: bool
    queries: Tokens
    keys: Tokens
    unpadded: bool
    """Each row is one whole document."""
    aligned: bool = True
    """The queries are the last of the keys."""
    round: Round | None = None
    """Set where this is one round of a pattern, on reordered tokens."""
    first_round: bool = True
    kept: Tensor | None = None
    """The pairs that the pattern's `keeps` chose: a flat table, indexed by the `pair` marks."""
    traced: bool = False
    """It was made inside a compiled graph, so the host knows nothing of its tokens."""
    steady: bool = False
    """Its shape comes again and again, so a kernel may spend time on tuning itself for it."""
    has_gaps: bool = False
    """Each row holds only some of its document's tokens, such as an image's visible patches."""
    derived: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, pattern: Mask, causal: bool, seen: Tokens, new: int, keys: Tensor | None = None
    ) -> "AttentionPlan":
        """Self-attention of the last `new` of the tokens `seen`."""
        if keys is not None:
            marked = pattern.mark(seen, causal, keys)
        elif isinstance(seen.layout, Subset):  # a mark may depend on the tokens that are left out
            whole = seen.layout.whole.through_host(lambda it: pattern.mark(it, causal, None))
            marked = whole.subset(seen.layout.index)
        else:
            marked = seen.through_host(lambda tokens: pattern.mark(tokens, causal, None))
        queries = marked if new == seen.length else marked.last(new)
        unpadded, gaps, traced = (
            seen.layout is not None,
            seen.has_gaps,
            torch.compiler.is_compiling(),
        )
        return cls(pattern, causal, queries, marked, unpadded, traced=traced, has_gaps=gaps)

    def allows(self, q: Tokens, k: Tokens) -> Tensor:
        """The whole definition: the pattern, with global tokens, causality and documents."""
        pattern, conditions = self.pattern, []
        if pattern is not None and not (pattern.allows_all and self.kept is None):
            own = self.round.allows(q, k) if self.round else pattern.allows(q, k, self.causal)
            if self.kept is not None:
                own = own & self.kept[q["pair"] + k["pair"]]
            if "is_global" in q.marks:
                is_global = q["is_global"] | k["is_global"]
                own = own | is_global if self.first_round else own & ~is_global
            conditions.append(own)
        if pattern is not None and self.causal:
            ahead = pattern.lookahead(q)
            conditions.append(k.position <= (q.position if ahead is None else q.position + ahead))
        if not (self.unpadded and conditions):
            conditions.append(q.segment == torch.where(k.real, k.segment, -1))
        allowed = reduce(and_, conditions)
        return torch.broadcast_tensors(allowed, q.position, k.position)[0]

    @property
    def mask(self) -> Tensor:
        """Every pair at once: (batch or 1, heads or 1, queries, keys)."""
        return self.derive(
            "mask", lambda: self.allows(self.queries.as_queries(), self.keys.as_keys())
        )

    @property
    def host(self) -> "AttentionPlan":
        """The plan on the CPU, from which kernels work out their tiles and blocks."""
        return self if self.keys.position.is_cpu else self.derive("host", self._on_host)

    @property
    def is_square(self) -> bool:
        """Whether the queries are the keys."""
        return self.queries is self.keys

    @property
    def contiguous(self) -> bool:
        """Whether two tokens of a document are known to lie as far apart as their positions."""
        if self.round or self.has_gaps or not self.is_square:
            return False
        return self.unpadded or self.derive("contiguous", self._has_no_gaps)

    @cached_property
    def spans(self) -> list[Span] | None:
        if self.round:
            return [self.round.span]
        if self.pattern is None or self.has_gaps or not self.aligned:
            return None
        return self.pattern.spans(self.queries, self.causal)

    @cached_property
    def rounds(self) -> "list[AttentionPlan]":
        """The pattern's rounds as plans over reordered tokens, if it has any."""
        if self.pattern is None or not self.is_square:
            return []
        turns = self.pattern.rounds(self.keys, self.causal) or []
        if turns and not self.keys.position.is_cpu and readable(self.keys.position):
            return self._rounds_without_waiting(turns)
        return [self._round(turn, number == 0) for number, turn in enumerate(turns)]

    @property
    def sparse(self) -> bool:
        return self.pattern is not None and self.pattern.subquadratic

    @property
    def sees_all(self) -> bool:
        """Whether attention is neither causal nor limited by a pattern."""
        return self.pattern is None or (self.pattern.allows_all and not self.causal)

    @property
    def needs_mask(self) -> bool:
        """False if all pairs count, or just the lower triangle of a square."""
        if not self.unpadded or self.pattern is None:
            return not self.unpadded
        if not (self.pattern.allows_all and self.aligned and self.kept is None):
            return True
        square_or_row = self.is_square or self.queries.length == 1
        return self.causal and not (square_or_row and self.pattern.prefix_length is None)

    def rows(self, index: Tensor | slice) -> "AttentionPlan":
        """The plan of some of the queries. A tensor of their indices is on the CPU."""
        some = self.queries.through_host(lambda tokens: tokens.map(lambda fact: fact[..., index]))
        return replace(self, queries=some, aligned=False)

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, which only the first layer to ask for `key` computes."""
        if key in self.derived:
            return self.derived[key]
        made = make()
        if self.keeps_results:
            self.derived[key] = made
        return made

    @property
    def keeps_results(self) -> bool:
        """False inside a compiled layer, whose second run under checkpointing must be the same."""
        return self.traced or not torch.compiler.is_compiling()

    def noted(self, key: Hashable, ask: Callable[[], T]) -> T:
        """The result of `ask`, which a compiled graph cannot call. It gets the latest one."""
        if not torch.compiler.is_compiling():
            self.derived[key] = ask()
        return self.derive(key, lambda: eagerly(ask))

    def _on_host(self) -> "AttentionPlan":
        keys = self.keys.host
        return replace(self, queries=keys if self.is_square else self.queries.host, keys=keys)

    def _has_no_gaps(self) -> bool:
        if not self.keys.is_on_host:
            return False
        tokens = self.keys.host
        resumes = (tokens.position[..., 1:] > 0) & (tokens.segment[..., :-1] == 0)
        return not resumes.any()

    def _round(self, turn: Round, first: bool) -> "AttentionPlan":
        tokens = self.keys.map(lambda fact: fact.expand_as(turn.order).gather(-1, turn.order))
        return replace(self, queries=tokens, keys=tokens, round=turn, first_round=first)

    def _rounds_without_waiting(self, turns: list[Round]) -> "list[AttentionPlan]":
        """The host cannot see a device's order of the tokens, but a band is the same in any order.

        It does know where global tokens are before they move, so they get a round of their own.
        """
        plans, line = [], Tokens.run(self.keys.length, torch.device("cpu"))
        for turn in turns:
            plans.append(plan := self._round(turn, False))
            if all(isinstance(offset, int) for offset in turn.span):
                plan.derived["host"] = replace(plan, queries=line, keys=line, unpadded=True)
        if "is_global" in self.keys.marks:
            order = torch.arange(self.keys.length, device=self.keys.position.device)[None, None]
            plans.append(plan := replace(self, round=Round(order, (0, 0), _no_pair)))
            known = replace(self.keys, marks={"is_global": self.keys["is_global"]}).host
            plan.derived["host"] = replace(plan, queries=known, keys=known)
        return plans


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask to add to scores. It is finite, so that a row without keys gives no NaN."""
    hidden = (~allowed).view(torch.uint8) if readable(allowed) else ~allowed  # bytes cast faster
    return hidden.to(dtype).mul_(torch.finfo(dtype).min / 2)


def rows_with_keys(allowed: Tensor) -> Tensor | None:
    """Which queries see any key. None if all do, where that can be seen without waiting."""
    if not (allowed.is_cpu and readable(allowed)):
        return allowed.any(-1, keepdim=True)
    filled = allowed.view(torch.uint8).amax(-1, keepdim=True).bool()
    return None if filled.all() else filled


def _no_pair(q: Tokens, k: Tokens) -> Tensor:
    return q.position < 0
