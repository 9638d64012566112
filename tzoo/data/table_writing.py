"""Writes a table back with further columns, a few rows at a time."""

import base64
import csv
import gzip
import io
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, TypeVar

from tzoo.core.errors import TzooError
from tzoo.core.spreadsheets import inert
from tzoo.data.delimited import Delimited, folded
from tzoo.data.files import suffix_of
from tzoo.data.rows import TABLE_SUFFIXES
from tzoo.data.snapshot import INLINE

T = TypeVar("T")
Cells = Mapping[str, Any]

_ROW_GROUP = 2048


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def check_suffix(out: Path) -> None:
    if suffix_of(out) not in TABLE_SUFFIXES or out.name.lower().endswith(".parquet.gz"):
        raise TzooError(
            f"{out}: the suffix tells the format. End the name in .csv, .tsv, .jsonl, .json or "
            ".parquet."
        )


def free_names(wanted: Iterable[str], taken: Iterable[str]) -> list[str]:
    """A name for each new column: `label`, or else `predicted_label`, `predicted_label_2`, ..."""
    used, names = {*map(folded, taken)}, []
    for key in wanted:
        name, number = key, 1
        while folded(name) in used:
            name, number = f"predicted_{key}{f'_{number}' * (number > 1)}", number + 1
        used.add(folded(name))
        names.append(name)
    return names


@dataclass(frozen=True)
class Extension:
    """A table and the columns to add to it."""

    rows: Callable[[], Iterator[Cells]]
    """Reads the table from its start."""
    names: Sequence[str]
    samples: Cells
    """For each new column, a value of its type."""
    source: Delimited | Path | None = None
    """The table's file. One that is written in its own format is copied, not converted."""

    def write(self, added: Iterator[Sequence[Any]], out: Path, draft: Path) -> None:
        """Fills `draft` in the format of `out`. `added` has the new cells of each row."""
        suffix, source = suffix_of(out), self.source
        if suffix == ".parquet":
            self._write_parquet(added, out, draft)
            return
        copied = isinstance(source, Delimited) and suffix == _suffix_for(source)
        encoding = source.encoding if copied and isinstance(source, Delimited) else "utf-8"
        try:
            with _opened(draft, "wt", encoding, named=out) as stream:
                if copied and isinstance(source, Delimited):
                    _copy_lines(source, [*self.samples], added, stream)
                elif suffix in (".csv", ".tsv"):
                    self._write_delimited(added, stream, "," if suffix == ".csv" else "\t")
                else:
                    self._write_json(added, stream, as_array=suffix == ".json")
        except UnicodeEncodeError as error:
            raise TzooError(
                f"{out}: {encoding} cannot spell {error.object[error.start]!r}. Write .jsonl."
            ) from None

    def _write_delimited(self, added: Iterator[Sequence[Any]], stream: TextIO, mark: str) -> None:
        stream.write(_joined([*self.names, *self.samples], mark) + "\n")
        for row, new in zip(self.rows(), added, strict=True):
            own = [_as_text(row.get(name)) for name in self.names]
            stream.write(_joined([*own, *_as_new_cells(new)], mark) + "\n")

    def _write_json(self, added: Iterator[Sequence[Any]], stream: TextIO, as_array: bool) -> None:
        before, between, after = ("[\n", ",\n", "\n]\n") if as_array else ("", "\n", "\n")
        for number, (row, new) in enumerate(zip(self.rows(), added, strict=True)):
            cells = [*row.items(), *zip(self.samples, new, strict=True)]
            whole = {name: None if _is_nan(cell) else cell for name, cell in cells}
            stream.write((between if number else before) + _as_json(whole))
        stream.write(after)

    def _write_parquet(self, added: Iterator[Sequence[Any]], out: Path, draft: Path) -> None:
        import pyarrow as pa
        from pyarrow import parquet

        fields = [pa.field(name, pa.array([it]).type) for name, it in self.samples.items()]
        try:
            own = self._arrow_batches()
            schema = next(own)
            for field in fields:
                schema = schema.append(field)
            with parquet.ParquetWriter(draft, schema, compression="zstd") as writer:
                for batch in own:
                    columns = zip(*islice(added, len(batch)), strict=True)
                    new = [pa.array(c, it.type) for c, it in zip(columns, fields, strict=True)]
                    writer.write_batch(pa.record_batch([*batch.columns, *new], schema=schema))
        except (pa.ArrowException, OverflowError) as error:
            raise TzooError(
                f"{out}: Parquet needs one type for each column ({error}). Write .jsonl."
            ) from None

    def _arrow_batches(self) -> Iterator[Any]:
        """The schema, and then the rows in batches."""
        import pyarrow as pa
        from pyarrow import parquet

        if isinstance(self.source, Path) and suffix_of(self.source) == ".parquet":
            with parquet.ParquetFile(self.source, buffer_size=2**20, pre_buffer=False) as file:
                yield file.schema_arrow
                yield from filter(len, file.iter_batches(_ROW_GROUP))
            return

        def batches(schema: Any = None) -> Iterator[Any]:
            for rows in chunks(self.rows(), _ROW_GROUP):
                columns = {name: [row.get(name) for row in rows] for name in self.names}
                yield pa.RecordBatch.from_pydict(columns, schema)

        # A column of JSON may be empty for many rows, or hold whole numbers before fractions.
        schema = pa.schema([])
        for batch in batches():
            schema = pa.unify_schemas([schema, batch.schema], promote_options="permissive")
        yield schema
        yield from batches(schema)


