"""The sequences that are being written, and the model's cache of them."""

import math
import operator
import sys
from typing import Any

import torch
from torch import Tensor

from tzoo.blocks.cache import Cache
from tzoo.blocks.declarations import overrides
from tzoo.blocks.patterns.base import Pattern
from tzoo.core.options import Part
from tzoo.decoding.prompts import PADDING, Prompts
from tzoo.models.base import Model
from tzoo.ops.hardware import compute_dtype

_RESERVED = 256  # a generous limit is seldom reached, so the cache grows to it only when needed
_FIRST_TRIAL, _TRIAL_STEPS = 64, 4


class Rows:
    """Starts with `copies` rows for each prompt, which the model reads only once."""

    def __init__(self, model: Model, prompts: Prompts, copies: int, context: int | None) -> None:
        self.model, self.prompts, self.copies, self.context = model, prompts, copies, context
        self.ids = prompts.ids
        """Prompts and new tokens, with `PADDING` on the left."""
        self.written = 0
        self.firsts = (self.ids == PADDING).sum(1)
        """The column at which each row's context begins."""
        self.verified = 0 if any(map(_may_misuse_cache, model.options.users_parts)) else math.inf
        """The length up to which decoding from the cache is known to equal a full pass."""
        self.rereads = False
        self.cache = Cache()
        self.logits = self._read_afresh()
        """The next-token logits of each row."""
        self.places = list(range(len(self.ids) * copies))
        """Each row's original index, from before finished rows left the batch."""
        self.matchers = [prompts.grammar.start] * len(self.places) if prompts.grammar else []
        """How far each row has got in the grammar, if there is one."""
        if copies > 1:
            spread = torch.arange(len(self.places), device=self.ids.device) // copies
            self._select(spread)
            self.logits = self.logits[spread]

    def advance(self, parents: list[int], tokens: list[int], places: list[int]) -> None:
        """Replaces the rows by each of `parents` followed by its token."""
        if parents != list(range(len(self.ids))):
            self._select(self.ids.new_tensor(parents))
        new = self.ids.new_tensor(tokens)[:, None]
        self.ids, self.places = torch.cat([self.ids, new], 1), places
        self.written += 1
        if self.prompts.grammar:
            self.matchers = self.prompts.grammar.advanced(self.matchers, parents, tokens)
        full = self.context and self.ids.shape[1] - int(self.firsts.min()) > self.context
        if self.ids.shape[1] > self.verified:
            self._try_cache()
            full = True  # a module that keeps a state of its own has now lost it
        self.logits = self._read_afresh() if full or self.rereads else self._read(new, self.cache)

    def _try_cache(self) -> None:
        """A user's part may mix tokens and keep nothing. Then every step reads the whole text.

        It may look far back, so the trial is on a text twice as long as the one written so far.
        """
        ends = map(operator.add, self.prompts.sizes, self.prompts.limits)
        longest = min(max(ends) - 1, self.context or sys.maxsize)
        length = min(max(2 * self.ids.shape[1], _FIRST_TRIAL), longest)
        self.rereads = length > 1 and not self._cache_agrees(length)
        self.verified = math.inf if self.rereads or length == longest else length

    def _cache_agrees(self, length: int) -> bool:
        table = self.model.output_table()
        assert table is not None
        generator, device = torch.Generator().manual_seed(0), self.ids.device
        ids = torch.randint(len(table), (2, length), generator=generator, device="cpu").to(device)
        first = max(length - _TRIAL_STEPS, 1)
        padding = ids.new_tensor([[0], [first // 3 if (self.prompts.ids == PADDING).any() else 0]])
        real = torch.arange(length, device=device) >= padding
        source = tuple(it[[0, 0]] for it in self.prompts.source or ())
        marks = {} if self.model.options.prefix_length is None else {"prefix_lengths": 1}
        whole, cache = self._read(ids, Cache(), real, source, **marks), Cache(length)
        self._read(ids[:, :first], cache, real[:, :first], source, **marks)
        steps = [self._read(new, cache, None, source) for new in ids[:, first:].split(1, 1)]
        exact = compute_dtype(next(self.model.parameters())).itemsize >= 4
        tolerance = 1e-4 if exact and not self.model.options.quantization else 3e-2
        return bool((steps[-1] - whole).abs().max() <= tolerance * whole.abs().max())

    def prompts_of_rows(self) -> list[int]:
        """Which prompt each row belongs to."""
        return [place // self.copies for place in self.places]

    def new_tokens(self, row: int) -> list[int]:
        return self.ids[row, self.prompts.ids.shape[1] :].tolist()

    def _select(self, rows: Tensor) -> None:
        self.ids, self.firsts = self.ids[rows], self.firsts[rows]
        self.cache.select(rows)

    def _read_afresh(self) -> Tensor:
        width = self.ids.shape[1]
        if self.context:
            kept = self.context // 2 if self.written else self.context
            self.firsts = self.firsts.masked_fill(width - self.firsts > self.context, width - kept)
        columns = torch.arange(int(self.firsts.min()), width, device=self.ids.device)
        memory = self.cache.memory
        self.cache = Cache(len(columns) + min(max(self.prompts.limits), _RESERVED))
        self.cache.memory = memory
        marks = {}
        if self.model.options.prefix_length is not None:
            marks["prefix_lengths"] = (width - self.written - self.firsts).clamp(min=0)
        real = columns >= self.firsts[:, None]
        return self._read(self.ids[:, columns].clamp(min=0), self.cache, real, **marks)

    def _read(
        self,
        ids: Tensor,
        cache: Cache,
        real: Tensor | None = None,
        source: Any = None,
        **marks: Any,
    ) -> Tensor:
        if source := source or self.prompts.source:
            marks["decoder_attention_mask"] = real
            logits = self.model(*source, ids, cache=cache, last_only=True, **marks)
        else:
            logits = self.model(ids, real, cache=cache, last_only=True, **marks)
        return logits[:, -1].float()


def _may_misuse_cache(part: Part) -> bool:
    """A pattern sees the cache only through a module of its own, and a head reads one token."""
    if getattr(part, "attention_mask", None):
        return overrides(part, Pattern, "build")
    return part.kind not in ("head", "init")
