"""Greedy decoding and sampling: one hypothesis a row."""

from collections.abc import Container, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import Prompts
from tzoo.decoding.rows import Rows
from tzoo.decoding.scores import Processor, Rules, require_choice
from tzoo.models.base import Model

_DRAWN_AHEAD = 64


def steps(
    model: Model,
    prompts: Prompts,
    options: Generation,
    processors: Sequence[Processor] = (),
    stopped: Container[int] = (),
) -> Iterator[dict[int, int]]:
    """For each step, the new token of every result that is not yet finished.

    The caller may end a result by adding it to `stopped` between two steps.
    """
    copies = options.num_return_sequences
    rows, rules = Rows(model, prompts, copies, options), Rules(prompts, options, processors)
    draws = Draws(prompts, options.seed, copies) if options.samples else None
    unchecked: list[Tensor] = []
    while True:
        scores = rules(rows.logits, rows)
        best, tokens = scores.max(-1)
        if draws:
            tokens = _inverse_cdf(scores, draws.uniforms(rows))
        unchecked += best, tokens
        going = None
        if rows.check_is_due(rules.read_on_host):
            values = torch.stack([it.to(prompts.widest) for it in unchecked]).tolist()
            unchecked, going = [], list(range(len(tokens)))
            first = rows.written + 2 - len(values) // 2
            for count, (bests, chosen) in enumerate(
                zip(values[::2], values[1::2], strict=True), first
            ):
                for row in going:
                    require_choice(bests[row])
                yield {rows.places[row]: int(chosen[row]) for row in going}
                going = [
                    row
                    for row in going
                    if chosen[row] not in prompts.ends
                    and count < prompts.limits[rows.prompt_of[row]]
                    and rows.places[row] not in stopped
                ]
                if not going:
                    return
        rows.advance(tokens, None, going)


def settled_seed(seed: int | None) -> int:
    return int(torch.randint(2**62, ())) if seed is None else seed


class Draws:
    """A row's random numbers depend on its own prompt alone, and are the same on every device.

    Repeats of a prompt draw differently.
    """

    def __init__(self, prompts: Prompts, seed: int | None, copies: int) -> None:
        seed, repeats = settled_seed(seed), prompts.drawn
        self.prompts, self.sources = prompts, []
        for content in map(tuple, prompts.contents):
            for _ in range(copies):
                repeats[content] += 1
                entropy = [seed, repeats[content], len(content), *content]
                self.sources.append(np.random.default_rng(entropy))
        self.places: list[int] = []

    def uniforms(self, rows: Rows) -> Tensor:
        """One number for each row at this step. They go to the device many steps at a time."""
        if not (column := rows.written % _DRAWN_AHEAD):
            self.ahead = np.stack([source.random(_DRAWN_AHEAD) for source in self.sources])
        if not column or self.places is not rows.places:
            self.places = rows.places
            self.uploaded = self.prompts.tensor(self.ahead[self.places], self.prompts.widest)
        return self.uploaded[:, column]

    def keys(self) -> Tensor:
        """Each source's seed for `gumbel`."""
        return self.prompts.tensor([int(source.integers(2**63)) for source in self.sources])


def gumbel(keys: Tensor, step: int, size: int) -> Tensor:
    """(keys, size) Gumbel noise from SplitMix64, which can start anywhere in its sequence."""
    counters = torch.arange(step * size, (step + 1) * size, device=keys.device)
    bits = keys[:, None] + counters * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)  # torch's shift keeps the sign
        bits *= factor - 2**64
    uniform = ((bits >> 41) + 2**22 + 0.5) / 2**23
    return uniform.log_().neg_().log_().neg_()


def _inverse_cdf(scores: Tensor, uniforms: Tensor) -> Tensor:
    reached = scores.softmax(-1).cumsum(-1, dtype=uniforms.dtype)
    found = torch.searchsorted(reached, uniforms[:, None] * reached[:, -1:], right=True)[:, 0]
    return found.clamp_(max=scores.shape[1] - 1)  # NaN is refused only at the next check
