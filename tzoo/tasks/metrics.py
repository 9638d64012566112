"""Figures from per-example records, so that any split of the work gives the same ones."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import NonNegativeInt

from tzoo.core.errors import TzooError
from tzoo.tasks.base import Metric, Record, holds_label_sets

if TYPE_CHECKING:
    from scipy import sparse


class SummedMetric(Metric):
    """A function of sums over the examples, so one pass gives its value on any subset of them."""

    bounds: ClassVar[tuple[float, float]] = (0, math.inf)
    """The least and the greatest value that it can take."""

    @abstractmethod
    def statistics(self, records: Sequence[Record]) -> "np.ndarray | sparse.csr_array":
        """What each record adds to the sums: (records, sums)."""

    @abstractmethod
    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        """The metric of each row of (subsets, sums)."""

    def decisions(self, sums: np.ndarray) -> float | None:
        """For a proportion, the number of right-or-wrong answers that it counts; otherwise None.

        This count gives the interval a width even if every answer in the sample is right.
        """
        return None

    def compute(self, records: Sequence[Record]) -> float:
        statistics = self.statistics(records)
        # fsum is exact, as are sums of counts, so the order of the records does not matter.
        exact = isinstance(statistics, np.ndarray)
        sums = np.array([*map(math.fsum, statistics.T)]) if exact else statistics.sum(0)
        return float(self.from_sums(sums[None])[0])


class Ratio(SummedMetric):
    """The sum of the first statistic over the sum of the second."""

    def statistics(self, records: Sequence[Record]) -> np.ndarray:
        return _columns(records, *self.reads[:2])

    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        if not sums[:, 1].all():
            raise TzooError(
                "the evaluation data holds nothing to score. Give longer or more examples."
            )
        return sums[:, 0] / sums[:, 1]


class Proportion(Ratio):
    """Right answers over all answers."""

    higher_is_better = True
    bounds = (0, 1)

    def decisions(self, sums: np.ndarray) -> float:
        return sums[1]


def _columns(records: Sequence[Record], *keys: str) -> np.ndarray:
    return np.array([[record[key] for record in records] for key in keys], np.float64).T


def _divide(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Zero where there is nothing to divide by."""
    return np.divide(above, below, out=np.zeros(above.shape), where=below != 0)


class Loss(Ratio):
    """The mean loss, without label smoothing or auxiliary losses."""

    higher_is_better = False
    per_token = True
    reads = ("loss", "count")


class Perplexity(Ratio):
    """The exponential of the mean cross-entropy."""

    higher_is_better = False
    per_token = True
    bounds = (1, math.inf)
    reads = ("loss", "count", "correct")  # `correct` marks a loss that is a cross-entropy

    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(super().from_sums(sums))


class BitsPerByte(Ratio):
    """The loss per byte of UTF-8, comparable across tokenizers."""

    higher_is_better = False
    reads = ("loss", "bytes")

    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        return super().from_sums(sums) / math.log(2)


class Accuracy(Proportion):
    """The share of labels or tokens predicted exactly, from 0 to 1."""

    per_token = True
    reads = ("correct", "count")


class MacroF1(SummedMetric):
    """F1 averaged over the classes that occur or are predicted, from 0 to 1.

    For `multi_label` it is averaged over all labels, as in scikit-learn.
    """

    higher_is_better = True
    bounds = (0, 1)
    reads = ("labels", "predictions")

    def statistics(self, records: Sequence[Record]) -> "sparse.csr_array":
        """Three blocks with a column for each class: its hits, its labels and its predictions.

        Two last columns give the mean number of classes that count even if nothing names them.
        """
        from scipy import sparse

        names = sorted({name for record in records for key in self.reads for name in record[key]})
        column = {name: index for index, name in enumerate(names)}
        places = [
            (row, block * len(names) + column[name])
            for row, record in enumerate(records)
            for block, found in enumerate([self.hits(record), *(record[k] for k in self.reads)])
            for name in found
        ]
        rows, columns = np.array(places, np.int64).reshape(-1, 2).T
        shape = len(records), 3 * len(names)
        blocks = sparse.csr_array((np.ones(len(places)), (rows, columns)), shape)
        counted = [(len(it["logits"]) if holds_label_sets(it) else 0, 1) for it in records]
        return sparse.hstack([blocks, sparse.csr_array(counted)], format="csr")

    def hits(self, record: Record) -> list[str]:
        """The labels of a record that were predicted rightly."""
        if holds_label_sets(record):
            return record["hits"]
        pairs = zip(record["labels"], record["predictions"], strict=True)
        return [label for label, predicted in pairs if label == predicted]

    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        hits, labels, predictions = np.split(sums[:, :-2], 3, axis=1)
        mentions = labels + predictions
        classes = np.maximum(np.count_nonzero(mentions, axis=1), sums[:, -2] / sums[:, -1])
        return _divide(_divide(2 * hits, mentions).sum(1), classes)

    def decisions(self, sums: np.ndarray) -> float:
        """Every class weighs the same, so the rare ones set the effective size of the sample."""
        labels = np.split(sums[:-2], 3)[1]
        counts = labels[labels > 0]
        return len(counts) ** 2 / (1 / counts).sum() if len(counts) else 0


class EntityF1(Proportion):
    """F1 of whole entities in BIO, IOB1, BIOES or BILOU tags, as CoNLL scores them, from 0 to 1."""

    reads = ("labels", "predictions")

    def statistics(self, records: Sequence[Record]) -> np.ndarray:
        found = ([set(entities(record[key])) for key in self.reads] for record in records)
        counts = [(len(true & given), (len(true) + len(given)) / 2) for true, given in found]
        return np.array(counts, np.float64)

    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        return _divide(sums[:, 0], sums[:, 1])


