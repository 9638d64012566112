"""A trained model's inputs from a table, which is read as its training data was."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tzoo.core.errors import TzooError
from tzoo.data.delimited import Delimited, folded
from tzoo.data.files import suffix_of
from tzoo.data.graphs import Graph
from tzoo.data.images import ImageFile, image_in
from tzoo.data.layout import Layout, optional_cell
from tzoo.data.rows import TABLE_SUFFIXES, MissingColumn, Row, is_delimited, read_rows, row_of
from tzoo.data.snapshot import is_frame


class InputTable(NamedTuple):
    inputs: list[Any]
    """For each row: a text, a pair of texts, a list of words or messages, an image or a graph."""
    rows: list[dict[str, Any]]
    """Every cell of each row, by its column's name."""


def is_table(given: Any, layouts: Sequence[Layout] = ()) -> bool:
    """A DataFrame, or a file that has a table's suffix or begins as one of `layouts` does."""
    if not isinstance(given, Path):
        return is_frame(given)
    return suffix_of(given) in TABLE_SUFFIXES or any(_begins_as(given, each) for each in layouts)


def _begins_as(file: Path, layout: Layout) -> bool:
    """Plain lines hold commas too, so only tabs or a header on the first line tell a table."""
    try:
        if layout.header:
            table = Delimited.headed(file, layout.encoding, layout.columns)
        else:
            table = Delimited.bare(file, layout.encoding)
    except TzooError:  # it is empty, or no text
        return False
    tabbed = table.separator == "\t" and len(table.names) > 1
    named = {*map(folded, layout.columns)} <= {*map(folded, table.names)}
    return named and (tabbed or (layout.header and table.above == 1))


def read_inputs(table: Any, layouts: Sequence[Layout] = ()) -> InputTable:
    """The rows of a file or a DataFrame, by the one of a model's `layouts` that fits it."""
    layout = fitting_layout(table, layouts)
    rows = list(input_rows(table, layout))
    return InputTable([input_of(row, layout) for row in rows], [dict(row.whole) for row in rows])


def fitting_layout(
    table: Any,
    layouts: Sequence[Layout],
    images: bool = False,
    columns: Sequence[str] | None = None,
    prefix: str | None = None,
) -> Layout:
    """The one of `layouts` whose columns the table has. Only its first row is read.

    `columns` replaces those of training. `prefix` chooses among the sets of a mix.
    """
    layouts = layouts or [Layout(("image",), "image") if images else Layout(("text",))]
    if prefix is not None:
        chosen = [each for each in layouts if each.prefix.strip() == prefix.strip()]
        layouts = chosen or [replace(each, prefix=prefix) for each in layouts]
    if columns:
        header = not all(column.isdigit() for column in columns)
        layouts = [replace(each, columns=tuple(columns), header=header) for each in layouts]
    top = table.head(1) if is_frame(table) else table
    fitting, missing = [], []
    for layout in dict.fromkeys(layouts):
        try:
            next(_rows(top, layout), None)
            fitting.append(layout)
        except MissingColumn as error:
            missing.append(error)
    if not fitting:
        raise _lacking(missing[0])
    if len(fitting) > 1:
        listed = ", ".join(repr(layout.prefix) for layout in fitting)
        raise TzooError(f"this model reads a table after any of the prefixes {listed}. Choose one.")
    return fitting[0]


def input_rows(table: Any, layout: Layout) -> Iterator[Row]:
    """Each row with all of its cells, the empty rows between others included."""
    try:
        yield from _rows(table, layout)
    except MissingColumn as error:
        raise _lacking(error) from None


def _lacking(error: MissingColumn) -> TzooError:
    return TzooError(f"{error.cause} The model reads that column; rename yours, or name it.")


def _rows(table: Any, layout: Layout) -> Iterator[Row]:
    if not is_frame(table):
        file = Path(table)
        header = layout.header or not is_delimited(file)
        return read_rows(file, layout.columns, layout.encoding, header, whole=True)
    records = table.astype(object).where(table.notna(), None).rename(columns=str).to_dict("records")
    rows = (
        row_of(record, layout.columns, Path("frame"), f"row {number}")
        for number, record in enumerate(records, 1)
    )
    # pandas holds a list that came from Parquet as an array.
    return (
        row._replace(cells=[it.tolist() if hasattr(it, "tolist") else it for it in row.cells])
        for row in rows
    )


def input_of(row: Row, layout: Layout) -> Any:
    if layout.holds == "image":
        if hasattr(row.cells[0], "getbands"):  # a PIL image
            return row.cells[0]
        content = image_in(row)
        return content if isinstance(content, Path) else ImageFile(content, None, row.place).open()
    if layout.holds == "graph":
        return Graph.of_row(row)._asdict()
    if layout.holds == "words":
        return [str(word).strip() for word in row.items(0)]
    texts = layout.texts(row)
    if layout.holds == "chat" and any(texts) and (system := optional_cell(row, "system")):
        asked = {"role": "user", "content": layout.joined(texts)}
        return [{"role": "system", "content": system}, asked]
    return (
        texts if layout.holds in ("text", "question") and len(texts) > 1 else layout.joined(texts)
    )
