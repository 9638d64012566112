"""Splits whose examples are texts of different lengths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.data.base import IGNORED, Batch, Data, Needs, Split
from tzoo.data.corpus import Corpus
from tzoo.data.frame import Frame
from tzoo.data.notices import cut_notices, unknown_notices


def padded(rows: Sequence[Sequence[int] | np.ndarray], fill: int) -> Tensor:
    table = np.full((len(rows), max(1, max(map(len, rows), default=0))), fill, np.int64)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return torch.from_numpy(table)


def model_inputs(rows: Sequence[Sequence[int] | np.ndarray], pad: int) -> Batch:
    ids, lengths = padded(rows, pad), torch.tensor([len(row) for row in rows])
    return {"input_ids": ids, "attention_mask": torch.arange(ids.shape[1]) < lengths[:, None]}


class EncodedTexts:
    """Each example's one or two texts, with special tokens, cut to `length` longest first."""

    def __init__(
        self, texts: Sequence[Corpus], frame: Frame, length: int | None, needs: Needs
    ) -> None:
        self.texts, self.frame, self.limit = texts, frame, needs.max_length
        first = np.diff(texts[0].offsets)
        second = np.diff(texts[1].offsets) if len(texts) > 1 else np.zeros_like(first)
        self.whole = first + second + len(frame)
        self.length = needs.length_for(length, self.whole)
        if (room := self.length - len(frame)) < len(texts):
            raise TzooError(f"data.length: special tokens alone take {len(frame)}. Raise it.")
        self.first, self.second = frame.shares(first, second, self.length)
        if needs.format == 1:  # an odd last token went to the first text
            self.first = np.minimum(first, np.maximum(room - second, room - room // 2))
            self.second = np.minimum(second, room - self.first)
        self.lengths = self.first + self.second + len(frame)
        self.truncated = self.lengths < self.whole

    def record(self, data: Data, split: str, what: str) -> None:
        """Counts its tokens in `data`, with notices of what is cut or unknown."""
        cut, unknown = int(self.truncated.sum()), sum(corpus.unknown for corpus in self.texts)
        data.reach(int(self.lengths.max()))
        data.count(split, tokens=int(self.lengths.sum()), truncated=cut, unknown=unknown)
        named = (text for corpus in self.texts for text in corpus.unknown_texts)
        total, longest = len(self.whole), int(self.whole.max())
        data.notices += cut_notices(split, cut, total, what, self.length, longest, self.limit)
        data.notices += unknown_notices(split, unknown, named, what)

    def __getitem__(self, row: int) -> np.ndarray:
        first = self.frame.kept(self.texts[0][row], self.first[row])
        second = self.frame.kept(self.texts[-1][row], self.second[row])
        parts: list[Any] = [self.frame.before, first, self.frame.between, second, self.frame.after]
        return np.concatenate(parts, dtype=np.int64, casting="unsafe")

    def batch(self, rows: np.ndarray, pad: int) -> Batch:
        batch = model_inputs([self[row] for row in rows], pad)
        if len(self.texts) > 1:
            mask = batch["attention_mask"]
            border = self.first[rows, None] + len(self.frame.before) + len(self.frame.between)
            later = torch.arange(mask.shape[1]) >= torch.from_numpy(border)
            batch["token_type_ids"] = (later & mask) * self.frame.second_type
        return batch


class Labelled(Split):
    """Texts with a class or a number each."""

    def __init__(self, inputs: EncodedTexts, labels: np.ndarray, pad: int) -> None:
        self.inputs, self.labels, self.pad, self.lengths = inputs, labels, pad, inputs.lengths

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        return self.inputs.batch(rows, self.pad) | {"labels": torch.from_numpy(self.labels[rows])}


class Pairs(Split):
    """Sources with their targets."""

    def __init__(
        self, sources: EncodedTexts, targets: EncodedTexts, written: list[str], pad: int
    ) -> None:
        self.sources, self.targets, self.written, self.pad = sources, targets, written, pad
        self.lengths = np.maximum(sources.lengths, targets.lengths)
        self.sharing: dict[int, list[int]] = {}
        """For each row whose source has several references, all rows of that source."""

    def __len__(self) -> int:
        return len(self.written)

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        targets = padded([self.targets[row] for row in rows], IGNORED)
        return self.sources.batch(rows, self.pad) | {"target_ids": targets}

    def references(self, rows: np.ndarray) -> list[str]:
        return [self.written[row] for row in rows]

    def alike(self, rows: np.ndarray) -> list[list[int]]:
        return [self.sharing.get(row, [row]) for row in rows.tolist()]


class PromptAnswerSplit(Split):
    """Prompts with special tokens, each followed by its answer and end token, which are scored.

    A prompt is cut from the left to fit `length`. An answer is cut only if the row exceeds `most`
    tokens, and then has no end token.
    """

    lengths: np.ndarray

    def __init__(
        self,
        prompts: Corpus,
        answers: Corpus,
        frame: Frame,
        end: int,
        pad: int,
        length: int,
        most: int,
    ) -> None:
        if length <= len(frame):
            raise TzooError(f"data.length: special tokens alone take {len(frame)}. Raise it.")
        self.prompts, self.answers, self.frame = prompts, answers, frame
        self.end, self.pad = end, pad
        prompt, answer = np.diff(prompts.offsets), np.diff(answers.offsets)
        room = length - len(frame)
        # A long answer leaves its prompt half of the room.
        self.prompt_lengths = np.minimum(prompt, np.maximum(room - answer, room - room // 2))
        opening = (self.prompt_lengths + len(frame)).clip(1)
        self.answer_lengths = np.minimum(answer + 1, most + 1 - opening)
        self.lengths = opening + self.answer_lengths - 1

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        batch = model_inputs([self._ids(row) for row in rows], self.pad)
        real = batch["attention_mask"]
        opening = torch.from_numpy(self.lengths[rows] + 1 - self.answer_lengths[rows])
        return batch | {"scored": real & (torch.arange(real.shape[1]) >= opening[:, None])}

    def _ids(self, row: int) -> list[int]:
        prompt = self.frame.kept(self.prompts[row], self.prompt_lengths[row]).tolist()
        # The first token is never predicted, so an empty prompt needs one.
        opening = [*self.frame.before, *prompt, *self.frame.after] or [self.end]
        return opening + [*self.answers[row].tolist(), self.end][: self.answer_lengths[row]]
