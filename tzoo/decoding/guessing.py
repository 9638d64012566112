"""Cheap guesses at the next tokens: from the text so far, or from a smaller model."""

from contextlib import nullcontext
from typing import Protocol

import torch

from tzoo.blocks.cache import Cache
from tzoo.blocks.linear import evaluating
from tzoo.core.errors import TzooError
from tzoo.decoding.prompts import (
    PADDING,
    has_source,
    position_limit,
    require_generator,
    vocabulary_size,
)
from tzoo.models.base import Model

_NGRAM_SIZES = (6, 3, 2)


class Guesser(Protocol):
    worthwhile: float
    """A guess repays its cost if it is at least this likely to be kept."""
    is_free: bool
    """Guessing costs nothing unless the guess is checked."""

    def append(self, token: int) -> None:
        """Takes the token that was written."""

    def guess(self, count: int) -> list[int]:
        """At most `count` tokens that may come next."""


class PromptLookup:
    """Guesses that the text goes on as it did after an earlier occurrence of its last tokens."""

    worthwhile, is_free = 0.2, True

    def __init__(self, source: list[int], text: list[int]) -> None:
        self.text: list[int] = []
        self.after: dict[tuple[int, ...], int] = {}
        """The place that follows the latest occurrence of each n-gram."""
        self.place: int | None = None
        """Where the passage that is being quoted goes on."""
        for token in [*source, PADDING, *text]:
            self.append(token)

    def append(self, token: int) -> None:
        text = self.text
        text.append(token)
        ngrams = [tuple(text[-size:]) for size in _NGRAM_SIZES]
        if self.place is not None and text[self.place] == token:
            self.place += 1
        else:
            self.place = next(filter(None, map(self.after.get, ngrams)), None)
        self.after.update(dict.fromkeys(ngrams, len(text)))

    def guess(self, count: int) -> list[int]:
        if self.place is None:
            return []
        found = self.text[self.place : self.place + count]
        if PADDING in found:
            return found[: found.index(PADDING)]
        return (found * count)[:count]  # a quotation that reaches the end is a repetition


class DraftModel:
    """Guesses what a smaller model writes greedily (Leviathan et al., 2023)."""

    worthwhile, is_free = 0.45, False

    def __init__(self, draft: Model, model: Model, source: list[int], text: list[int]) -> None:
        self.draft, self.source, self.unread, self.cache = draft, source, list(text), Cache()
        self.device = next(draft.parameters()).device
        # Two models with one tokenizer may pad their tables to different sizes.
        self.words = min(vocabulary_size(draft), vocabulary_size(model))

    def append(self, token: int) -> None:
        self.unread.append(token)

    def guess(self, count: int) -> list[int]:
        if limit := position_limit(self.draft):
            count = min(count, limit - self.cache.length - len(self.unread) + 1)
        if count < 1:
            return []
        with evaluating(self.draft) if self.draft.training else nullcontext():
            found, self.unread = [self._next(self.unread, self.cache)], []
            if count > 1:
                cache = self.cache.fork(torch.tensor([0], device=self.device), count)
                while len(found) < count:
                    found.append(self._next(found[-1:], cache))
        return found

    def _next(self, tokens: list[int], cache: Cache) -> int:
        ids = torch.tensor([tokens], device=self.device).clamp_(max=self.words - 1)
        source = torch.tensor([self.source], device=self.device) if self.source else None
        inputs = (ids, None) if source is None else (source, None, ids)
        return int(self.draft(*inputs, cache=cache, last_only=True)[0, -1, : self.words].argmax())


def require_draft(draft: object, model: Model) -> None:
    """Raises unless `draft` can guess the tokens of `model`."""
    if not isinstance(draft, Model):
        raise TzooError("assistant_model: expected a model. Load it with tzoo.load.")
    require_generator(draft)
    if has_source(draft) != has_source(model) or draft.options.prefix_length is not None:
        raise TzooError(
            "assistant_model: must be of the same family as the model, without a prefix pattern."
        )
    ours, theirs = model.tokenizer, draft.tokenizer
    if ours and theirs:
        agree = ours.backend.get_vocab() == theirs.backend.get_vocab()
    else:
        agree = vocabulary_size(draft) == vocabulary_size(model)
    if not agree:
        raise TzooError("assistant_model: has another vocabulary. Use one with the same tokenizer.")
