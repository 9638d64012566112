"""What depends on a call's tokens alone. It is worked out once, and all layers share it."""

from collections import OrderedDict
from functools import cached_property

import torch
from torch import Tensor

from tzoo.blocks.cache import Cache, KVCache, Memory
from tzoo.ops.attention.plan import AttentionPlan, Mask
from tzoo.ops.tokens import Tokens, readable

_RECENT_PLANS = 8
# Unpadded batches of one length have one plan, so training on running text plans only once.
_recent: OrderedDict[tuple[object, ...], AttentionPlan] = OrderedDict()


class CallPlan:
    """A stack asks for its layers' patterns before the first layer. Others are added on demand."""

    def __init__(
        self, tokens: Tokens, causal: bool, cache: Cache | None, memory: Memory | None
    ) -> None:
        self.tokens, self.causal, self.cache, self.memory = tokens, causal, cache, memory
        self._attention: dict[Mask, AttentionPlan] = {}
        self._extended: dict[Mask | None, KVCache] = {}

    def attention(self, pattern: Mask, keys: Tensor | None = None) -> AttentionPlan:
        """Which of the tokens seen so far each new token attends to."""
        if plan := self._attention.get(pattern):
            return plan
        seen = self.tokens if self.cache is None else self.kv_cache(pattern).tokens
        if pattern.reads_content:
            return AttentionPlan.of(pattern, self.causal, seen, self.tokens.length, keys)
        key = pattern, self.causal, seen.layout, torch.is_inference_mode_enabled()
        repeats = self.cache is None and seen.layout is not None and readable(seen.position)
        plan = _recent.pop(key, None) if repeats else None
        plan = plan or AttentionPlan.of(pattern, self.causal, seen, self.tokens.length)
        self._attention[pattern] = plan
        if repeats:
            _recent[key] = plan
            if len(_recent) > _RECENT_PLANS:
                _recent.popitem(last=False)
        return plan

    @cached_property
    def cross_attention(self) -> AttentionPlan:
        assert self.memory
        unpadded = self.tokens.layout is not None and self.memory.tokens.layout is not None
        return AttentionPlan(None, False, self.tokens, self.memory.tokens, unpadded, aligned=False)

    def kv_cache(self, pattern: Mask | None) -> KVCache:
        """The pattern's part of the cache, with room for this call's tokens."""
        if (held := self._extended.get(pattern)) is not None:
            return held
        assert self.cache
        if pattern in self.cache.histories:
            self.cache.histories[pattern].extend(self.tokens)
        else:
            self.cache.histories[pattern] = KVCache(pattern, self.tokens, self.cache.capacity)
        return self._extended.setdefault(pattern, self.cache.histories[pattern])