# BILOU calls an entity's last word L and a one-word entity U, where BIOES has E and S.
_PLACES = {"B": "B", "I": "I", "O": "O", "E": "E", "S": "S", "L": "E", "U": "S"}


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """The kind, start and end of each entity. As in IOB1, an I- that continues none starts one."""
    start, before, open_kind = 0, "O", ""
    for index, tag in enumerate([*tags, "O"]):
        prefix, _, kind = tag.partition("-")
        if not (place := _PLACES.get(prefix)):
            raise TzooError(f"entity_f1 needs tags such as B-PER and O, not '{tag}'. Use macro_f1.")
        if not (place in "IE" and before in "BI" and kind == open_kind):
            if before != "O":
                yield open_kind, start, index
            start = index
        before, open_kind = place, kind


def references_of(record: Record) -> list[str]:
    return record.get("references") or [record["reference"]]


def _weights(records: Sequence[Record]) -> np.ndarray:
    return np.array([[record.get("weight", 1.0)] for record in records])


class BestMatch(Proportion):
    """The mean of a score from 0 to 1, for each text against the reference that suits it best."""

    reads = ("hypothesis", "reference")

    @abstractmethod
    def score(self, hypothesis: str, reference: str) -> float: ...

    def statistics(self, records: Sequence[Record]) -> np.ndarray:
        best = (max(self.score(r["hypothesis"], it) for it in references_of(r)) for r in records)
        return np.array([(score, 1) for score in best]) * _weights(records)


def _streams(records: Sequence[Record]) -> list[Any]:
    """As sacrebleu takes references: all first ones, all second ones or None, and so on."""
    return list(zip_longest(*map(references_of, records)))


class _Sacrebleu(SummedMetric):
    higher_is_better = True
    bounds = (0, 100)
    reads = ("hypothesis", "reference")

    lowercase: bool = False
    """Ignore case."""

    @abstractmethod
    def scorer(self, references: list[Any]) -> Any: ...

    # sacrebleu's own significance tests resample through these two methods. It has no public ones.
    def statistics(self, records: Sequence[Record]) -> np.ndarray:
        hypotheses = [record["hypothesis"] for record in records]
        counts = self.scorer(_streams(records))._extract_corpus_statistics(hypotheses, None)
        return np.array(counts) * _weights(records)

    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        score = self.scorer([[""]])._compute_score_from_stats
        return np.array([score(row).score for row in sums.round().astype(int).tolist()])

    def signature(self, records: Sequence[Record]) -> str:
        return str(self.scorer(_streams(records)).get_signature())


class Bleu(_Sacrebleu):
    """Corpus BLEU by sacrebleu, from 0 to 100."""

    HAN: ClassVar = re.compile("[\u3400-\u9fff]")
    # Thai, Lao, Tibetan, Burmese, Khmer and kana: written without spaces, and not split by `zh`.
    UNSPACED: ClassVar = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")

    tokenize: Literal["auto", "13a", "intl", "zh", "char", "none"] = "auto"
    """How sacrebleu splits words. `auto` is `zh` for Chinese references, `char` for other scripts
    without spaces, and else `13a`. `none` scores text that is already tokenized, as papers do."""

    def scorer(self, references: list[Any]) -> Any:
        from sacrebleu.metrics import BLEU

        tokenize = self._for_script(references[0]) if self.tokenize == "auto" else self.tokenize
        return BLEU(self.lowercase, tokenize == "none", tokenize, references=references)

    def _for_script(self, references: list[str]) -> str:
        for name, script in (("char", self.UNSPACED), ("zh", self.HAN)):
            if 2 * sum(bool(script.search(text)) for text in references) > len(references):
                return name
        return "13a"

    def decisions(self, sums: np.ndarray) -> float:
        return sums[1]  # the words of the references


class Chrf(_Sacrebleu):
    """Character n-gram F-score by sacrebleu, from 0 to 100."""

    word_order: NonNegativeInt = 0
    """Also count word n-grams up to this length; 2 gives chrF++."""

    def scorer(self, references: list[Any]) -> Any:
        from sacrebleu.metrics import CHRF

        return CHRF(word_order=self.word_order, lowercase=self.lowercase, references=references)

    def decisions(self, sums: np.ndarray) -> float:
        return sums[1]  # the characters of the references


class ExactMatch(BestMatch):
    """The share of generated texts that equal a reference, spaces at the ends aside."""

    def score(self, hypothesis: str, reference: str) -> float:
        return hypothesis.strip() == reference.strip()


class Rmse(Ratio):
    """The root of the mean squared error."""

    higher_is_better = False
    reads = ("value", "estimate")

    def statistics(self, records: Sequence[Record]) -> np.ndarray:
        values, estimates = _columns(records, *self.reads).T
        return np.stack([(values - estimates) ** 2, np.ones(len(records))], 1)

    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        return np.sqrt(super().from_sums(sums).clip(min=0))


class Pearson(SummedMetric):
    """The correlation of predictions with their targets; 0 where either is constant."""

    higher_is_better = True
    bounds = (-1, 1)
    reads = ("value", "estimate")

    def statistics(self, records: Sequence[Record]) -> np.ndarray:
        # Centred first, or the squares of large targets, such as dates, would lose every digit.
        pairs = _columns(records, *self.reads)
        x, y = (pairs - np.median(pairs, axis=0)).T
        return np.stack([np.ones(len(x)), x, y, x * x, y * y, x * y], 1)

    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        x, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
        spreads = np.sqrt((xx - x * x).clip(min=0) * (yy - y * y).clip(min=0))
        return _divide(xy - x * y, spreads).clip(-1, 1)
