"""Columns of CSV, TSV, JSON and Parquet files, as people save them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tzoo.core.errors import TzooError, suggest
from tzoo.data.delimited import Delimited, folded
from tzoo.data.files import read_chunks, read_lines, suffix_of
from tzoo.data.squad import opens_squad, squad_rows

_JSON = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *_JSON)

NO_LABEL = {"no_label": -1}
"""Stands in a cell where the source says that there is no label, as Hugging Face does by -1."""

_NAMED_BY = "Columns are named by data.text, data.image, data.label, data.column and the like."


class MissingColumn(TzooError):
    def __init__(self, place: str, column: str, names: Sequence[str], advice: str = _NAMED_BY):
        shown = [name.strip()[:40] for name in names if name.strip()][:20]
        fact = f"{place}: no column named '{column}'. {suggest(column, shown)}"
        super().__init__(f"{fact} {advice}")
        self.cause = fact if advice == _NAMED_BY else str(self)
        """Without the usual advice, for a reader whose columns are named otherwise."""

    def __reduce__(self) -> tuple[Any, ...]:
        return TzooError, self.args


class Row(NamedTuple):
    """The cells of the wanted columns."""

    file: Path
    place: str
    """The file, with the line that the row begins on or the row's number."""
    columns: Sequence[str]
    cells: list[Any]
    whole: Mapping[str, Any] = {}
    """Every cell by its column's name, if that was asked for."""
    lines: Mapping[int, Sequence[str]] = {}
    """Where quotes join several lines: the wanted cells of each that could be a row by itself."""

    def text(self, index: int) -> str:
        """A cell that holds one value, as text."""
        cell = self.cells[index]
        if isinstance(cell, list | dict | bytes):
            if cell == NO_LABEL:
                return "-1"
            column = self.columns[index]
            field = (
                f", such as '{column}.{next(iter(cell))}'" if type(cell) is dict and cell else ""
            )
            raise TzooError(
                f"{self.place}: '{column}' holds {type(cell).__name__} {str(cell)[:40]}. "
                f"Name a column that holds one text or value in each row{field}."
            )
        if cell is None or cell != cell:  # NaN is how pandas writes a missing value
            return ""
        return json.dumps(cell) if isinstance(cell, bool) else str(cell)

    def items(self, index: int) -> list[Any]:
        """A cell that holds a list, or values separated by spaces."""
        cell = self.cells[index]
        return cell if isinstance(cell, list) else self.text(index).split()


def is_delimited(file: Path) -> bool:
    return suffix_of(file) not in (".parquet", *_JSON)


def read_rows(
    file: Path,
    columns: Sequence[str],
    encoding: str = "utf-8",
    header: bool = True,
    whole: bool = False,
) -> Iterator[Row]:
    """Every row that is not empty. Column names match whatever their case and spacing.

    A dot leads into a nested field. Without a `header`, columns are numbers, from 0.
    `whole` gives every cell, and the empty rows between others, so that results line up.
    """
    suffix = suffix_of(file)
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise TzooError(f"{file}: spreadsheets are not read. Save the sheet as CSV in UTF-8.")
    if is_delimited(file):
        yield from _delimited(file, columns, encoding, header, whole)
        return
    if not header:
        raise TzooError(f"{file}: its columns have names, so header: false does not apply.")
    records = _parquet(file, columns, whole) if suffix == ".parquet" else _json(file, encoding)
    for place, record in records:
        yield row_of(record, columns, file, place)


def has_columns(file: Path, columns: Sequence[str], encoding: str = "utf-8") -> bool:
    try:
        next(read_rows(file, columns, encoding), None)
    except MissingColumn:
        return False
    return True


def row_of(record: Mapping[str, Any], columns: Sequence[str], file: Path, place: str) -> Row:
    return Row(file, place, columns, [_field(record, column, place) for column in columns], record)


def _matches(column: str, names: Sequence[str], place: str) -> int | None:
    exact = [i for i, name in enumerate(names) if name == column]
    found = exact or [i for i, name in enumerate(names) if folded(name) == folded(column)]
    if len(found) > 1:
        raise TzooError(f"{place}: two columns are named '{column}'. Rename one.")
    return found[0] if found else None


def outer_column(column: str, names: Sequence[str], place: str) -> tuple[str, str]:
    """The longest start of a dotted `column` that is one of `names`, and the rest."""
    start = column
    while start:
        if (index := _matches(start, names, place)) is not None:
            return names[index], column[len(start) + 1 :]
        start = start.rpartition(".")[0]
    raise MissingColumn(place, column, names)


def _field(value: Any, column: str, place: str) -> Any:
    while column and value is not None:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, Mapping):
            raise TzooError(f"{place}: {str(value)[:40]!r} is one value, with no field '{column}'.")
        name, column = (column, "") if column in value else outer_column(column, list(value), place)
        value = value[name]
    return value


