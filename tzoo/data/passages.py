"""A question with its passage, in overlapping windows where the passage is long."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import regex
import torch

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.data.base import Batch, Data, Needs, Split
from tzoo.data.corpus import Stream, tokenizer_with_cls
from tzoo.data.encoding import Example, Examples
from tzoo.data.notices import MOST_NAMED, unknown_notices
from tzoo.data.scripts import UNSPACED_LETTER
from tzoo.data.sentences import model_inputs
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import TokenizerType

WINDOW = 384
"""The tokens in a window unless a run says otherwise, as in BERT's recipe for SQuAD."""
_OVERLAP = 128
_SEVERAL_WORDS = regex.compile(rf"\S\s+\S|{UNSPACED_LETTER}")


@dataclass(frozen=True, eq=False)
class Passage:
    text: str
    ids: np.ndarray
    offsets: np.ndarray
    """(tokens, 2): each token's first character and its end."""
    words: np.ndarray
    """The number of each token's word, as the tokenizer divides the text."""

    @classmethod
    def of(cls, text: str, tokenizer: Tokenizer) -> Self:
        found = tokenizer.encoding(text)
        ids, offsets, words = (
            np.array(each, np.int32) for each in (found.ids, found.offsets, found.word_ids)
        )
        return cls(text, ids, offsets.reshape(-1, 2), words)

    def tokens(self, start: int, end: int) -> tuple[int, int] | None:
        """The first and the last token of these characters, unless the tokenizer erased them."""
        first = int(self.offsets[:, 1].searchsorted(start, "right"))
        last = int(self.offsets[:, 0].searchsorted(end)) - 1
        return (first, last) if first <= last else None

    def word(self, token: int, within: range) -> tuple[int, int]:
        """The characters of a token's word, as far as the tokens `within` a window hold it."""
        first, end = self.words.searchsorted([self.words[token], self.words[token] + 1])
        first, end = max(first, within.start), min(end, within.stop)
        start, end = self.offsets[first, 0], self.offsets[end - 1, 1]
        # To a tokenizer of characters, or in Chinese, a whole clause may be one word.
        if _SEVERAL_WORDS.search(self.text, int(start), int(end)):
            start, end = self.offsets[token]
        return int(start), int(end)


class Window(NamedTuple):
    question: np.ndarray
    passage: Passage
    tokens: range
    """Those of the passage that it holds."""
    answer: tuple[int, int] | None = None
    """The answer's first and last token in the passage, if the window holds all of it."""


