"""How likely a decoder finds given continuations. Text that they share is read only once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tzoo.blocks.cache import Cache
from tzoo.data.base import IGNORED
from tzoo.decoding.generate import Decoding
from tzoo.decoding.rows import may_misuse_cache
from tzoo.models.base import Model
from tzoo.ops.hardware import keeping_freed_memory
from tzoo.ops.host import upload

# What one batch reads. A CPU gains nothing from more, and loses by the mask that padding needs.
_CPU_TOKENS, _GPU_TOKENS = 2**10, 2**13
_HELD_PER_READ = 4  # with the cache and the padding, a batch holds at most this many times as much
_WORTH_SHARING = 4  # for fewer tokens, another call and a copy of the cache cost more
_MOST_SHARERS = 16

Ids = tuple[int, ...]


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """Each token of the continuation is the likeliest one."""


class _Piece(NamedTuple):
    """A continuation, or as much of one as the model reads at once."""

    pair: int
    context: Ids
    scored: Ids


class _Group(NamedTuple):
    """Pieces whose first `shared` tokens are the same, and are read once."""

    pieces: list[_Piece]
    shared: int
    longest: int


def likelihoods(
    model: Model,
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]],
    length: int,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Likelihood]:
    """Scores each (context, continuation), reading the last `length` tokens of the two.

    No context may be empty. `advance` is told the number of tokens that each batch has scored.
    """
    pieces = [it for index, pair in enumerate(pairs) for it in _pieces(index, *pair, length)]
    totals, greedy = [0.0] * len(pairs), [True] * len(pairs)
    with Decoding(model).running(), keeping_freed_memory():
        reader = _Reader(model, pieces)
        for batch in reader.batches():
            read = [piece for group in batch for piece in group.pieces]
            for piece, (loss, misses) in zip(read, reader.read(batch).tolist(), strict=True):
                totals[piece.pair] -= loss
                greedy[piece.pair] &= not misses
            advance(sum(len(piece.scored) for piece in read))
    return [Likelihood(*each) for each in zip(totals, greedy, strict=True)]


def _pieces(
    pair: int, context: Sequence[int], continuation: Sequence[int], length: int
) -> Iterator[_Piece]:
    """A continuation that is too long takes several windows, each as full as it can be."""
    text = (*context, *continuation)
    for start in range(len(context), len(text), length):
        end = min(start + length, len(text))
        yield _Piece(pair, text[max(end - length - 1, 0) : start], text[start:end])


class _Reader:
    """Reads the start of all contexts once, then each context once, then each continuation."""

    def __init__(self, model: Model, pieces: list[_Piece]) -> None:
        self.model, self.pieces = model, pieces
        self.device = next(model.parameters()).device
        # A prefix that is read in both directions depends on all of its context.
        self.bidirectional = model.options.prefix_length is not None
        self.shares = not (self.bidirectional or may_misuse_cache(model))
        self.trunk: Cache | None = None
        contexts = {piece.context[:-1] for piece in pieces} if self.shares else set()
        common: Any = commonprefix([*contexts]) if len(contexts) > 1 else ()  # noqa: RUF071
        if len(common) >= _WORTH_SHARING:
            self.trunk = Cache()
            self._remember([common], self.trunk)
        self.start = self.trunk.length if self.trunk else 0

    def batches(self) -> Iterator[list[_Group]]:
        """Of like lengths, the longest first, so that a lack of memory shows at once."""
        budget = _CPU_TOKENS if self.device.type == "cpu" else _GPU_TOKENS
        batch: list[_Group] = []
        rows = longest = read = 0
        for group in sorted(self._groups(), key=lambda it: (-it.shared, -it.longest)):
            new = group.shared - self.start + len(group.pieces) * (group.longest - group.shared)
            held = (rows + len(group.pieces)) * max(longest, group.longest)
            full = read + new > budget or held > budget * _HELD_PER_READ
            if batch and (full or batch[0].shared > group.shared == self.start):
                yield batch
                batch, rows, longest, read = [], 0, 0, 0
            batch.append(group)
            rows, longest, read = rows + len(group.pieces), max(longest, group.longest), read + new
        if batch:
            yield batch

    def read(self, batch: list[_Group]) -> Tensor:
        """Each piece's summed loss, and how many of its tokens were not the likeliest."""
        cache, rows = self.trunk, [0] * sum(len(group.pieces) for group in batch)
        if batch[0].shared > self.start:
            contexts = [it.pieces[0].context[self.start : it.shared] for it in batch]
            cache = self._forked(cache, [0] * len(batch), contexts) or Cache()
            self._remember(contexts, cache)
            rows = [row for row, group in enumerate(batch) for _ in group.pieces]
        unread = [(it.context[each.shared :], it.scored) for each in batch for it in each.pieces]
        texts = [context + scored[:-1] for context, scored in unread]
        targets = [(IGNORED,) * (len(context) - 1) + scored for context, scored in unread]
        inputs = self._inputs(texts, targets)
        if self.bidirectional:
            inputs["prefix_lengths"] = self._tensor([len(context) for context, _ in unread])
        losses, predictions = self.model.score(**inputs, cache=self._forked(cache, rows, texts))
        return torch.stack([losses.sum(1), (predictions != inputs["targets"]).sum(1)], 1)

    def _groups(self) -> Iterator[_Group]:
        by_context = defaultdict(list)
        for piece in sorted(self.pieces, key=lambda it: len(it.scored)):
            by_context[piece.context].append(piece)
        for context, pieces in by_context.items():
            shared = len(context) - 1  # the last token predicts, so each continuation reads it
            repays = self.shares and len(pieces) > 1 and shared - self.start >= _WORTH_SHARING
            size = _MOST_SHARERS if repays else 1
            for some in (pieces[first : first + size] for first in range(0, len(pieces), size)):
                yield _Group(some, shared if repays else self.start, shared + len(some[-1].scored))

    def _remember(self, texts: list[Ids], cache: Cache) -> None:
        # With one target, no other token gets logits or the end of the last layer.
        self.model.score(**self._inputs(texts, [(0,), *[()] * (len(texts) - 1)]), cache=cache)

    def _forked(self, cache: Cache | None, rows: list[int], texts: list[Ids]) -> Cache | None:
        return cache and cache.fork(self._tensor(rows), max(map(len, texts)))

    def _inputs(self, texts: list[Ids], targets: list[Ids]) -> dict[str, Any]:
        width = max(map(len, texts))

        def padded(rows: list[Ids], value: int) -> Tensor:
            return self._tensor([row + (value,) * (width - len(row)) for row in rows])

        mask = padded([(1,) * len(text) for text in texts], 0)
        ids, wanted = padded(texts, 0), padded(targets, IGNORED)
        return {"input_ids": ids, "attention_mask": mask, "targets": wanted}

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return upload(torch.tensor(values, device="cpu"), self.device)
