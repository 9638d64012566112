"""Rows of a fixed length, cut from running text or from packed documents."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from tzoo.core.errors import TzooError
from tzoo.data.base import OWN_SEED_BITS, Batch, Data, Needs, Split
from tzoo.data.corpus import Corpus, Stream, fit, tokenize
from tzoo.data.frame import Frame
from tzoo.data.notices import unknown_notices
from tzoo.data.survey import by_content
from tzoo.data.tokenizer_types import TokenizerType

_SURELY_FITS = 2**16  # tokens in a window that any text may be padded to


class Windows(Split):
    """Windows of `span` tokens that begin `stride` apart, each inside `frame`.

    For training they all move by an amount that changes with the epoch. For evaluation they stay,
    the last is padded, and a token that an earlier window held is not scored again.
    """

    def __init__(
        self, corpus: Corpus, span: int, stride: int, frame: Frame, pad: int, training: bool
    ) -> None:
        self.corpus, self.span, self.stride = corpus, span, stride
        self.frame, self.pad, self.training = frame, pad, training
        self.width, self.overlaps = span + len(frame), span > stride

    def __len__(self) -> int:
        return 1 + max(0, -((self.span - len(self.corpus.ids)) // self.stride))

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        total, starts = len(self.corpus.ids), np.asarray(rows) * self.stride
        if self.training:
            shift = (np.asarray(seeds) >> OWN_SEED_BITS).astype(np.int64) % self.stride
            starts = (starts + shift - self.stride // 2).clip(0, max(0, total - self.span))
        places = starts[:, None] + np.arange(self.span)
        real = places < total
        ids = self.corpus.ids[places.clip(max=total - 1)].astype(np.int64)
        batch = {"input_ids": np.where(real, ids, self.pad)}
        if len(self.corpus.offsets) > 2:
            documents = self.corpus.offsets.searchsorted(places, "right")
            batch["segment_ids"] = (documents - documents[:, :1] + 1) * real
        # Nothing predicts the first token of a row, so an overlap of one needs no mask.
        if (
            not self.training
            and self.span - self.stride + len(self.frame.before) * self.overlaps > 1
        ):
            new = np.arange(self.span) >= self.span - self.stride
            scored = (new | (starts[:, None] == 0)) & real
            batch["scored"] = np.pad(
                scored, [(0, 0), (len(self.frame.before), len(self.frame.after))]
            )
        if self.frame:
            batch["input_ids"], real = self._framed(batch["input_ids"], real.sum(1))
        if not real.all():
            batch["attention_mask"] = real
        return {key: torch.from_numpy(value) for key, value in batch.items()}

    def _framed(self, ids: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        before, after = self.frame.before, self.frame.after
        ids = np.pad(ids, [(0, 0), (len(before), len(after))], constant_values=self.pad)
        ids[:, : len(before)] = before
        ends = len(before) + counts[:, None]
        np.put_along_axis(ids, ends + np.arange(len(after)), np.array(after, np.int64), 1)
        return ids, np.arange(ids.shape[1]) < ends + len(after)


def prepare_windows(
    streams: Mapping[str, Stream],
    needs: Needs,
    kind: TokenizerType,
    length: int | None,
    stride: int | None = None,
) -> Data:
    """Data in the form `text`. Documents are packed."""
    length = needs.length(length)
    if stride and (not needs.shifted or stride > length):
        raise TzooError(
            f"data.stride: applies only to causal_lm, and up to the length, {length}. Remove it."
        )
    if stride and needs.format > 1 and streams.keys() == {"train"}:
        raise TzooError(
            "data.stride: would have no effect here, as nothing is held out. Remove it."
        )
    documents = next(iter(streams.values())).documents
    tokenizer = needs.tokenizer
    if tokenizer is None:
        tokenizer = fit(kind, needs, [streams["train"]] if "train" in streams else [])
        if needs.summarized:
            tokenizer = tokenizer.reframed("cls", "sep")
        elif documents and needs.shifted:
            tokenizer = tokenizer.reframed("start", None)
    inner, outer = Frame(), tokenizer.frame() if needs.summarized else Frame()
    if documents:
        own = tokenizer.frame()
        ending = () if tokenizer.end_id is None else (tokenizer.end_id,)
        inner, outer = replace(own, after=own.after or ending), Frame()
    elif needs.shifted and needs.format > 1:
        # As in generation, every row begins with the start token if the tokenizer puts one first.
        outer = Frame(tokenizer.frame().before)
    if (step := length - len(outer)) < 1:
        raise TzooError(f"data.length: special tokens alone take {len(outer)}. Raise it.")
    data = Data({}, {}, length, tokenizer)
    for name, given in streams.items():
        stream, texts = by_content(given)
        corpus = tokenize(stream, tokenizer, inner)
        if len(corpus.ids) < 2:
            raise TzooError(f"data.{name}: holds fewer than two tokens. Give it more text.")
        # After a start token all of a window's tokens are predicted, so the next does not overlap.
        whole = step + (needs.shifted and bool(outer))
        apart = whole if name == "train" else min(stride or whole, whole)
        span = step + needs.shifted + (0 if name == "train" else needs.memory)
        data.splits[name] = Windows(
            corpus, span, apart, outer, tokenizer.pad_id or 0, name == "train"
        )
        data.fingerprints[name] = stream.key
        data.count(
            name, characters=stream.characters or 0, **({"documents": texts} if documents else {})
        )
        data.count(name, tokens=len(corpus.ids), unknown=corpus.unknown)
        data.notices += unknown_notices(name, corpus.unknown, corpus.unknown_texts)
    most = max(data.counts[f"{name}/tokens"] for name in streams)
    if length > max(_SURELY_FITS, 2 * most):
        raise TzooError(f"data.length: is {length:,}, but the text has {most:,} tokens. Lower it.")
    return data
