"""Speculative decoding: one pass gives the logits after several guessed tokens.

Each token is still chosen from the model's own logits, by the usual rules. A right guess only means
that the next logits are already there. So the text is the same, also when it is sampled.
"""

from collections import deque
from collections.abc import Callable
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from tzoo.blocks.cache import Cache
from tzoo.core.errors import TzooError
from tzoo.decoding.guessing import DraftModel, Guesser, PromptLookup, require_draft
from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import Prompts, has_source
from tzoo.decoding.static import has_hooks
from tzoo.models.base import Model

MOST_GUESSES = 15
# The longer a quotation has gone on, the likelier its next token is.
_FIRST_RATES, _FORGETTING = (0.4, 0.55, 0.65, 0.7, 0.8, 0.9), 0.2
_MOST_REREAD = 32


def speculates(model: Model, options: Generation, rows: int, trusts_cache: bool) -> bool:
    """Whether a request with this many rows may guess ahead. If asked to, it must be able."""
    if not options.speculation and (rows > 1 or options.prompt_lookup_num_tokens == 0):
        return False
    obstacle = None
    if rows > 1:
        obstacle = "it writes one text at a time. Give one prompt, and ask for one result"
    elif not trusts_cache:
        obstacle = "a part of your own may keep a state that a wrong guess would spoil"
    elif has_hooks(model):
        obstacle = "the model has hooks, which would see the wrong guesses"
    if asked := options.speculation:
        if obstacle:
            raise TzooError(f"{asked}: {obstacle}.")
        if options.assistant_model is not None:
            require_draft(options.assistant_model, model)
        return True
    return not obstacle and next(model.parameters()).is_cpu


class Speculation:
    """Takes over the steps of one row, whose tokens `text` have been read."""

    def __init__(
        self, model: Model, prompts: Prompts, options: Generation, text: list[int]
    ) -> None:
        source, draft = prompts.contents[0] if has_source(model) else [], options.assistant_model
        self.guesser: Guesser = (
            PromptLookup(source, text) if draft is None else DraftModel(draft, model, source, text)
        )
        self.tensor = prompts.tensor
        self.most = options.prompt_lookup_num_tokens or MOST_GUESSES
        self.rates, self.streak = list(_FIRST_RATES), 0
        """Running means of how often a guess was right, by the right ones in a row before it."""
        self.ahead: deque[tuple[int, Tensor]] = deque()
        """The guesses that the cache holds, each with the logits that follow it."""
        self.expected: list[int] = []
        """The guess at the next token, whether or not it was read."""
        self.kept: list[int] = []
        """The written tokens that the last pass read."""
        self.states: dict | None = None
        """From before that pass, if the model has states that cannot drop a token."""

    def after(
        self, token: int, room: int, cache: Cache, read: Callable[[Tensor], Tensor], cost: float
    ) -> Tensor:
        """The logits after `token`. `read` adds to `cache`, which has `room` for more after it.

        Reading several tokens takes as long as `cost` single ones.
        """
        self.guesser.append(token)
        if self.expected:
            right = self.expected[0] == token
            self.rates[self.streak] += _FORGETTING * (right - self.rates[self.streak])
            self.streak = min(self.streak + 1, len(self.rates) - 1) if right else 0
        if self.ahead and self.ahead[0][0] == token:
            self.kept.append(token)
            logits = self.ahead.popleft()[1]
            self._expect()
            return logits
        self.kept = [*self._drop_guesses(cache), token]
        guesses = self._guess(room, cost) if len(self.kept) < _MOST_REREAD else []
        if guesses and not cache.rewinds:
            self.states = {k: tuple(map(torch.clone, it)) for k, it in cache.states.items()}
        logits, *later = read(self.tensor([self.kept + guesses]))[:, -len(guesses) - 1 :].unbind(1)
        self.ahead.extend(zip(guesses, later, strict=True))
        self._expect()
        return logits

    def _expect(self) -> None:
        if self.ahead:
            self.expected = [self.ahead[0][0]]
        else:
            self.expected = self.guesser.guess(1) if self.guesser.is_free else []

    def _guess(self, room: int, cost: float) -> list[int]:
        """A guess is kept only if all before it are, so their rates multiply."""
        rates = self.rates[self.streak :] + self.rates[-1:] * self.most
        chances = list(accumulate(rates[: min(self.most, room)], mul))
        count = max(sum(chance >= self.guesser.worthwhile for chance in chances), 1)
        guesses = self.guesser.guess(count) if room > 0 else []
        repays = 1 + sum(chances[: len(guesses)]) >= cost
        # A draft's guesses are always checked, or its rate could never rise again.
        return guesses if repays or not self.guesser.is_free else []

    def _drop_guesses(self, cache: Cache) -> list[int]:
        """Takes wrong guesses out of the cache. Returns the written tokens that left with them."""
        wrong = len(self.ahead)
        self.ahead.clear()
        if not wrong:
            return []
        if self.states is None:
            cache.rewind(wrong)
            return []
        cache.rewind(wrong + len(self.kept))
        cache.states = self.states
        return self.kept
