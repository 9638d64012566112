"""The inputs that a file, a folder or a DataFrame holds for a trained model."""

import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from tzoo.core.errors import TzooError
from tzoo.data.conll import CONLL_SUFFIXES, Conll, holds_tagged_lines
from tzoo.data.delimited import Delimited
from tzoo.data.files import is_hidden, read_lines, suffix_of
from tzoo.data.image_index import image_suffixes
from tzoo.data.inputs import fitting_layout, input_of, input_rows, is_table
from tzoo.data.layout import Layout
from tzoo.data.rows import TABLE_SUFFIXES, is_delimited
from tzoo.data.snapshot import is_frame
from tzoo.models.base import Model

_SUFFIXES = {*TABLE_SUFFIXES, *CONLL_SUFFIXES, ".txt"}
_ARCHIVES = (".tar", ".tgz", ".zip")
_USUAL_COLUMNS: dict[str, tuple[str, ...]] = {"spans": ("question", "context")}
"""By what a model predicts, the columns that it reads unless it was trained on a table."""


class InputRow(NamedTuple):
    cells: Mapping[str, Any]
    """All of them, by their columns' names."""
    input: Callable[[], Any]
    """Gives what the model reads. An image is decoded only then."""
    place: str


class InputRows(NamedTuple):
    name: str
    read: Callable[[], Iterator[InputRow]]
    """Starts at the first row each time."""
    file: Delimited | Path | None = None
    """If the rows are those of a table's file."""

    def inputs(self) -> list[Any]:
        return [row.input() for row in self.read()]


def names_a_file(text: Any) -> bool:
    """Whether a text is the name of a file of inputs, and so was hardly meant as an input."""
    if not isinstance(text, str) or suffix_of(Path(text)) not in _SUFFIXES:
        return False
    return os.path.isfile(text)  # noqa: PTH113 (Path raises for a text that is too long)


def holds_rows(model: Model, given: Any) -> bool:
    """Whether `given` is a table, or a file of sentences with a word on each line."""
    return _holds_words(model, given) or is_table(given, model.layouts)


def reads_rows(model: Model, given: Any, columns: Sequence[str] | None, prefix: str | None) -> bool:
    """As `holds_rows`, but refuses `columns` and `prefix` for anything else."""
    if not (found := holds_rows(model, given)) and (columns or prefix is not None):
        raise TzooError("columns and prefix are for a table. Give a DataFrame, or the Path of one.")
    return found


def is_image_folder(model: Model, given: Any) -> bool:
    return bool(model.preprocess) and isinstance(given, str | Path) and os.path.isdir(given)  # noqa: PTH112


def table_inputs(
    model: Model, table: Any, columns: Sequence[str] | None = None, prefix: str | None = None
) -> list[Any]:
    """The rows of a file or a DataFrame, read as the model's training data was."""
    return _table_rows(model, table, columns, prefix).inputs()


def rows_of(
    model: Model,
    given: Any,
    columns: Sequence[str] | None = None,
    prefix: str | None = None,
    pairs: bool = False,
    seen_from: Path | None = None,
) -> InputRows:
    """The rows of a DataFrame, a table, a file of lines, a folder of images or a list of inputs.

    With `pairs`, a line holds two texts. The paths of images are shown as `seen_from` that folder.
    """
    given = Path(given).expanduser() if isinstance(given, str | Path) else given
    if model.preprocess and isinstance(given, Path) and suffix_of(given) in _ARCHIVES:
        raise TzooError(f"{given}: predict reads no archives. Unpack it, and name the folder.")
    is_read_as_rows = reads_rows(model, given, columns, prefix)
    if is_read_as_rows and not (pairs and not columns and _holds_bare_pairs(model, given)):
        rows = _table_rows(model, given, columns, prefix)
        if pairs and any(isinstance(row.input(), str) for row in islice(rows.read(), 1)):
            raise TzooError(f"{given}: --pairs needs two columns. Name each with --column.")
        return rows

    def read() -> Iterator[InputRow]:
        is_file = isinstance(given, Path) and not is_image_folder(model, given)
        inputs = _lines(given, pairs) if is_file else with_folders_listed(model, given)
        for number, each in enumerate(inputs, 1):
            place = f"{given}:{number}" if is_file else f"input {number}"
            yield InputRow(_cells(model, each, seen_from), partial(_same, each), place)

    return InputRows(str(given) if isinstance(given, Path) else "the list of inputs", read)


