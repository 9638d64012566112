"""ROUGE (Lin, 2004), with the values that the rouge-score package gives on Latin script.

That package drops all other scripts, and torchmetrics' ROUGE downloads data when it runs.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import ClassVar, Literal

import regex
from pydantic import field_validator

from tzoo.data.scripts import UNSPACED_LETTER
from tzoo.tasks.base import Record
from tzoo.tasks.metrics import BestMatch

_SPACED_LETTER = rf"(?!{UNSPACED_LETTER})[\p{{L}}\p{{N}}]\p{{M}}*"
_WORDS = {
    "auto": rf"[a-z0-9]+|{UNSPACED_LETTER}|(?:(?![\p{{Latin}}\p{{Common}}]){_SPACED_LETTER})+",
    "unicode": rf"{UNSPACED_LETTER}|(?:{_SPACED_LETTER})+",
    "ascii": "[a-z0-9]+",
}
_SENTENCE_END = r"\n|(?<=[.!?।؟]['\"”’)]*)\s|(?<=[。！？])"
_LONGEST_UNSTEMMED = 3


class Rouge(BestMatch):
    tokenize: Literal["auto", "unicode", "ascii"] = "auto"
    """What a word is. `ascii` keeps a-z and 0-9, as rouge-score does. `auto` adds the words of
    other scripts, and each letter of those without spaces. `unicode` also keeps accents."""
    stem: bool = False
    """Applies Porter's English stemmer, as most papers do. It needs the `stemming` extra."""

    @field_validator("stem")
    @classmethod
    def _stemmer_is_installed(cls, stem: bool) -> bool:
        if stem and not find_spec("nltk"):
            raise ValueError("it needs nltk. Run: pip install 'tzoo[stemming]'")
        return stem

    @abstractmethod
    def overlap(self, hypothesis: str, reference: str) -> tuple[int, int]:
        """How many units the texts share, and how many they have in all."""

    def score(self, hypothesis: str, reference: str) -> float:
        shared, total = self.overlap(hypothesis, reference)
        return 2 * shared / max(total, 1)

    def words(self, text: str) -> list[str]:
        words = regex.findall(_WORDS[self.tokenize], text.lower())
        return [*map(_stemmer(), words)] if self.stem else words

    def signature(self, records: Sequence[Record]) -> str:
        return "|".join(f"{key}:{value}".lower() for key, value in self.dump().items())


class Rouge1(Rouge):
    """F1 of the words that a text shares with its reference, from 0 to 1."""

    n: ClassVar[int] = 1

    def overlap(self, hypothesis: str, reference: str) -> tuple[int, int]:
        ours, theirs = (
            Counter(zip(*(words[start:] for start in range(self.n)), strict=False))
            for words in map(self.words, (hypothesis, reference))
        )
        return (ours & theirs).total(), ours.total() + theirs.total()


class Rouge2(Rouge1):
    """F1 of the pairs of neighbouring words that a text shares with its reference, from 0 to 1."""

    n: ClassVar[int] = 2


class RougeL(Rouge):
    """F1 of the longest common subsequence of words, from 0 to 1."""

    def overlap(self, hypothesis: str, reference: str) -> tuple[int, int]:
        ours, theirs = self.words(hypothesis), self.words(reference)
        return _lcs_columns(theirs, ours)[-1].bit_count(), len(ours) + len(theirs)


class RougeLsum(Rouge):
    """F1 of the longest common subsequences between all pairs of sentences, from 0 to 1."""

    split_sentences: bool = False
    """Sentences also end at . ! and ?, and not only at line ends, which T5 cannot write."""

    def overlap(self, hypothesis: str, reference: str) -> tuple[int, int]:
        end = _SENTENCE_END if self.split_sentences else "\n"
        ours, theirs = ([*map(self.words, regex.split(end, it))] for it in (hypothesis, reference))
        matched = Counter(
            sentence[place]
            for sentence in theirs
            for place in {place for own in ours for place in _lcs_places(sentence, own)}
        )
        written = Counter(word for sentence in ours for word in sentence)
        return (matched & written).total(), written.total() + sum(map(len, theirs))


def _lcs_columns(first: list[str], second: list[str]) -> list[int]:
    """The table of common subsequences, with a column in each integer (Hyyrö, 2004).

    Bit i of column j is set if first[i] lengthens the longest one with second[:j].
    """
    places: dict[str, int] = {}
    for place, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << place
    full = flat = (1 << len(first)) - 1
    columns = [0]
    for word in second:
        matches = flat & places.get(word, 0)
        flat = ((flat + matches) | (flat - matches)) & full
        columns.append(flat ^ full)
    return columns


def _lcs_places(first: list[str], second: list[str]) -> list[int]:
    """The places in `first` of a longest common subsequence. Ties break as in rouge-score."""
    columns, i, j, places = _lcs_columns(first, second), len(first), len(second), []
    while i and j:
        if first[i - 1] == second[j - 1]:
            i, j = i - 1, j - 1
            places.append(i)
        elif columns[j] >> (i - 1) & 1:  # without this word of `first`, it would be shorter
            j -= 1
        else:
            i -= 1
    return places


@cache
def _stemmer() -> Callable[[str], str]:
    from nltk.stem.porter import PorterStemmer

    stem = lru_cache(2**16)(PorterStemmer().stem)
    return lambda word: stem(word) if len(word) > _LONGEST_UNSTEMMED else word
