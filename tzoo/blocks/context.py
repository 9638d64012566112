"""What the layers of a stack share during one call."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from tzoo.blocks.cache import Cache, History, Memory
from tzoo.blocks.hooks import Hooks
from tzoo.blocks.positions.base import Site
from tzoo.blocks.tokens import Tokens, readable
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.hardware import compute_dtype
from tzoo.ops.rotation import Rotation

if TYPE_CHECKING:
    from tzoo.blocks.patterns.base import Pattern

_RECENT_PLANS = 8
_WORTH_SKIPPING = 2**23  # skipped tokens x dim squared; for less, the calls cost more
_COPY_COST = 64  # moving a token costs about as much as its products would at this dim
# Unpadded batches of one length have one plan, so training on running text plans only once.
_recent: OrderedDict[Hashable, AttentionPlan] = OrderedDict()


class AuxLoss(NamedTuple):
    """A loss that depends on statistics of the whole batch, such as the balance of experts."""

    totals: Tensor
    """This process's sums, without gradient. The trainer adds them up over all processes."""
    share: Callable[[Tensor], Tensor]
    """This process's part of the loss, given the added-up totals."""


def call(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(*arguments)


class Context:
    def __init__(
        self,
        x: Tensor,
        tokens: Tokens,
        site: Site,
        cache: Cache | None = None,
        memory: Memory | None = None,
        aux_losses: list[AuxLoss] | None = None,
    ) -> None:
        self.tokens, self.cache, self.memory, self.aux_losses = tokens, cache, memory, aux_losses
        self.causal = site.causal
        self.layer = 0
        """The layer that is running, to key what it keeps in the cache."""
        self.eagerly = call
        """Calls a function outside of any compiled graph, for work that depends on the data."""
        self.hooks: Hooks = {}
        """On the values inside the running layer."""
        self.bias = site.score_bias(x.device)
        angles = site.scheme.angles(tokens, site)
        self.rotation = None if angles is None else Rotation(angles, compute_dtype(x))
        self._real_rows: Tensor | None = None
        self._read_rows: Tensor | None = None
        self._plans: dict[Pattern, AttentionPlan] = {}
        self._histories: dict[Pattern, History] = {}

    def hooked(self, hooks: Hooks) -> "Context":
        """A copy for one layer, which a checkpointed block finds unchanged when it runs again."""
        own = copy.copy(self)
        own.hooks = hooks
        return own

    def skip_padding(self, x: Tensor) -> None:
        """Makes `tokenwise` leave out the padding of `x`, if there is enough to repay it."""
        if self.tokens.layout is None:
            self._real_rows = self._read_rows = rows_that_repay(x, self.tokens.real[:, 0])

    def last(self, read_rows: Tensor) -> "Context":
        """A copy for the last layer, of whose output only these rows are used."""
        own = copy.copy(self)
        own._read_rows = read_rows
        return own

    def tokenwise(self, module: nn.Module, x: Tensor, *more: Any, mixed: bool = False) -> Tensor:
        """Calls a module that treats each token alone. Tokens that are skipped get zeros.

        `mixed` says that no other token of this layer will read the result.
        """
        chosen = self._read_rows if mixed else self._real_rows
        if chosen is None:
            return module(x, *more)
        rows = x.flatten(0, 1)
        some = module(rows.index_select(0, chosen), *more)
        whole = some.new_zeros(len(rows), some.shape[-1]).index_copy_(0, chosen, some)
        return whole.unflatten(0, x.shape[:2])

    def rotate(self, heads: Tensor) -> Tensor:
        """Turns queries or keys by the position scheme's angles, if it has any."""
        return self.rotation(heads) if self.rotation else heads

    def remember(
        self, pattern: "Pattern", k: Tensor, v: Tensor, name: str = ""
    ) -> tuple[Tensor, Tensor]:
        """This layer's keys and values, after those that the cache holds."""
        if self.cache is None:
            return k, v
        history = self._history(pattern)
        return history.store((self.layer, name, "k"), k), history.store((self.layer, name, "v"), v)

    def plan(self, pattern: "Pattern", keys: Tensor | None = None) -> AttentionPlan:
        if pattern in self._plans:
            return self._plans[pattern]
        seen = self.tokens if self.cache is None else self._history(pattern).tokens
        if pattern.reads_content:
            return AttentionPlan.of(pattern, self.causal, seen, self.tokens.length, keys)
        key = pattern, self.causal, seen.layout, torch.is_inference_mode_enabled()
        repeats = self.cache is None and seen.layout is not None and readable(seen.position)
        plan = _recent.pop(key, None) if repeats else None
        plan = plan or AttentionPlan.of(pattern, self.causal, seen, self.tokens.length)
        self._plans[pattern] = plan
        if repeats:
            _recent[key] = plan
            if len(_recent) > _RECENT_PLANS:
                _recent.popitem(last=False)
        return plan

    @cached_property
    def cross_plan(self) -> AttentionPlan:
        assert self.memory
        unpadded = self.tokens.layout is not None and self.memory.tokens.layout is not None
        return AttentionPlan(None, False, self.tokens, self.memory.tokens, unpadded, aligned=False)

    def _history(self, pattern: "Pattern") -> History:
        assert self.cache
        if pattern not in self._histories:
            if pattern in self.cache.histories:
                self.cache.histories[pattern].extend(self.tokens)
            else:
                self.cache.histories[pattern] = History(pattern, self.tokens, self.cache.capacity)
            self._histories[pattern] = self.cache.histories[pattern]
        return self._histories[pattern]


def is_large(x: Tensor) -> bool:
    """Whether leaving out some of its tokens is possible, and could repay itself."""
    known = readable(x) and not torch.compiler.is_compiling()
    return known and x.numel() * x.shape[-1] >= _WORTH_SKIPPING


def rows_that_repay(x: Tensor, needed: Tensor) -> Tensor | None:
    """The flat indices of the `needed` tokens, if leaving out the others is worth the copies."""
    if not is_large(x) or len(needed) not in (1, len(x)):
        return None
    tokens, dim = x.shape[:2].numel(), x.shape[-1]
    rows = needed.expand(x.shape[:2]).flatten().nonzero()[:, 0]
    skipped = tokens - len(rows)
    repays = skipped * dim**2 >= _WORTH_SKIPPING and skipped * dim >= tokens * _COPY_COST
    return rows if repays and len(rows) else None
