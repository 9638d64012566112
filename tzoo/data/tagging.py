"""Rows with a label for each word, which are read in windows where they are long."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.data.base import IGNORED, Batch, Split
from tzoo.data.frame import Frame
from tzoo.data.sentences import model_inputs, padded
from tzoo.data.tokenizer import Tokenizer


class Window(NamedTuple):
    """The tokens from `start` to `end` are read, and those from `keep_from` to `keep_to` tagged."""

    start: int
    end: int
    keep_from: int
    keep_to: int


def token_windows(count: int, room: int) -> list[Window]:
    """Windows of `room` tokens that tag each of `count` once. Their edges are context only."""
    if room < 1:
        raise TzooError("data.length: the special tokens leave no room for text. Raise it.")
    if count <= room:
        return [Window(0, count, 0, count)]
    margin = room // 4
    starts = [*range(0, count - room, room - 2 * margin), count - room]
    borders = [0, *((before + room + start) // 2 for before, start in pairwise(starts)), count]
    return [Window(s, s + room, *kept) for s, kept in zip(starts, pairwise(borders), strict=True)]


class Tokens(NamedTuple):
    """Ids, with a label on the first piece of each word and `IGNORED` elsewhere."""

    ids: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(
        cls, words: Sequence[str], classes: Sequence[int], tokenizer: Tokenizer, whole: bool
    ) -> "Tokens":
        """If `whole`, a word that the tokenizer erases is read as unknown, so its label counts."""
        ids, firsts = tokenizer.encode_words(words)
        labels = [IGNORED] * len(ids)
        following = len(ids) - len(tokenizer.frame().after) if None in firsts else 0
        for first, label in zip(firsts[::-1], classes[::-1], strict=True):
            if first is not None:
                labels[first], following = label, first
            elif whole:
                ids.insert(following, tokenizer.unknown_id or tokenizer.pad_id or 0)
                labels.insert(following, label)
        return cls(np.array(ids, np.int64), np.array(labels, np.int64))

    def cut(self, frame: Frame, length: int) -> "Tokens":
        excess = slice(length - len(frame.after), len(self.ids) - len(frame.after))
        return Tokens(np.delete(self.ids, excess), np.delete(self.labels, excess))

    def windows(self, frame: Frame, length: int) -> list["Tokens"]:
        """Splits into windows that each have the special tokens, and label only their own part."""
        if len(self.ids) <= length:
            return [self]
        found, first, last = [], len(frame.before), len(self.ids) - len(frame.after)
        for start, end, keep_from, keep_to in token_windows(last - first, length - len(frame)):
            places = np.r_[:first, first + start : first + end, last : len(self.ids)]
            kept = (places >= first + keep_from) & (places < first + keep_to)
            if (labels := np.where(kept, self.labels[places], IGNORED)).max() != IGNORED:
                found.append(Tokens(self.ids[places], labels))
        return found or [self.cut(frame, length)]


class Tagged(Split):
    """A batch has a row for each window of its examples."""

    def __init__(self, examples: Sequence[Sequence[Tokens]], pad: int) -> None:
        self.examples, self.pad = examples, pad
        self.lengths = np.array([sum(len(window.ids) for window in row) for row in examples])

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        ids, labels = zip(*(window for row in rows for window in self.examples[row]), strict=True)
        return model_inputs(ids, self.pad) | {"labels": padded(labels, IGNORED)}

    def batch_rows(self, rows: np.ndarray) -> list[int]:
        return [len(self.examples[row]) for row in rows]
