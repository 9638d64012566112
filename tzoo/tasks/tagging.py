"""Tags and entities for raw text, with their places in it."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any, NamedTuple

from tzoo.data.tokenizer import Tokenizer
from tzoo.tasks import metrics

# Chinese has no spaces, so each of its characters is a word, as for BERT.
_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
_STRETCH = re.compile(rf"[{_HAN}]|[^\s{_HAN}]+")


class Word(NamedTuple):
    start: int
    end: int
    token: int | None
    """Its first piece, which carries its tag; none if the tokenizer erases the word."""


class Sentence(NamedTuple):
    text: str
    ids: list[int]
    """The token ids, without special tokens."""
    words: list[Word]


def read(tokenizer: Tokenizer, given: str | Sequence[str]) -> Sentence:
    """A raw text, or a list of words, whose places are those in the words joined by spaces."""
    if not isinstance(given, str):
        starts = accumulate((len(word) + 1 for word in given), initial=0)
        spans = [(start, start + len(word)) for start, word in zip(starts, given, strict=False)]
        return _spaced(tokenizer, " ".join(given), spans)
    if tokenizer.strips:  # fitted here, so the model has only seen words with spaces between them
        return _spaced(tokenizer, given, list(_word_spans(given)))
    return _as_written(tokenizer, given)


def entities(text: str, words: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Runs of tagged `words`. As in `transformers`, a tag without a prefix counts as `I-`."""
    tagged = [word for word in words if word["label"] is not None]
    labels = (word["label"] for word in tagged)
    tags = [it if re.fullmatch("O|[BIESLU]-.+", it) else f"I-{it}" for it in labels]
    runs = [(kind, tagged[start:end]) for kind, start, end in metrics.entities(tags)]
    return [
        {
            "text": text[run[0]["start"] : run[-1]["end"]],
            "label": kind,
            "probability": fmean(word["probability"] for word in run),
            "start": run[0]["start"],
            "end": run[-1]["end"],
        }
        for kind, run in runs
    ]


def _spaced(tokenizer: Tokenizer, text: str, spans: list[tuple[int, int]]) -> Sentence:
    """Encodes the words as training does."""
    ids, firsts = tokenizer.encode_words([text[start:end] for start, end in spans])
    frame = tokenizer.frame()
    before = len(frame.before)
    tokens = [None if first is None else first - before for first in firsts]
    words = [Word(*span, token) for span, token in zip(spans, tokens, strict=True)]
    return Sentence(text, ids[before : len(ids) - len(frame.after)], words)


def _as_written(tokenizer: Tokenizer, text: str) -> Sentence:
    """Encodes the text itself, and joins its pieces into words."""
    encoding, words = tokenizer.encoding(text), list[Word]()
    # WordPiece marks where its words go on. Other pieces may end only at a space.
    knows_words = getattr(tokenizer.backend.model, "continuing_subword_prefix", None)
    starts, last = [start for start, _ in _word_spans(text)], None
    ids, lone_space = encoding.ids, tokenizer.id_of("▁")  # each read of `ids` makes a new list
    for token, ((start, end), own) in enumerate(
        zip(encoding.offsets, encoding.word_ids, strict=True)
    ):
        start = end - len(text[start:end].lstrip())
        # SentencePiece gives a lone "▁" the offsets of the next word's first letter.
        if start == end or ids[token] == lone_space:
            continue
        first, final = (own if knows_words else bisect_right(starts, at) for at in (start, end - 1))
        if words and first == last:
            words[-1] = words[-1]._replace(end=end)
        else:
            words.append(Word(start, end, token))
        last = final
    return Sentence(text, ids, words)


def _word_spans(text: str) -> Iterator[tuple[int, int]]:
    """Splits at spaces, and makes each leading or trailing punctuation mark a word of its own."""
    for stretch in _STRETCH.finditer(text):
        start, end = inner_start, inner_end = stretch.span()
        while inner_start < end and _is_mark(text[inner_start]):
            inner_start += 1
        while inner_end > inner_start and _is_mark(text[inner_end - 1]):
            inner_end -= 1
        yield from ((at, at + 1) for at in range(start, inner_start))
        if inner_start < inner_end:
            yield inner_start, inner_end
        yield from ((at, at + 1) for at in range(inner_end, end))


def _is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] == "P" or character in "<>$+=|~`^"
