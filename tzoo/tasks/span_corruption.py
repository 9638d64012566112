"""T5's objective."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch.nn.utils.rnn import pad_sequence

from tzoo.core.errors import TzooError
from tzoo.data.base import IGNORED, Batch, Data, Needs, Split
from tzoo.models.base import Family
from tzoo.tasks.base import Metrics, default_metrics
from tzoo.tasks.seq2seq import TeacherForcing
from tzoo.tasks.token_prediction import noise_seeds, real_tokens


def sentinel(index: int) -> str:
    return f"<extra_id_{index}>"


class SpanCorruption(TeacherForcing):
    """Write out the spans that sentinels replaced (Raffel et al., 2020).

    As in T5, the documents that share a row are read as one text.
    """

    rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """The share of each row's tokens that are removed; at least one is."""
    span_length: Annotated[float, Field(ge=1)] = 3.0
    """The mean length of a removed span."""
    sentinels: PositiveInt = 100
    """The sentinel tokens in the vocabulary, and so the most spans in a row."""
    metrics: Metrics = default_metrics("loss", "perplexity", "accuracy")
    """What evaluation reports; the first is the main one."""

    def needs(self, model: Family) -> Needs:
        tokens = tuple(map(sentinel, range(self.sentinels)))
        return Needs("text", special_tokens=tokens, max_length=model.length_limit)

    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: Family
    ) -> Batch:
        text = split.batch(rows, seeds)
        sentinels, end = self._markers(data)
        noise = noise_seeds(data, split, rows, seeds)
        sources, targets = [], []
        for ids, real, seed in zip(text["input_ids"], real_tokens(text), noise, strict=True):
            tokens = ids[real].tolist()
            source, target = self._corrupt(tokens, sentinels, np.random.default_rng(seed))
            sources.append(torch.tensor([*source, end]))
            targets.append(torch.tensor([*target, end]))
        padded = pad_sequence(sources, batch_first=True, padding_value=IGNORED)
        return {
            "input_ids": padded.clamp(min=0),
            "attention_mask": padded != IGNORED,
            "targets": pad_sequence(targets, batch_first=True, padding_value=IGNORED),
        }

    def _sizes(self, length: int) -> tuple[int, int]:
        """How many of `length` tokens are removed, and in how many spans."""
        removed = max(min(round(length * self.rate), length - 1), 1)
        return removed, max(min(round(removed / self.span_length), length - removed), 1)

    def _markers(self, data: Data) -> tuple[list[int], int]:
        assert data.tokenizer and data.length
        spans = self._sizes(data.length)[1]
        if spans > self.sentinels:
            raise TzooError(
                f"task.sentinels: rows of {data.length} tokens have {spans} spans, but there are "
                f"{self.sentinels} sentinels. Raise it or task.span_length, or lower data.length."
            )
        ids = [data.tokenizer.id_of(sentinel(index)) for index in range(spans)]
        known = [id_ for id_ in ids if id_ is not None]
        if len(known) < spans or data.tokenizer.end_id is None:
            raise TzooError(
                f"span_corruption needs a tokenizer with an end token and {sentinel(0)} to "
                f"{sentinel(spans - 1)}. Use T5's, or a new one such as bpe."
            )
        return known, data.tokenizer.end_id

    def _corrupt(
        self, tokens: list[int], sentinels: list[int], rng: np.random.Generator
    ) -> tuple[list[int], list[int]]:
        removed, spans = self._sizes(len(tokens))
        gaps = _partition(removed, spans, rng)
        # Text stays between any two gaps, but may be empty before the first and after the last.
        kept = _partition(len(tokens) - removed + 2, spans + 1, rng)
        kept[0] -= 1
        source: list[int] = []
        target: list[int] = []
        at = 0
        for marker, keep, gap in zip(sentinels, kept, gaps, strict=False):
            source += [*tokens[at : at + keep], marker]
            target += [marker, *tokens[at + keep : at + keep + gap]]
            at += keep + gap
        return source + tokens[at:], target


def _partition(total: int, parts: int, rng: np.random.Generator) -> list[int]:
    """Positive numbers that add up to `total`, each such list as likely as any other."""
    cuts = np.sort(rng.choice(total - 1, parts - 1, replace=False)) + 1
    return np.diff(cuts, prepend=0, append=total).astype(int).tolist()
