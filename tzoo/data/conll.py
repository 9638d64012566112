"""Files with a word and its tag on each line, and a blank line between sentences."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import groupby, islice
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

CONLL_SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio"}
_SENTENCE_NAME = re.compile(r"sent(ence)? ?(id|idx|index|no\.?|nr|num|number|#)?")
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_MOST_TAGS = 50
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
            name: [
                row._replace(answer=tuple(self.tag(tag, needs) for tag in row.answer))
                for row in rows
            ]
            for name, rows in splits.items()
        }
        layout = Layout(("text",), "words", encoding=self.encoding)
        return Pool(hashed(tagged, "tags"), self.fractions(), "sentences", (layout,))

    def words(self, file: Path) -> list[list[str]]:
        """The sentences of a file that need not have tags."""
        return [row.texts[0].split(" ") for row in self._sentences(file, tagged=False)]

    def _sentences(self, file: Path, tagged: bool = True) -> Iterator[Example]:
        lines, width = _lines(file, self.encoding, tagged)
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
        place, lines = f"{file}:{first.number}", [line for each in sentences for line in each]
        for line in (line for line in lines if len(line.cells) != width):
            raise TzooError(
                f"{file}:{line.number}: has {len(line.cells)} cells, and most lines have "
                f"{width}. Give each word its tag, on one line."
            )
        if (ids := None if counted else _sentence_column(names, sentences, width)) is not None:
            sentences = [sentence for each in sentences for sentence in _by_id(each, ids)]
            if 1 < len(lines) < 1.5 * len(sentences):
                raise TzooError(
                    f"{place}: column {ids} changes with almost every word, so it tells no "
                    "sentences apart. Put a blank line after each sentence."
                )
        given = self.text if width > 1 else None
        text = _column("text", given, names, _WORD_NAMES, int(counted or ids == 0), width, place)
        given = self.label if tagged else None
        label = _column("label", given, names, (*_TAG_NAMES, "upos"), width - 1, width, place)
        if text == label and tagged:
            raise TzooError(f"{place}: words and tags are both column {text}. Set data.label.")
        if not (self.text or self.label or names) and _tags_come_first(lines, text, label, place):
            text, label = label, text
        for line in (line for line in lines if tagged and len(line.cells[label].split()) != 1):
            raise TzooError(
                f"{file}:{line.number}: has {len(line.cells[label].split())} tags. Give each "
                "word one, or read a sentence in each row with data.type=table."
            )
        for sentence in filter(None, sentences):
            texts, tags = ([line.cells[column] for line in sentence] for column in (text, label))
            yield Example((one_line(texts),), tuple(tags), f"{file}:{sentence[0].number}")

    def _is_header(self, names: list[str]) -> bool:
        given = [folded(it) for it in (self.text, self.label) if it and not _is_number(it)]
        known = {*_WORD_NAMES, *_TAG_NAMES, *_OTHER_NAMES, *given}
        # A line such as `text O` or `word POS` is data whose word happens to be a column name.
        return len(known & set(names)) > 1 and set(names) != {names[0], "pos"} - set(given[1:])


def _lines(file: Path, encoding: str, tagged: bool) -> tuple[list[_Line], int]:
    """The lines without comments and marks of documents, and how many cells most of them have."""
    if not is_delimited(file):
        raise TzooError(f"{file}: holds a sentence in each row. Read it with data.type=table.")
    raw = [line.lstrip("\ufeff") for line in read_lines(file, encoding)]
    split = _splitter(file, raw)
    cells = [[] if line.startswith("-DOCSTART-") else split(line) for line in raw]
    widths = Counter(len(each) for each in cells if each and each[0][:1] != "#")
    if (width := max(widths, key=widths.__getitem__, default=0)) < 1 + tagged:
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


def _sentence_column(names: list[str], sentences: list[list[_Line]], width: int) -> int | None:
    """That of the sentences' ids: so named, or the first if it numbers a file without gaps."""
    for column in (n for n, name in enumerate(names[:width]) if _SENTENCE_NAME.fullmatch(name)):
        return column
    firsts = (line.cells[0] for line in sentences[0]) if len(sentences) == 1 else ("a word",)
    return 0 if width > 2 and all(not it or it[-1].isdigit() for it in firsts) else None


def _by_id(lines: list[_Line], column: int) -> list[list[_Line]]:
    """An id may stand on each line of its sentence, or on the first alone."""
    sentences, current = list[list[_Line]](), None
    for line in lines:
        if not sentences or line.cells[column] not in ("", current):
            sentences.append([])
            current = line.cells[column]
        sentences[-1].append(line)
    return sentences


def _tags_come_first(lines: list[_Line], text: int, label: int, place: str) -> bool:
    """Whether the two columns are the other way round, as in the MIT corpora."""
    words, tags = ({line.cells[column] for line in lines} for column in (text, label))
    if all(map(_ENTITY_TAG.fullmatch, words)) and not all(map(_ENTITY_TAG.fullmatch, tags)):
        return True
    if len(tags) > max(2 * len(words), _MOST_TAGS):
        raise TzooError(
            f"{place}: column {label} would give {len(tags):,} tags for the {len(words):,} words "
            f"of column {text}. Number both, as in data.text={label} and data.label={text}."
        )
    return False


def holds_tagged_lines(file: Path, tags: Collection[str], encoding: str) -> bool:
    """Whether most of the first lines hold exactly one of `tags`, and so are words."""
    lines = islice(filter(str.strip, read_lines(file, encoding)), 200)
    counts = [sum(cell in tags for cell in re.split(r'[\s,;|"]+', line)) for line in lines]
    return 2 * counts.count(1) > len(counts)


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
