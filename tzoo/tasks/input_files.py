"""The inputs that a file or a DataFrame holds for a trained model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tzoo.core.errors import TzooError
from tzoo.data.conll import CONLL_SUFFIXES, Conll, holds_tagged_lines
from tzoo.data.files import suffix_of
from tzoo.data.inputs import is_table, read_inputs
from tzoo.data.rows import TABLE_SUFFIXES, is_delimited
from tzoo.models.base import Model

_SUFFIXES = {*TABLE_SUFFIXES, *CONLL_SUFFIXES, ".txt"}


def names_a_file(text: Any) -> bool:
    """Whether a text is the name of a file of inputs, and so was hardly meant as an input."""
    if not isinstance(text, str) or suffix_of(Path(text)) not in _SUFFIXES:
        return False
    return os.path.isfile(text)  # noqa: PTH113 (Path raises for a text that is too long)


def holds_rows(model: Model, given: Any) -> bool:
    """Whether `given` is a table, or a file of sentences with a word on each line."""
    return _holds_words(model, given) or is_table(given, model.layouts)


def table_inputs(
    model: Model, table: Any, columns: Sequence[str] | None = None, prefix: str | None = None
) -> list[Any]:
    """The rows of a file or a DataFrame, read as the model's training data was."""
    if not _holds_words(model, table):
        images = model.preprocess is not None
        return read_inputs(table, model.layouts, images, columns, prefix).inputs
    if prefix is not None or len(columns or ()) > 1:
        raise TzooError(f"{table}: holds words, so it takes one column and no prefix.")
    options = _conll_options(model) | ({"text": columns[0]} if columns else {})
    return Conll.model_validate(options | {"train": table}).words(table)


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
