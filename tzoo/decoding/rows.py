"""The sequences that are being written, and the model's cache of them."""

from typing import Any

import torch
from torch import Tensor

from tzoo.blocks.cache import Cache
from tzoo.core.options import Part
from tzoo.decoding.prompts import PADDING, Prompts
from tzoo.models.base import Model
from tzoo.ops.hardware import compute_dtype

_RESERVED = 256  # a generous limit is seldom reached, so the cache grows to it only when needed


class Rows:
    """Starts with `copies` rows for each prompt, which the model reads only once."""

    def __init__(self, model: Model, prompts: Prompts, copies: int, context: int | None) -> None:
        self.model, self.prompts, self.copies, self.context = model, prompts, copies, context
        self.ids = prompts.ids
        """Prompts and new tokens, with `PADDING` on the left."""
        self.written = 0
        self.firsts = (self.ids == PADDING).sum(1)
        """The column at which each row's context begins."""
        self.unproven = any(map(_may_misuse_cache, model.options.parts()))
        """Decoding from the cache is yet to be held against reading everything."""
        self.rereads = False
        self.cache = Cache()
        self.logits = self._read_afresh()
        """What the model expects next in each row."""
        self.places = list(range(len(self.ids) * copies))
        """Where each row stood before any left the batch."""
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
        if full or self.rereads:
            self.logits = self._read_afresh()
            return
        self.logits = self._read(new)
        if self.unproven:
            self._try_cache()

    def _try_cache(self) -> None:
        """A user's part may mix tokens and keep nothing. Then every step reads the whole text."""
        cached, self.logits = self.logits, self._read_afresh()
        exact = compute_dtype(next(self.model.parameters())).itemsize >= 4
        tolerance = 1e-4 if exact and not self.model.options.quantization else 3e-2
        error = (cached - self.logits).abs().max()
        self.rereads, self.unproven = bool(error > tolerance * self.logits.abs().max()), False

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
        return self._read(self.ids[:, columns].clamp(min=0), real, **marks)

    def _read(self, ids: Tensor, real: Tensor | None = None, **marks: Any) -> Tensor:
        if self.prompts.source:
            inputs = *self.prompts.source, ids
            marks["decoder_attention_mask"] = real
            logits = self.model(*inputs, cache=self.cache, last_only=True, **marks)
        else:
            logits = self.model(ids, real, cache=self.cache, last_only=True, **marks)
        return logits[:, -1].float()


def _may_misuse_cache(part: Part) -> bool:
    """A pattern never sees the cache, and a norm or a head sees one token at a time."""
    harmless = part.kind in ("norm", "head", "init") or getattr(part, "attention_mask", None)
    return not (harmless or part.entry().built_in)
