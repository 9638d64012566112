"""The separator, header and quoting of a CSV or TSV file."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from tzoo.core.errors import TzooError
from tzoo.data.files import read_chunks, suffix_of

_HEADER_WITHIN = 50  # lines
_SEPARATORS = "\t;,|"  # in this order, since a column's name may well hold a comma

Record = tuple[int, list[str]]
"""The line that a row begins on, and its cells."""


def folded(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_\ufeff\u200b]+", " ", name).strip().casefold()


class Delimited(NamedTuple):
    file: Path
    encoding: str
    above: int
    """How many lines come before the rows."""
    separator: str
    names: list[str]
    has_header: bool = True

    @classmethod
    def headed(cls, file: Path, encoding: str, columns: Sequence[str]) -> Self:
        """The header is the first line that names the most of `columns`."""
        sniffer = csv.Sniffer()
        sniffer.preferred = list(_SEPARATORS)
        candidates = []
        for number, line in enumerate(_top(file, encoding), 1):
            separator = "\t" if suffix_of(file) == ".tsv" else ","
            with suppress(csv.Error):  # a title, or a table of one column
                separator = sniffer.sniff(line[:2000], _SEPARATORS).delimiter
            if cells := _trimmed(_next_cells(_reader([line], separator)) or []):
                named = len({*map(folded, cells)} & {*map(folded, columns)})
                candidates.append(((named, len(cells) > 1, -number), number, separator, cells))
        if not candidates:
            raise TzooError(f"{file}: is empty. A table needs a header and rows.")
        return cls(file, encoding, *max(candidates)[1:])

    @classmethod
    def bare(cls, file: Path, encoding: str) -> Self:
        """Without a header, the separator is the one that gives the most rows of one width."""
        top, candidates = _top(file, encoding), []
        above = int(bool(top) and top[0].startswith("sep="))  # a note for Excel
        for separator in "\t" if suffix_of(file) == ".tsv" else _SEPARATORS:
            reader = _reader(top[above:], separator)
            rows = [row for row in iter(lambda: _next_cells(reader), None) if _trimmed(row)]  # noqa: B023
            for width, count in Counter(map(len, rows)).most_common(1):
                share = count / len(rows)
                candidates.append(((width > 1 and share > 0.5, share), separator, width, rows[0]))
        if not candidates:
            raise TzooError(f"{file}: is empty. A table needs rows.")
        _, separator, width, first = max(candidates, key=lambda candidate: candidate[0])
        if {"text", "label"} <= {*map(folded, first)}:
            raise TzooError(f"{file}: begins with a header. Remove header: false, or that line.")
        for line in top[above:] if width > 1 else ():
            cells = _trimmed(_next_cells(_reader([line], separator)) or [])
            if len(cells) > 1 or line.count('"') % 2:
                break
            above += 1  # a title
        return cls(file, encoding, above, separator, [*map(str, range(width))], False)

    def records(self, keep_empty: bool = False) -> Iterator[Record]:
        """With `keep_empty`, also the empty rows that come before the last one with content."""
        literal, empty = self.separator == "\t" and self._has_stray_quotes(), list[int]()
        for line, cells in self._literal() if literal else self._quoted():
            if any(map(str.strip, cells)):
                yield from ((number, [""] * len(self.names)) for number in empty)
                yield line, cells
                empty.clear()
            elif keep_empty:
                empty.append(line)

    def physical_lines(self, cells: list[str]) -> list[list[str]]:
        """If a row spans lines, the cells that each line would have without the quotes."""
        if "\n" not in (joined := self.separator.join(cells).rstrip("\n")):
            return []
        return [line.split(self.separator) for line in joined.split("\n")]

    def _lines(self) -> Iterator[str]:
        return islice(read_chunks(self.file, self.encoding, by_line=True), self.above, None)

    def _literal(self) -> Iterator[Record]:
        for number, line in enumerate(self._lines(), self.above + 1):
            yield number, line.removesuffix("\n").split(self.separator)

    def _quoted(self) -> Iterator[Record]:
        reader, line = _reader(self._lines(), self.separator, strict=True), self.above + 1
        try:
            while (cells := _next_cells(reader)) is not None:
                yield line, cells
                line = self.above + reader.line_num + 1
        except csv.Error as error:
            raise TzooError(
                f"{self.file}:{line}: a quote is not closed where its cell ends ({error}). "
                'Quote the whole cell, and write each quote inside it as "".'
            ) from None

    def _has_stray_quotes(self) -> bool:
        """Whether a TSV file's quotes are literal, as scripts write them, and not CSV quoting."""
        width = len(self.names)
        try:
            spanning = sum("\n" in cell for _, cells in self._quoted() for cell in cells) > 0
        except TzooError:
            return True
        # Two stray quotes can pass for one cell, swallowing the whole rows between them.
        filled = (cells for _, cells in self._literal() if _trimmed(cells))
        return spanning and width > 1 and all(len(cells) >= width for cells in filled)


def _top(file: Path, encoding: str) -> list[str]:
    with closing(read_chunks(file, encoding, by_line=True)) as lines:
        return list(islice(lines, _HEADER_WITHIN))


def _trimmed(cells: list[str]) -> list[str]:
    filled = [index for index, cell in enumerate(cells) if cell.strip()]
    return cells[: filled[-1] + 1] if filled else []


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=True)


def _next_cells(reader: Any) -> list[str] | None:
    """Reads one row, lifting csv's process-wide limit on field size only while it does."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(limit)