def _parquet(file: Path, columns: Sequence[str], whole: bool) -> Iterator[tuple[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            schema = table.schema_arrow
            names = list(
                dict.fromkeys(outer_column(it, schema.names, str(file))[0] for it in columns)
            )
            classes = _class_columns(schema.metadata or {}) & set(names)
            batches = table.iter_batches(1024, columns=None if whole else names)
            for number, row in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
                yield f"{file}, row {number}", row | {name: _marked(row[name]) for name in classes}
    except (ArrowException, OSError) as error:
        raise TzooError(f"{file}: cannot be read as Parquet: {error}") from None


def _features(metadata: Mapping[bytes, bytes]) -> dict[str, Any]:
    """The types of the columns, if Hugging Face wrote the file."""
    with suppress(LookupError, ValueError, TypeError):
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    return {}


def _class_columns(metadata: Mapping[bytes, bytes]) -> set[str]:
    """Those that Hugging Face wrote as a `ClassLabel`, or as a list of them."""
    features = _features(metadata)
    return {name for name in features if '"ClassLabel"' in json.dumps(features[name])}


def class_names(file: Path, column: str) -> list[str]:
    """What the numbers in a Parquet file's `ClassLabel` column stand for, if it is one."""
    from pyarrow import ArrowException, parquet

    with suppress(ArrowException, OSError, LookupError, TypeError, AttributeError):
        features = _features(parquet.read_schema(file).metadata or {})
        if (index := _matches(column, [*features], str(file))) is not None:
            kind = [*features.values()][index]
            kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            return [*map(str, kind["names"])]
    return []


def _marked(label: Any) -> Any:
    return [*map(_marked, label)] if isinstance(label, list) else NO_LABEL if label == -1 else label


def _json(file: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """The objects of JSON Lines, of one array, or of SQuAD's articles."""
    if opens_squad(next(iter(read_chunks(file, encoding)), "")):
        yield from squad_rows(_parsed("".join(read_chunks(file, encoding)), file, 1), file)
        return
    for number, line in enumerate(read_lines(file, encoding), 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        if line.startswith("["):
            break
        yield f"{file}:{number}", _object(_parsed(line, file, number), f"{file}:{number}")
    else:
        return
    for number, item in enumerate(_parsed("".join(read_chunks(file, encoding)), file, 1), 1):
        yield f"{file}, row {number}", _object(item, f"{file}, row {number}")


def _parsed(text: str, file: Path, line: int) -> Any:
    try:
        value = json.loads(text, strict=False)
        if re.search(r"\\u[dD]", text):  # half of a surrogate pair is valid JSON, but no text
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", None) or getattr(error, "reason", error)
        raise TzooError(
            f"{file}:{line + getattr(error, 'lineno', 1) - 1}: not JSON Lines, nor one array "
            f"({cause}). Write one whole object on each line, or one array of objects."
        ) from None
    return value


def _object(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TzooError(
            f'{place}: {json.dumps(value)[:40]} is no object. Write each row as {{"text": ...}}.'
        )
    return value


def _delimited(
    file: Path, columns: Sequence[str], encoding: str, header: bool, whole: bool
) -> Iterator[Row]:
    table = Delimited.headed(file, encoding, columns) if header else Delimited.bare(file, encoding)
    names, separator = table.names, table.separator
    wanted = [_position(column, table, header) for column in columns]
    for line, cells in table.records(keep_empty=whole):
        place = f"{file}:{line}"
        if any(cell.strip() for cell in cells[len(names) :]) or len(cells) <= max(wanted):
            raise TzooError(
                f"{place}: {'the header has' if header else 'most rows have'} {len(names)} cells "
                f"and this row has {len(cells)}. Complete or remove the row, and quote any text "
                f"that holds {separator!r}."
            )
        if header and len(names) > 1 and all(cells[i].lstrip("\ufeff") == names[i] for i in wanted):
            raise TzooError(f"{place}: repeats the header. Remove this line.")
        joined = enumerate(table.physical_lines(cells), line)
        yield Row(
            file,
            place,
            columns,
            [cells[index].strip() for index in wanted],
            _by_name(names, cells) if whole else {},
            {n: [own[i].strip() for i in wanted if len(own) == len(names)] for n, own in joined},
        )


def _by_name(names: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for index, name in enumerate(names):
        named[f"{name}.{index}" if name in named else name] = "".join(cells[index : index + 1])
    return named


def _position(column: str, table: Delimited, header: bool) -> int:
    place = f"{table.file}:{table.above or 1}"
    if (index := _matches(column, table.names, place)) is not None:
        return index
    if not header:
        raise TzooError(
            f"{place}: with header: false the columns are the numbers 0 to {len(table.names) - 1}, "
            f"not '{column}'. Number each, as in text: 1 and label: 0."
        )
    raise MissingColumn(
        place,
        column,
        table.names,
        f"{_NAMED_BY} If the file has no header, set data.header=false and give the columns by "
        "number, from 0. A word and its tag on each line are data.type=conll.",
    )
