"""SQuAD's metrics (Rajpurkar et al., 2016). An empty text means that there is no answer."""

import re
import string
from collections import Counter

import regex

from tzoo.data.scripts import UNSPACED_LETTER
from tzoo.tasks.metrics import BestMatch

_PUNCTUATION = str.maketrans("", "", string.punctuation)


def answer_words(text: str) -> list[str]:
    """In lower case, without ASCII punctuation and English articles.

    As in MLQA, each letter of a script without spaces is a word; else F1 would be exact match.
    """
    text = re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION))
    return regex.sub(UNSPACED_LETTER, r" \g<0> ", text).split()


class SquadExactMatch(BestMatch):
    """The share of answers that equal a gold one, but for case, punctuation and articles."""

    def score(self, hypothesis: str, reference: str) -> float:
        return answer_words(hypothesis) == answer_words(reference)


class SquadF1(BestMatch):
    """F1 of an answer's words against the gold answer that suits it best, from 0 to 1."""

    def score(self, hypothesis: str, reference: str) -> float:
        ours, theirs = Counter(answer_words(hypothesis)), Counter(answer_words(reference))
        total = ours.total() + theirs.total()
        return 2 * (ours & theirs).total() / total if total else 1.0
