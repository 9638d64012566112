"""From examples to the splits of each form: their tokens, their lengths, and what is cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.data.base import IGNORED, LONGEST, Data, Needs
from tzoo.data.corpus import Stream, fit, tokenize, tokenizer_with_cls
from tzoo.data.frame import Frame
from tzoo.data.hashes import Hashes
from tzoo.data.labels import Placed, answer_array, label_index, label_set
from tzoo.data.notices import MOST_NAMED, cut_notices, lost_notices, unknown_notices
from tzoo.data.round_trip import lost_characters
from tzoo.data.sentences import EncodedTexts, Labelled, Pairs, PromptAnswerSplit
from tzoo.data.tagging import Tagged, Tokens
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import TokenizerType


class Example(NamedTuple):
    texts: tuple[str, ...]
    """One text, or a sentence pair. For `tags`, words joined by single spaces."""
    answer: Any
    """By form: nothing, a target text, a label, a number, or a label for each word.

    For `text`, a target makes the example a prompt with its answer.
    """
    place: str = ""
    hashes: Hashes | None = None
    """Set by a source whose texts are not as they were written, such as after a prefix."""


Examples = dict[str, list[Example]]
"""By split."""


@dataclass
class Encoder:
    """Fills `data` with the splits of `examples`."""

    data: Data
    examples: Examples
    needs: Needs
    kind: TokenizerType
    length: int | None

    def __post_init__(self) -> None:
        self.inputs = {
            name: [Stream.of(column) for column in zip(*(row.texts for row in rows), strict=True)]
            for name, rows in self.examples.items()
        }

    def add_labelled(self) -> None:
        data, tokenizer = self.data, self._classifying()
        for name, rows in self.examples.items():
            paired = len(self.inputs[name]) > 1
            texts = self._framed(name, tokenizer, tokenizer.frame(paired))
            answers = answer_array([row.answer for row in rows], data.labels)
            data.splits[name] = Labelled(texts, answers, tokenizer.pad_id or 0)
            data.token_types = 2 * paired
            texts.record(data, name, "examples")

    def add_tagged(self) -> None:
        data, needs, tokenizer = self.data, self.needs, self._classifying()
        index, frame = label_index(data.labels or ()), tokenizer.frame()
        for name, rows in self.examples.items():
            whole = [
                Tokens.of(
                    row.texts[0].split(" "),
                    [IGNORED if tag is None else index(tag) for tag in row.answer],
                    tokenizer,
                    needs.format > 1,
                )
                for row in rows
            ]
            sizes = np.array([len(row.ids) for row in whole])
            length = needs.length_for(self.length, sizes)
            if needs.format == 1:
                read, cut = [[row.cut(frame, length)] for row in whole], int((sizes > length).sum())
            else:
                read, cut = [row.windows(frame, length) for row in whole], 0
            if name == "train":
                read = [[window] for row in read for window in row]
            data.splits[name] = Tagged(read, tokenizer.pad_id or 0)
            data.reach(min(length, int(sizes.max())))
            data.count(name, tokens=sum(len(w.ids) for row in read for w in row), truncated=cut)
            data.notices += cut_notices(
                name, cut, len(rows), "examples", length, sizes.max(), needs.max_length
            )
            self._note_unknown(name, tokenizer, whole)

    def add_pairs(self, target_kind: TokenizerType | None) -> None:
        data, needs, targets = self.data, self.needs, self._targets()
        tokenizer, data.target_tokenizer = needs.tokenizer, needs.target_tokenizer
        if tokenizer is None:
            training = [targets["train"]] if "train" in targets else []
            if target_kind:
                data.target_tokenizer, training = fit(target_kind, needs, training), []
            tokenizer = fit(self.kind, needs, self.inputs.get("train", []) + training)
            tokenizer = tokenizer.reframed(None, "end")
        data.tokenizer = tokenizer
        for name, rows in self.examples.items():
            source = self._framed(name, tokenizer, tokenizer.frame())
            target = self._target(name, targets[name], data.target_tokenizer or tokenizer)
            written = [row.answer for row in rows]
            data.splits[name] = Pairs(source, target, written, tokenizer.pad_id or 0)
            source.record(data, name, "sources")
            target.record(data, name, "targets")
            self._note_lost(name, data.target_tokenizer or tokenizer, "targets")
            data.counts[f"{name}/truncated"] = int((source.truncated | target.truncated).sum())

    def add_answered(self) -> None:
        """Prompts with their answers, for a model that continues text."""
        data, needs, answers = self.data, self.needs, self._targets()
        training = [*self.inputs["train"], answers["train"]] if "train" in answers else []
        tokenizer = needs.tokenizer or fit(self.kind, needs, training).reframed("start", None)
        data.tokenizer, frame = tokenizer, replace(tokenizer.frame(), cuts_start=True)
        if (end := tokenizer.end_id) is None:
            raise TzooError("the model's tokenizer has no end token, so its answers cannot end.")
        for name in self.examples:
            prompts, replies = (
                tokenize(it, tokenizer) for it in (*self.inputs[name], answers[name])
            )
            # The end token is only predicted, so it takes no position.
            sizes = np.diff(prompts.offsets).clip(not frame) + len(frame) + np.diff(replies.offsets)
            length = needs.length_for(self.length, sizes)
            most = length if name == "train" else self._whole_length()
            split = PromptAnswerSplit(
                prompts, replies, frame, end, tokenizer.pad_id or 0, length, most
            )
            data.splits[name], lengths = split, split.lengths
            cut = int((lengths < sizes).sum())
            data.reach(min(length, int(lengths.max())))
            data.count(name, tokens=int(lengths.sum()), truncated=cut)
            data.count(name, unknown=prompts.unknown + replies.unknown)
            data.notices += [
                *cut_notices(
                    name, cut, len(sizes), "examples", length, sizes.max(), needs.max_length
                ),
                *unknown_notices(name, prompts.unknown, prompts.unknown_texts, "prompts"),
                *unknown_notices(name, replies.unknown, replies.unknown_texts, "answers"),
            ]
            self._note_lost(name, tokenizer, "answers")
            if name == "train":
                data.longest_target = int(split.answer_lengths.max())

    def _classifying(self) -> Tokenizer:
        data, needs = self.data, self.needs
        data.tokenizer = tokenizer_with_cls(self.kind, needs, self.inputs.get("train", []))
        if needs.form != "numbers":
            placed = {name: _labels(rows, needs) for name, rows in self.examples.items()}
            data.labels = label_set(placed, needs.labels)
        return data.tokenizer

    def _framed(self, name: str, tokenizer: Tokenizer, frame: Frame) -> EncodedTexts:
        texts = [tokenize(stream, tokenizer) for stream in self.inputs[name]]
        return EncodedTexts(texts, frame, self.length, self.needs)

    def _targets(self) -> dict[str, Stream]:
        return {name: Stream.of([r.answer for r in rows]) for name, rows in self.examples.items()}

    def _target(self, name: str, texts: Stream, writer: Tokenizer) -> EncodedTexts:
        if writer.end_id is None:
            raise TzooError("the model's tokenizer has no end token, so it cannot write targets.")
        length = self.length if name == "train" or self.needs.format == 1 else self._whole_length()
        target = EncodedTexts(
            [tokenize(texts, writer)], Frame(after=(writer.end_id,)), length, self.needs
        )
        if name == "train":
            self.data.longest_target = int(target.lengths.max())
        return target

    def _whole_length(self) -> int:
        """A held-out target is scored whole, as far as the model has positions."""
        return self.needs.max_length or max(self.length or 0, LONGEST)

    def _note_lost(self, name: str, writer: Tokenizer, side: str) -> None:
        written = [row.answer for row in self.examples[name]]
        if lost := set(lost_characters(writer, written)):
            count = sum(not lost.isdisjoint(text) for text in written)
            self.data.notices += lost_notices(name, count, sorted(lost), side)

    def _note_unknown(self, name: str, tokenizer: Tokenizer, encoded: Sequence[Tokens]) -> None:
        unknown = tokenizer.unknown_id
        counts = np.array([np.count_nonzero(row.ids == unknown) for row in encoded])
        rows = (self.examples[name][row] for row in np.flatnonzero(counts)[: 20 * MOST_NAMED])
        texts = [text for row in rows for text in tokenizer.unknown_in(row.texts[0])]
        self.data.count(name, unknown=int(counts.sum()))
        self.data.notices += unknown_notices(name, int(counts.sum()), texts)


def _labels(rows: list[Example], needs: Needs) -> Iterator[Placed]:
    for row in rows:
        labels = row.answer if needs.form == "tags" else [row.answer]
        yield from ((label, row.place) for label in labels if label is not None)