class Reader:
    """Cuts questions and passages into a model's inputs. Each passage is tokenized once."""

    def __init__(self, tokenizer: Tokenizer, length: int, overlap: int | None) -> None:
        self.tokenizer, self.frame = tokenizer, tokenizer.frame(paired=True)
        self.room = length - len(self.frame)
        if self.room < 2:
            raise TzooError(f"data.length: special tokens alone take {len(self.frame)}. Raise it.")
        if overlap and 2 * overlap > length:
            raise TzooError(
                f"task.overlap: {overlap} is more than half of a window of {length} tokens. "
                "Lower it, or raise data.length."
            )
        self.overlap = min(_OVERLAP, length // 3) if overlap is None else overlap
        self.passages: dict[str, Passage] = {}

    def windows(self, question: str, text: str) -> tuple[list[Window], bool]:
        """Also says whether the question was cut, which leaves half a window to a long passage."""
        if (passage := self.passages.get(text)) is None:
            passage = self.passages[text] = Passage.of(text, self.tokenizer)
        whole, count = self.tokenizer.encode(question, framed=False), len(passage.ids)
        asked = np.array(whole[: max(self.room // 2, self.room - count)], np.int32)
        room = self.room - len(asked)
        step = max(room - self.overlap, room // 4, 1)
        starts = range(0, max(count - room, 0) + step, step)
        windows = [Window(asked, passage, range(at, min(at + room, count))) for at in starts]
        return windows, len(asked) < len(whole)

    def size(self, window: Window) -> int:
        return len(self.frame) + len(window.question) + len(window.tokens)

    def opening(self, window: Window) -> int:
        """The place in a window's row where its passage begins."""
        return len(self.frame.before) + len(window.question) + len(self.frame.between)

    def batch(self, windows: Sequence[Window]) -> Batch:
        frame, rows, labels = self.frame, [], []
        for window in windows:
            read = window.passage.ids[window.tokens.start : window.tokens.stop]
            parts = frame.before, window.question, frame.between, read, frame.after
            rows.append(np.concatenate(parts, dtype=np.int64, casting="unsafe"))
            shift = self.opening(window) - window.tokens.start
            labels.append([token + shift for token in window.answer] if window.answer else [0, 0])
        batch = model_inputs(rows, self.tokenizer.pad_id or 0)
        real = batch["attention_mask"]
        places = torch.arange(real.shape[1])
        opening = torch.tensor([[self.opening(window)] for window in windows])
        held = (places >= opening) & (places < real.sum(1, keepdim=True) - len(frame.after))
        return batch | {
            "token_type_ids": ((places >= opening) & real) * frame.second_type,
            "candidates": held | (places == 0),
            "labels": torch.tensor(labels),
        }


class Questions(Split):
    """A batch has a row for each window of its examples. In training each window is an example."""

    def __init__(self, reader: Reader, examples: list[list[Window]], rows: list[Example]) -> None:
        self.reader, self.examples, self.rows = reader, examples, rows
        self.lengths: np.ndarray = np.array(
            [sum(map(reader.size, windows)) for windows in examples]
        )
        numbers: dict[Passage, int] = {}
        self.groups = [numbers.setdefault(each[0].passage, len(numbers)) for each in examples]
        """The number of each example's passage."""

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        return self.reader.batch([window for row in rows for window in self.examples[row]])

    def batch_rows(self, rows: np.ndarray) -> list[int]:
        return [len(self.examples[row]) for row in rows]


def add_questions(
    data: Data, examples: Examples, needs: Needs, kind: TokenizerType, length: int | None
) -> None:
    """Fills `data` with the splits of `examples`, whose answers are `Gold`."""
    texts = list(dict.fromkeys(text for row in examples.get("train", ()) for text in row.texts))
    data.tokenizer = tokenizer_with_cls(kind, needs, [Stream.of(texts)] if texts else [])
    data.length, data.length_is_free, data.token_types = needs.length(length, WINDOW), False, 2
    reader = Reader(data.tokenizer, data.length, needs.overlap)
    for name, rows in examples.items():
        read, cut = zip(*(_marked(reader, row) for row in rows), strict=True)
        golds = [row.answer.texts for row in rows]
        lost = [bool(golds[n]) and not any(w.answer for w in it) for n, it in enumerate(read)]
        data.notices += _lost_notices(name, [r for r, it in zip(rows, lost, strict=True) if it])
        if name == "train":
            kept = [(w, rows[n]) for n, it in enumerate(read) if not lost[n] for w in it]
            if not (answers := [window.answer for window, _ in kept if window.answer]):
                raise TzooError("data.length: no training answer fits in a window. Raise it.")
            data.longest_target = max(last - first + 1 for first, last in answers)
            split = Questions(reader, [[window] for window, _ in kept], [it for _, it in kept])
        else:
            split = Questions(reader, list(read), rows)
        data.splits[name] = split
        data.count(name, windows=sum(map(len, split.examples)), unanswerable=golds.count(()))
        data.count(name, tokens=int(np.sum(split.lengths)), truncated=sum(cut))
        if any(cut):
            text = f"{sum(cut):,} of its questions are cut to half a window. Raise data.length."
            data.notices.append(Notice("cut", name, text))
        _note_unknown(data, name, rows, [windows[0] for windows in read])


def _marked(reader: Reader, row: Example) -> tuple[list[Window], bool]:
    windows, cut = reader.windows(*row.texts)
    if answer := row.answer.span and windows[0].passage.tokens(*row.answer.span):
        holds = (answer[0] in window.tokens and answer[1] in window.tokens for window in windows)
        windows = [w._replace(answer=answer) if next(holds) else w for w in windows]
    return windows, cut


def _lost_notices(split: str, rows: list[Example]) -> list[Notice]:
    effect = "They are left out" if split == "train" else "They are scored, but cannot be found"
    causes = {
        "are not in their passage": ("Correct them", [r for r in rows if not r.answer.span]),
        "lie in no window whole": ("Raise task.overlap", [r for r in rows if r.answer.span]),
    }
    text = "{:,} of its answers {}, such as that of {}. {}. {}."
    return [
        Notice("cut", split, text.format(len(found), cause, found[0].place, effect, fix))
        for cause, (fix, found) in causes.items()
        if found
    ]


def _note_unknown(data: Data, split: str, rows: list[Example], windows: list[Window]) -> None:
    tokenizer = data.tokenizer
    assert tokenizer
    encoded = {row.texts[0]: window.question for row, window in zip(rows, windows, strict=True)}
    encoded |= {window.passage.text: window.passage.ids for window in windows}
    counts = {text: np.count_nonzero(ids == tokenizer.unknown_id) for text, ids in encoded.items()}
    faulty = [text for text, count in counts.items() if count][: 20 * MOST_NAMED]
    data.count(split, unknown=(total := int(sum(counts.values()))))
    data.notices += unknown_notices(
        split, total, (s for t in faulty for s in tokenizer.unknown_in(t))
    )