def _suffix_for(source: Delimited) -> str:
    own = suffix_of(source.file)
    return own if own in (".csv", ".tsv") else ".tsv" if source.separator == "\t" else ".csv"


def _opened(path: Path, mode: str, encoding: str, named: Path) -> Any:
    opener = gzip.open if named.suffix.lower() == ".gz" else open
    return opener(path, mode, encoding=encoding, newline="")


def _copy_lines(
    table: Delimited, names: Sequence[str], added: Iterator[Sequence[Any]], stream: TextIO
) -> None:
    """Copies the file's own text, so that its quotes, spaces, line ends and title all stay."""
    mark, width = table.separator, len(table.names)

    def extended(text: str, count: int, cells: Sequence[str]) -> str:
        """`text` has `count` cells. Any beyond the header's are empty, and so hold no separator."""
        line = text.rstrip("\r\n")
        fitted = line.rsplit(mark, max(count - width, 0))[0] + mark * (width - count)
        return fitted + mark + _joined(cells, mark) + text[len(line) :]

    with _opened(table.file, "rt", table.encoding, named=table.file) as lines:
        top = list(islice(lines, table.above))
        if table.has_header:
            line = top[-1].removeprefix("\ufeff")
            header = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
            top[-1] = extended(top[-1], len(header), names)
        stream.writelines(top)
        reached = table.above + 1
        for (start, cells), new in zip(table.records(keep_empty=True), added, strict=True):
            stream.writelines(islice(lines, start - reached))
            spanned = 1 + sum(cell.count("\n") for cell in cells)
            text, reached = "".join(islice(lines, spanned)), start + spanned
            if any(map(str.strip, cells)):
                text = extended(text, len(cells), _as_new_cells(new))
            elif mark in text:  # an empty row; a blank line stays blank
                text = extended(text, text.count(mark) + 1, [""] * len(names))
            stream.write(text)
        stream.writelines(lines)


def _joined(cells: Sequence[str], mark: str) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=mark).writerow([*cells, ""])  # a lone empty cell would get quotes
    return line.getvalue().removesuffix(f"{mark}\r\n")


def _as_new_cells(values: Sequence[Any]) -> list[str]:
    return [_as_text(inert(value)) for value in values]


def _as_text(cell: Any) -> str:
    if cell is None or _is_nan(cell):
        return ""
    if not isinstance(cell, str | int | float | list | tuple | dict):
        cell = _plain(cell)
    return cell if isinstance(cell, str) else _as_json(cell)


def _is_nan(cell: Any) -> bool:
    return isinstance(cell, float) and math.isnan(cell)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return INLINE + base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)
