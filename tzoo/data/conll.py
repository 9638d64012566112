"""Files with a word and its tag on each line, and a blank line between sentences."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import ClassVar, NamedTuple

from tzoo.core.errors import TzooError, suggest
from tzoo.data.base import Form, Needs
from tzoo.data.delimited import folded
from tzoo.data.examples import Example, PooledSource, hashed
from tzoo.data.files import Encoding, read_lines, suffix_of
from tzoo.data.holdout import UserFiles, files_by_split
from tzoo.data.label_column import LabelNames
from tzoo.data.layout import Layout
from tzoo.data.pool import Pool
from tzoo.data.rows import is_delimited
from tzoo.data.table import one_line

_WORD_NAMES = ("text", "word", "words", "token", "tokens", "form")
_TAG_NAMES = ("label", "labels", "ner", "ner tag", "ner tags", "tag", "tags", "entity", "ne")
_OTHER_NAMES = ("pos", "upos", "xpos", "chunk", "id", "lemma")
_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")


class _Line(NamedTuple):
    number: int
    cells: list[str]
    """Empty between sentences."""


class Conll(LabelNames, UserFiles, PooledSource):
    """Columns parted by tabs or spaces, with or without a header, as in CoNLL-2003 or CoNLL-U."""

    forms: ClassVar[tuple[Form, ...]] = ("tags",)

    text: str | None = None
    """The column of the words, by name or by number from 0. Unset, the first that is no count."""
    label: str | None = None
    """The column of the tags, by name or by number. Unset, the last; in CoNLL-U, `upos`."""
    header: bool | None = None
    """Whether the first line names the columns. Unset, it does if it holds names such as `word`."""
    encoding: Encoding = "utf-8"
    """How the files were saved."""

    def pool(self, needs: Needs) -> Pool[Example]:
        splits = {
            name: [sentence for file in files for sentence in self._sentences(file)]
            for name, files in files_by_split(self.files(), needs).items()
        }
        written = (tag for rows in splits.values() for row in rows for tag in row.answer)
        self.refuse_unused_names(written, needs)
        tagged = {
            name: [row._replace(answer=tuple(map(self.tag, row.answer))) for row in rows]
            for name, rows in splits.items()
        }
        layout = Layout(("text",), "words", encoding=self.encoding)
        return Pool(hashed(tagged, "tags"), self.fractions(), "sentences", (layout,))

    def _sentences(self, file: Path) -> Iterator[Example]:
        lines, width = _lines(file, self.encoding)
        first = next(line for line in lines if line.cells)
        names = [*map(folded, first.cells)]
        if self._is_header(names) if self.header is None else self.header:
            lines = [line for line in lines if [*map(folded, line.cells)] != names]
        else:
            names = []
        sentences = [
            list(run) for filled, run in groupby(lines, lambda it: bool(it.cells)) if filled
        ]
        # CoNLL-U also lists contractions, as `1-2`, and empty nodes, as `1.1`. Neither is a word.
        words = [
            [it for it in s if not re.fullmatch(r"\d+[-.]\d+", it.cells[0])] for s in sentences
        ]
        if counted := width > 2 and all(map(_is_counted, words)):
            sentences, names = words, names or list(_CONLLU) * (width == len(_CONLLU))
        place = f"{file}:{first.number}"
        text = _column("text", self.text, names, _WORD_NAMES, int(counted), width, place)
        label = _column("label", self.label, names, (*_TAG_NAMES, "upos"), width - 1, width, place)
        if text == label:
            raise TzooError(f"{place}: words and tags are both column {text}. Set data.label.")
        for sentence in filter(None, sentences):
            for line in (line for line in sentence if len(line.cells) != width):
                raise TzooError(
                    f"{file}:{line.number}: has {len(line.cells)} cells, and most lines have "
                    f"{width}. Give each word its tag, on one line."
                )
            for line in (line for line in sentence if len(line.cells[label].split()) != 1):
                raise TzooError(
                    f"{file}:{line.number}: has {len(line.cells[label].split())} tags. Give each "
                    "word one, or read a sentence in each row with data.type=table."
                )
            texts, tags = ([line.cells[column] for line in sentence] for column in (text, label))
            yield Example((one_line(texts),), tuple(tags), f"{file}:{sentence[0].number}")

    def _is_header(self, names: list[str]) -> bool:
        given = [folded(it) for it in (self.text, self.label) if it and not _is_number(it)]
        known = {*_WORD_NAMES, *_TAG_NAMES, *_OTHER_NAMES, *given}
        # In `text O`, or in `word POS`, the first is a word that happens to be such a name.
        return len(known & set(names)) > 1 and set(names) != {names[0], "pos"} - set(given[1:])


def _lines(file: Path, encoding: str) -> tuple[list[_Line], int]:
    """The lines without comments and marks of documents, and how many cells most of them have."""
    if not is_delimited(file):
        raise TzooError(f"{file}: holds a sentence in each row. Read it with data.type=table.")
    raw = [line.lstrip("\ufeff") for line in read_lines(file, encoding)]
    split = _splitter(file, raw)
    cells = [[] if line.startswith("-DOCSTART-") else split(line) for line in raw]
    widths = Counter(len(each) for each in cells if each and each[0][:1] != "#")
    if (width := max(widths, key=widths.__getitem__, default=0)) < 2:
        raise TzooError(f"{file}: holds no tags. Put a word and its tag on each line.")
    lines, opening = [], True
    for number, (line, each) in enumerate(zip(raw, cells, strict=True), 1):
        comment = line.startswith("#") and (len(each) != width or re.match(r"# \S+ = ", line))
        if not (opening and comment):
            lines.append(_Line(number, each))
            opening = not each
    return lines, width


def _splitter(file: Path, lines: list[str]) -> Callable[[str], list[str]]:
    sample = [line for line in lines[:200] if line.strip() and not line.startswith("#")]
    separators = "\t;,|" if suffix_of(file) in (".csv", ".tsv") else "\t"
    separator = next((s for s in separators if 2 * sum(s in it for it in sample) > len(sample)), "")
    # Otherwise a quote is a word like any other.
    quoted = all(line.startswith('"') and line.rstrip().endswith('"') for line in sample)

    def split(line: str) -> list[str]:
        if not separator:
            cells = re.split(r"[ \t]+", line.strip(" \t"))
        elif separator == "\t" and not quoted:
            cells = line.rstrip("\t ").split("\t")
        else:
            cells = next(csv.reader([line], delimiter=separator), [])
        cells = [cell.strip() for cell in cells]
        return cells if any(cells) else []

    return split


def _is_counted(sentence: list[_Line]) -> bool:
    numbers = [line.cells[0] for line in sentence]
    return any(numbers == [*map(str, range(first, first + len(numbers)))] for first in (0, 1))


def _is_number(column: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", column))


def _column(
    key: str,
    given: str | None,
    names: list[str],
    usual: tuple[str, ...],
    default: int,
    width: int,
    place: str,
) -> int:
    if given is None:
        return next((names.index(name) for name in usual if name in names[:width]), default)
    if folded(given) in names[:width]:
        return names.index(folded(given))
    if _is_number(given) and -width <= int(given) < width:
        return int(given) % width
    raise TzooError(
        f"{place}: no column '{given}' for data.{key}. Number it, from 0 to {width - 1}."
        + (f" {suggest(given, names)}" if names else "")
    )
