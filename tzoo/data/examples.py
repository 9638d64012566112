"""Data made of separate texts, each with what is to be predicted from it."""

import json
import marshal
from abc import abstractmethod
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.core.options import Choice
from tzoo.data.base import Data, DataSource, Form, Length, Needs, ReadBy
from tzoo.data.cache import cached, key_of
from tzoo.data.corpus import Stream, refuse_other, settle
from tzoo.data.encoding import Encoder, Example, Examples
from tzoo.data.hashes import Hashes
from tzoo.data.layout import prefixed_once
from tzoo.data.passages import add_questions
from tzoo.data.pool import Pool
from tzoo.data.sentences import Pairs
from tzoo.data.tokenizer_types import TokenizerType
from tzoo.data.windows import prepare_windows

__all__ = ["Example", "ExampleSource", "Examples", "PooledSource", "hashed"]

_CACHED_ROWS = 500


class ExampleSource(DataSource):
    """Sentences, each with what is to be predicted from it."""

    tokenizer: Annotated[TokenizerType, Choice("tokenizer")] | None = None
    """Fitted on the training examples. Unset, a trained model's own, or else `bpe`."""
    target_tokenizer: Annotated[
        Annotated[TokenizerType, Choice("tokenizer")] | None, ReadBy("pairs")
    ] = None
    """Gives the targets of `seq2seq` a vocabulary of their own. Unset, both sides share one."""
    length: Length | None = None
    """Longer texts are cut to this many tokens. Unset, they are read whole if the model can."""

    @abstractmethod
    def examples(self, form: Form) -> Examples:
        """The splits, as a new model gets them."""

    def pool(self, needs: Needs) -> Pool[Example]:
        """The examples before any fraction is held out."""
        return Pool(hashed(self.examples(needs.form), needs.form))

    def shared_prefix(self, needs: Needs) -> str:
        """What comes before every source, here and when the model is used."""
        return needs.usual_prefix if needs.prefix is None else needs.prefix

    def prepare(self, needs: Needs) -> Data:
        self.refuse_unread(needs)
        if self.target_tokenizer and needs.tokenizer and not needs.target_tokenizer:
            raise TzooError(
                "data.target_tokenizer: the trained model has one vocabulary. Remove it."
            )
        refuse_other("target_tokenizer", self.target_tokenizer, needs.target_tokenizer)
        kind, pool = settle(self.tokenizer, "bpe", needs), self.pool(needs)
        for name, rows in pool.splits.items():
            if not any(any(row.texts) for row in rows):
                raise TzooError(f"data.{name}: holds no text. Check its files and columns.")
        pool = pool.drawn(needs)
        if needs.form == "text" and next(iter(pool.splits.values()))[0].answer is None:
            documents = {
                name: Stream.of([text for row in rows for text in row.texts])
                for name, rows in pool.splits.items()
            }
            data = prepare_windows(documents, needs, kind, self.length)
        else:
            data = self._encoded(pool.splits, needs, kind)
        pool.record(data, needs)
        return data

    def _encoded(self, examples: Examples, needs: Needs, kind: TokenizerType) -> Data:
        fingerprints = {name: key_of([row[:2] for row in rows]) for name, rows in examples.items()}
        data = Data.within({}, fingerprints, needs, self.length)
        for name, rows in examples.items():
            empty = sum(not all(row.texts) or row.answer == "" for row in rows)
            data.count(name, examples=len(rows), empty=empty)
        if needs.form == "spans":
            add_questions(data, examples, needs, kind, self.length)
            return data
        if needs.form == "pairs" and (prefix := self.shared_prefix(needs)):
            data.prefix = prefix.strip()
            examples = {name: _prefixed(data.prefix, rows) for name, rows in examples.items()}
        encoder = Encoder(data, examples, needs, kind, self.length)
        if needs.form == "pairs":
            encoder.add_pairs(self.target_tokenizer)
            for name, split in data.splits.items():
                if name != "train" and needs.format > 1 and isinstance(split, Pairs):
                    split.sharing = _sharing_a_source(examples[name])
        elif needs.form == "text":
            encoder.add_answered()
        elif needs.form == "tags":
            encoder.add_tagged()
        else:
            encoder.add_labelled()
        return data


class PooledSource(ExampleSource):
    """A source whose held-out fractions avoid examples that the model was already trained on."""

    @abstractmethod
    def pool(self, needs: Needs) -> Pool[Example]: ...

    def examples(self, form: Form) -> Examples:
        return self.pool(Needs(form)).drawn(Needs(form)).splits


def _prefixed(prefix: str, rows: list[Example]) -> list[Example]:
    return [row._replace(texts=(prefixed_once(prefix, row.texts[0]),)) for row in rows]


def _sharing_a_source(rows: list[Example]) -> dict[int, list[int]]:
    """Only a table's rows have a place. Parallel files are scored line by line, as papers do."""
    by_source: dict[tuple[str, ...], list[int]] = {}
    for number, row in enumerate(rows):
        if row.place:
            by_source.setdefault(row.texts, []).append(number)
    several = (it for it in by_source.values() if len({rows[number].answer for number in it}) > 1)
    return {number: numbers for numbers in several for number in numbers}


def hashed(examples: Examples, form: Form) -> Examples:
    def with_hashes(rows: list[Example]) -> list[Example]:
        answered = form in ("pairs", "text")
        due = [(row.texts, row.answer or "" if answered else "") for row in rows if not row.hashes]
        found = iter(_hashes_of(due))
        return [row if row.hashes else Example(*row[:3], next(found)) for row in rows]

    return {name: with_hashes(rows) for name, rows in examples.items()}


def _hashes_of(rows: list[tuple[tuple[str, ...], str]]) -> list[Hashes]:
    """Of many rows they are computed once, for all ranks, trials and later runs."""

    def build(folder: Path) -> None:
        found = [Hashes.of(*row) for row in rows]
        # Most rows have a key alone, and as an array those are read back far sooner than as JSON.
        np.save(folder / "keys.npy", np.array([each.key for each in found], np.int64))
        rest = [(n, *each[1:]) for n, each in enumerate(found) if each != Hashes(each.key)]
        (folder / "rest.json").write_text(json.dumps(rest))

    if len(rows) >= _CACHED_ROWS:
        # A cache that cannot be written, or a subclass of str, only costs time here.
        with suppress(TzooError, ValueError):
            # Version 2 marks no shared objects, so equal rows always give equal bytes.
            folder = cached("hashes", sha256(marshal.dumps(rows, 2)).hexdigest(), build)
            found = [*map(Hashes, np.load(folder / "keys.npy").tolist())]
            for row, parts, answer, one in json.loads((folder / "rest.json").read_bytes()):
                found[row] = Hashes(found[row].key, (*parts,), (*answer,), one)
            return found
    return [Hashes.of(*row) for row in rows]
