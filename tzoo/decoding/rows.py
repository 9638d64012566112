"""The sequences that are being written, and the model's cache of them."""

import math
import operator
import sys
from typing import Any

import torch
from torch import Tensor

from tzoo.blocks.cache import Cache, Memory
from tzoo.blocks.declarations import overrides
from tzoo.blocks.patterns.base import Pattern
from tzoo.core.options import Part
from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import PADDING, Prompts, position_limit, vocabulary_size
from tzoo.decoding.speculation import Speculation, speculates
from tzoo.decoding.static import (
    PASS_COST,
    RESERVED,
    StaticStep,
    is_static,
    repays_kernels,
    replays_on_cpu,
)
from tzoo.models.base import Model
from tzoo.ops.hardware import compute_dtype

CHECK_EVERY = 8
"""Static steps between two checks for the end. Each check waits for the device."""
PLAIN_STEPS = 8
"""On a CPU, a text that ends within this many steps would not repay recording one."""
_FIRST_TRIAL, _TRIAL_STEPS = 64, 4


class Rows:
    """Starts with `copies` rows for each prompt, which the model reads only once."""

    cache: Cache
    step: StaticStep | None
    """Takes the cache over at the first static step, and until the text is read afresh."""
    speculation: Speculation | None
    """Does the same for a row that guesses ahead."""

    def __init__(self, model: Model, prompts: Prompts, copies: int, options: Generation) -> None:
        self.model, self.prompts, self.copies, self.options = model, prompts, copies, options
        fills = (options.context or 0) <= (position_limit(model) or math.inf)
        self.context = options.context if fills else None
        self.ids = prompts.ids
        """Prompts and new tokens, with `PADDING` on the left."""
        self.written = 0
        self.firsts = [self.ids.shape[1] - size for size in prompts.sizes]
        """The column at which each prompt's context begins."""
        self.verified = 0 if may_misuse_cache(model) else math.inf
        """The length up to which decoding from the cache is known to equal a full pass."""
        self.rereads = False
        may_guess = speculates(model, options, len(self.ids) * copies, self.verified == math.inf)
        self.memory: Memory | None = None
        """The encoder's output for each prompt."""
        self._keep_places(list(range(0, len(self.ids) * copies, copies)))
        self.logits = self._read_afresh()
        """The next-token logits of each row."""
        self.memory = self.cache.memory
        self.static = not options.speculation and is_static(model, options, self.cache)
        self.guesses = may_guess and not self.static
        self.alone = len(self.ids) * copies == 1 and not self.static
        if copies > 1:
            self._keep_places(list(range(len(self.ids) * copies)))
            self.ids, self.logits = self.ids[self.prompt_index], self.logits[self.prompt_index]
            self.cache.select(self.prompt_index)
        self.matchers = [prompts.grammar.start] * len(self.places) if prompts.grammar else []
        """How far each row has got in the grammar, if there is one."""

    @property
    def new_tokens(self) -> Tensor:
        return self.ids[:, self.prompts.ids.shape[1] :]

    def check_is_due(self, always: bool) -> bool:
        """Whether to find out which rows this step ends. Until then, those that ended run on."""
        count = self.written + 1
        return always or not self.static or count % CHECK_EVERY == 0 or count >= self.limit

    def advance(self, tokens: Tensor, parents: Tensor | None, going: list[int] | None) -> None:
        """Replaces each row by its parent, if given, and its token. Then only `going` stay."""
        sources, kept = parents, None
        if going is not None and len(going) < len(self.places):
            self._keep_places([self.places[row] for row in going])
            kept = self.prompts.tensor(going)
            tokens, sources = tokens[kept], kept if parents is None else parents[kept]
        ids = self.ids if sources is None else self.ids[sources]
        self.ids, self.written = torch.cat([ids, tokens[:, None]], 1), self.written + 1
        if grammar := self.prompts.grammar:
            before = range(len(tokens)) if sources is None else sources.tolist()
            self.matchers = grammar.advanced(self.matchers, before, tokens.tolist())
        full = self.context and self.ids.shape[1] - self._first() > self.context
        if self.ids.shape[1] > self.verified:
            self._try_cache()
            full = True  # a module that keeps a state of its own has now lost it
        if full or self.rereads:
            self.logits = self._read_afresh()
        elif self.guesses:
            self.logits = self._read_ahead(int(tokens))
        elif self.alone:
            self.logits = self._read_alone(tokens[:, None])[:, -1]
        elif self.step:
            self.logits = self.step(tokens, sources, kept)
        else:
            self.logits = self._read_next(tokens, sources)

    def _read_next(self, tokens: Tensor, sources: Tensor | None) -> Tensor:
        if sources is not None:
            self.cache.select(sources)
        if not self.static:
            return self._read(tokens[:, None], self.cache)
        return self._start_static()(tokens)

    def _read_alone(self, ids: Tensor) -> Tensor:
        """The only row's logits after each of `ids`. A longer text goes on in replayed steps."""
        if not self.step and ids.shape[1] == 1:
            self.single_steps += 1
            # Native steps are so much faster that two of them repay the recording.
            repays = (self.single_steps == 1 and repays_kernels(self.model, self._room() + 1)) or (
                self.single_steps == PLAIN_STEPS and self._room() > 3 * PLAIN_STEPS
            )
            if repays and replays_on_cpu(self.model, self.options, self.cache):
                self._start_static()
        return self.step.read(ids) if self.step else self._logits(ids, self.cache)

    def _start_static(self) -> StaticStep:
        steps = self._room() + 1
        self.step = StaticStep(self.model, self.cache, len(self.ids), steps, self.options)
        self.cache = self.step.cache
        return self.step

    def _room(self) -> int:
        """How many more tokens can be read after the newest, before the text ends or is cropped."""
        held = self.ids.shape[1] - self._first()
        return min(self.limit - self.written - 1, (self.context or sys.maxsize) - held)

    def _read_ahead(self, token: int) -> Tensor:
        if not self.speculation:
            text = self.ids[0, self._first() : -1].tolist()
            self.speculation = Speculation(self.model, self.prompts, self.options, text)
        # The first single step settles whether steps are native, and so what a pass costs.
        cost = self.step.pass_cost if self.step else PASS_COST if self.single_steps else math.inf
        return self.speculation.after(token, self._room(), self.cache, self._read_alone, cost)

    def _keep_places(self, places: list[int]) -> None:
        self.places = places
        """Each row's original index, from before finished rows left the batch."""
        self.prompt_of = [place // self.copies for place in places]
        self.prompt_index = self.prompts.tensor(self.prompt_of)
        self.limit = max(self.prompts.limits[prompt] for prompt in self.prompt_of)

    def _first(self) -> int:
        return min(self.firsts[prompt] for prompt in self.prompt_of)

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
        words = vocabulary_size(self.model)
        generator, device = torch.Generator().manual_seed(0), self.ids.device
        ids = torch.randint(words, (2, length), generator=generator, device="cpu").to(device)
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

    def _read_afresh(self) -> Tensor:
        width = self.ids.shape[1]
        if context := self.context:
            kept = context // 2 if self.written else context
            self.firsts = [width - kept if width - it > context else it for it in self.firsts]
        firsts = torch.tensor([self.firsts[prompt] for prompt in self.prompt_of], device="cpu")
        columns = torch.arange(self._first(), width, device="cpu")
        self.step = self.speculation = None
        self.single_steps = 0
        self.cache = Cache(len(columns) + min(self.limit, RESERVED))
        if self.memory:
            self.cache.memory = self.memory
            self.cache.select(self.prompt_index)
        marks = {}
        if self.model.options.prefix_length is not None:
            lengths = (width - self.written - firsts).clamp(min=0)
            marks["prefix_lengths"] = self.prompts.tensor(lengths)
        real = self.prompts.tensor(columns >= firsts[:, None], torch.bool)
        return self._read(self.ids[:, self._first() :].clamp(min=0), self.cache, real, **marks)

    def _read(self, ids: Tensor, cache: Cache, *inputs: Any, **marks: Any) -> Tensor:
        return self._logits(ids, cache, *inputs, last_only=True, **marks)[:, -1]

    def _logits(
        self,
        ids: Tensor,
        cache: Cache,
        real: Tensor | None = None,
        source: Any = None,
        **marks: Any,
    ) -> Tensor:
        if source := source or self.prompts.source:
            marks["decoder_attention_mask"] = real
            return self.model(*source, ids, cache=cache, **marks).float()
        return self.model(ids, real, cache=cache, **marks).float()


def may_misuse_cache(model: Model) -> bool:
    """Whether it has a user's part that could mix tokens and keep nothing of them."""
    return any(map(_may_mix_tokens, model.options.users_parts))


def _may_mix_tokens(part: Part) -> bool:
    """A pattern sees the cache only through a module of its own, and a head reads one token."""
    if getattr(part, "attention_mask", None):
        return overrides(part, Pattern, "build")
    return part.kind not in ("head", "init")