def with_folders_listed(model: Model, inputs: Any) -> Iterator[Any]:
    """One input or several. For a model of images, a folder stands for all the images in it."""
    is_one = isinstance(inputs, str | Path | dict) or not hasattr(inputs, "__iter__")
    for each in [inputs] if is_one else inputs:
        if not is_image_folder(model, each):
            yield each
        elif first := next(images := _images_in(Path(each), image_suffixes()), None):
            yield from chain([first], images)
        else:
            raise TzooError(
                f"{each}: holds no images. Check the path, or name one table of images in it."
            )


def _images_in(folder: Path, suffixes: Container[str]) -> Iterator[str]:
    """By name. Only the names in the folders on the way are held, not those of the whole tree."""
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (a Path takes five times the memory)
        if is_hidden(name):
            continue
        if (path := folder / name).is_dir():
            yield from _images_in(path, suffixes)
        elif path.suffix.lower() in suffixes:
            yield str(path)


def _cells(model: Model, given: Any, seen_from: Path | None) -> dict[str, Any]:
    if not model.preprocess:
        names = _USUAL_COLUMNS.get(model.predicts, ("first", "second"))
        return dict(zip(names, given, strict=False)) if type(given) is tuple else {"text": given}
    if not isinstance(given, str | Path):
        return {"image": "(image)"}
    # A table's paths start in its own folder, so that tzoo can read the written one again.
    shown = os.path.relpath(given, seen_from) if seen_from and str(given).strip() else str(given)
    return {"image": shown}


def _same(given: Any) -> Any:
    return given


def _table_rows(
    model: Model, table: Any, columns: Sequence[str] | None, prefix: str | None
) -> InputRows:
    if _holds_words(model, table):
        return _sentences(model, table, columns, prefix)
    usual = _USUAL_COLUMNS.get(model.predicts)
    layouts = model.layouts or ((Layout(usual, "question"),) if usual else ())
    layout = fitting_layout(table, layouts, model.preprocess is not None, columns, prefix)

    def read() -> Iterator[InputRow]:
        for row in input_rows(table, layout):
            yield InputRow(row.whole, partial(input_of, row, layout), row.place)

    if is_frame(table):
        return InputRows("the DataFrame", read)
    if not is_delimited(table):
        return InputRows(str(table), read, table)
    if layout.header:
        return InputRows(str(table), read, Delimited.headed(table, layout.encoding, layout.columns))
    return InputRows(str(table), read, Delimited.bare(table, layout.encoding))


def _sentences(
    model: Model, file: Path, columns: Sequence[str] | None, prefix: str | None
) -> InputRows:
    if prefix is not None or len(columns or ()) > 1:
        raise TzooError(f"{file}: holds words, so it takes one column and no prefix.")
    options = _conll_options(model) | ({"text": columns[0]} if columns else {})
    sentences = Conll.model_validate(options | {"train": file}).words(file)
    rows = [
        InputRow({"words": words}, partial(_same, words), f"{file}, sentence {number}")
        for number, words in enumerate(sentences, 1)
    ]
    return InputRows(str(file), rows.__iter__)


def _lines(file: Path, pairs: bool) -> Iterator[Any]:
    """Blank lines are inputs too, so that results stay aligned with the file."""
    for number, line in enumerate(read_lines(file), 1):
        if pairs and line.count("\t") != 1:
            raise TzooError(f"{file}:{number}: --pairs needs two texts with one tab between them.")
        yield tuple(line.split("\t")) if pairs else line


def _holds_bare_pairs(model: Model, file: Path) -> bool:
    """Whether the file is a TSV without a header that the model knows, so each line is a pair."""
    if suffix_of(file) not in (".tsv", ".txt"):
        return False
    cells = {cell.strip().lower() for cell in next(iter(read_lines(file)), "").split("\t")}
    usual = _USUAL_COLUMNS.get(model.predicts, ("text",))
    known = [layout.columns for layout in model.layouts] or [usual]
    return not any(cells >= {column.lower() for column in columns} for columns in known)


def _conll_options(model: Model) -> dict[str, Any]:
    options = dict(model.data_options)
    return options if options.pop("type", None) == "conll" else {}


def _holds_words(model: Model, given: Any) -> bool:
    if not (isinstance(given, Path) and model.predicts == "token_classes"):
        return False
    if suffix_of(given) in CONLL_SUFFIXES:
        return True
    if not ((options := _conll_options(model)) and is_delimited(given)):
        return False
    tags = {*(model.labels or ()), *options["label_names"]}
    return holds_tagged_lines(given, tags, options["encoding"])
