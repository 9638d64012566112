"""What depends on a call's tokens alone. It is worked out once, and all layers share it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tzoo.blocks.cache import Cache, KVCache, Memory
from tzoo.ops.attention.plan import AttentionPlan, Mask
from tzoo.ops.compiling import eagerly
from tzoo.ops.tokens import Tokens, readable

T = TypeVar("T")

_RECENT_PLANS = 8
# Unpadded batches of one length have one plan, so training on running text plans only once.
_recent: OrderedDict[tuple[object, ...], AttentionPlan] = OrderedDict()


class CallPlan:
    """A stack asks for its layers' patterns before the first layer. Others are added on demand."""

    def __init__(
        self,
        tokens: Tokens,
        causal: bool,
        cache: Cache | None,
        memory: Memory | None,
        steady: bool = False,
    ) -> None:
        """`steady` says that this is the one shape for which a kernel may tune itself."""
        self.tokens, self.causal, self.cache, self.memory = tokens, causal, cache, memory
        self.steady, self.traced = steady, torch.compiler.is_compiling()
        # A list, since a compiled graph can tell that two objects are one but cannot hash them.
        self._attention: list[tuple[Mask, AttentionPlan]] = []
        self._extended: dict[Mask | None, KVCache] = {}
        self._derived: dict[Hashable, Any] = {}
        if memory is not None:
            unpadded = tokens.layout is not None and memory.tokens.layout is not None
            self.cross_attention = AttentionPlan(
                None, False, tokens, memory.tokens, unpadded, aligned=False, traced=self.traced
            )

    def attention(self, pattern: Mask, keys: Tensor | None = None) -> AttentionPlan:
        """Which of the tokens seen so far each new token attends to."""
        for known, plan in self._attention:
            if known is pattern:
                return plan
        seen = self.tokens if self.cache is None else self.kv_cache(pattern).tokens
        if pattern.reads_content:
            return AttentionPlan.of(pattern, self.causal, seen, self.tokens.length, keys)
        earlier = self._planned_before(pattern, seen) if readable(seen.position) else None
        plan = earlier or AttentionPlan.of(pattern, self.causal, seen, self.tokens.length)
        self._attention.append((pattern, plan))
        return plan

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, which runs once in a call and outside of any compiled graph.

        A module that asks for it in its `plan_call` finds it in `forward` without cutting a graph.
        """
        if key not in self._derived:
            self._derived[key] = eagerly(make)
        return self._derived[key]

    def kv_cache(self, pattern: Mask | None) -> KVCache:
        """The pattern's part of the cache, with room for this call's tokens."""
        if (held := self._extended.get(pattern)) is not None:
            return held
        assert self.cache is not None
        if pattern in self.cache.histories:
            self.cache.histories[pattern].extend(self.tokens)
        else:
            self.cache.histories[pattern] = KVCache(pattern, self.tokens, self.cache.capacity)
        return self._extended.setdefault(pattern, self.cache.histories[pattern])

    def _planned_before(self, pattern: Mask, seen: Tokens) -> AttentionPlan | None:
        """The plan of an equal pattern in this call, or on equal tokens in an earlier one."""
        if self.cache is not None or seen.layout is None or seen.has_gaps:
            return next((plan for known, plan in self._attention if known == pattern), None)
        key = pattern, self.causal, seen.layout, self.steady, torch.is_inference_mode_enabled()
        plan = _recent.pop(key, None) or AttentionPlan.of(pattern, self.causal, seen, seen.length)
        plan.steady, _recent[key] = self.steady, plan
        if len(_recent) > _RECENT_PLANS:
            _recent.popitem(last=False)
        return plan
