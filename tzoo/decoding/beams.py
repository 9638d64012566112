"""Beam search, with the rules for finishing and stopping of `transformers`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import Prompts
from tzoo.decoding.rows import Rows
from tzoo.decoding.sampling import random_sources
from tzoo.decoding.scores import Processor, adjusted, require_choice
from tzoo.models.base import Model


class Candidate(NamedTuple):
    total: float
    """The log-probability of all its new tokens."""
    parent: int
    token: int


class Search:
    """One prompt's finished hypotheses, best first."""

    def __init__(self, prompt: int, limit: int, options: Generation) -> None:
        self.prompt, self.limit, self.options = prompt, limit, options
        self.exponent = 1 if options.length_penalty is None else options.length_penalty
        self.finished: list[tuple[float, list[int]]] = []

    def step(self, candidates: Iterable[Candidate], rows: Rows) -> list[Candidate]:
        """The beams that go on, from candidates in falling order; none if the search is over."""
        width, length, going = self.options.beams, rows.written + 1, []
        for rank, candidate in enumerate(candidates):
            if candidate.total == -torch.inf:
                break
            if candidate.token not in rows.prompts.ends and length < self.limit:
                going.append(candidate)
            elif rank < width:
                tokens = [*rows.new_tokens(candidate.parent), candidate.token]
                self.finished.append((self._score(candidate.total, length), tokens))
        self.finished = sorted(self.finished, key=lambda pair: -pair[0])[:width]
        if not going or self._settled(going[0].total, length):
            return []
        return (going + [going[0]._replace(total=-torch.inf)] * width)[:width]

    def _settled(self, best_going: float, length: int) -> bool:
        options = self.options
        if len(self.finished) < options.beams:
            return False
        if options.early_stopping == "never" and self.exponent > 0:
            length = self.limit
        hopeless = self._score(best_going, length) <= self.finished[-1][0]
        return hopeless or options.early_stopping is True

    def _score(self, total: float, length: int) -> float:
        return total / length**self.exponent


def search(
    model: Model, prompts: Prompts, options: Generation, processors: Sequence[Processor] = ()
) -> list[list[int]]:
    """The new tokens of each prompt's `num_return_sequences` best hypotheses."""
    width = options.beams
    rows = Rows(model, prompts, width, options.context)
    sources = random_sources(prompts, options.seed, 1) if options.samples else None
    active = searches = [Search(*pair, options) for pair in enumerate(prompts.limits)]
    totals = [0.0, *[-torch.inf] * (width - 1)] * len(searches)  # the copies start as one beam
    # Enough candidates that `width` continue, even if every beam's best tokens are end tokens.
    count = width * max(2, 1 + len(prompts.ends))
    while active:
        scores = adjusted(rows.logits.log_softmax(-1), rows, options, processors)
        if options.renormalize_logits:
            scores = scores.log_softmax(-1).masked_fill(scores == -torch.inf, -torch.inf)
        draws = sources and [sources[each.prompt] for each in active]
        ranked = _candidates(scores, scores.new_tensor(totals), width, count, draws)
        places: list[int] = []
        beams, remaining = [], []
        for each, candidates in zip(active, ranked, strict=True):
            if not each.finished or candidates[0].total != -torch.inf:
                require_choice(candidates[0].total)
            if going := each.step(candidates, rows):
                beams += _in_parents_rows(going)
                places += range(each.prompt * width, (each.prompt + 1) * width)
                remaining.append(each)
        if active := remaining:
            totals, parents, tokens = map(list, zip(*beams, strict=True))
            rows.advance(parents, tokens, places)
    # With fewer hypotheses than were asked for, the last one is repeated.
    ranks = range(options.num_return_sequences)
    return [s.finished[min(rank, len(s.finished) - 1)][1] for s in searches for rank in ranks]


def _candidates(
    scores: Tensor, totals: Tensor, width: int, count: int, draws: list[np.random.Generator] | None
) -> list[list[Candidate]]:
    """Each prompt's `count` best continuations, or as many drawn without replacement."""
    vocabulary = scores.shape[1]
    joint = scores.add_(totals[:, None]).view(-1, width * vocabulary)
    count = min(count, joint.shape[1])
    if draws:
        noise = np.stack([source.gumbel(size=joint.shape[1]) for source in draws])
        drawn = (joint + torch.from_numpy(noise).to(joint)).topk(count).indices
        best, order = joint.gather(1, drawn).sort(descending=True)
        index = drawn.gather(1, order)
    else:
        best, index = joint.topk(count)
    return [
        [
            Candidate(total, group * width + i // vocabulary, i % vocabulary)
            for total, i in zip(*pair, strict=True)
        ]
        for group, pair in enumerate(zip(best.tolist(), index.tolist(), strict=True))
    ]


def _in_parents_rows(beams: list[Candidate]) -> list[Candidate]:
    """A beam's best child takes its row, whose cache then needs no copying."""
    children = {beam.parent % len(beams): beam for beam in reversed(beams)}
    others = (beam for beam in beams if children[beam.parent % len(beams)] is not beam)
    return [children.get(row) or next(others) for row in range(len(beams))]
