"""The ways in which tables hold several labels for a row."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tzoo.core.errors import TzooError
from tzoo.data.label_lists import label_lists
from tzoo.data.rows import Row

_FLAGS = dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "y", "x"), True)
_FLAGS |= dict.fromkeys(("0", "0.0", "0,0", "false", "no", "n"), False)
_BRACKETED = re.compile(r"\[.*\]|\(.*\)|\{.*\}|set\(\)", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ALL_QUOTED = re.compile(rf"\s*(?:(?:{_QUOTED})[\s,]*)+")


def _spelled(cell: Any) -> str:
    return "" if cell is None or cell != cell else str(cell).strip()


def _flag(cell: Any) -> bool | None:
    return _FLAGS.get(_spelled(cell).lower())


def flag_columns(rows: Iterable[Mapping[str, Any]], markers: Collection[str]) -> list[str]:
    """The columns of 0 and 1. One with a few other values is among them, to be refused later."""
    filled, flags = Counter[str](), Counter[str]()
    for name, cell in (item for row in rows for item in row.items()):
        text = "an image or list" if isinstance(cell, bytes | dict | list) else _spelled(cell)
        filled[name] += bool(text) and text not in markers
        flags[name] += _flag(text) is not None
    return [name for name in filled if 2 * flags[name] > filled[name]]


def from_columns(rows: Sequence[Row], count: int) -> list[list[str]]:
    """The names of the flagged ones among each row's last `count` columns."""
    # Where a column writes its zeros, an empty cell may well mean that nobody has checked.
    writes_zeros = [any(_flag(row.cells[at]) is False for row in rows) for at in range(-count, 0)]
    found = []
    for row in rows:
        cells = list(zip(row.columns[-count:], row.cells[-count:], writes_zeros, strict=True))
        for name, cell, explicit in cells:
            if _flag(cell) is None and (explicit or _spelled(cell)):
                raise TzooError(
                    f"{row.place}: '{name}' is '{_spelled(cell)[:40]}', not 0 or 1. Correct it, "
                    f'leave such rows out with data.no_label=["{_spelled(cell)[:40]}"], or list '
                    "the labels' columns in data.label."
                )
        found.append([name for name, cell, _ in cells if _flag(cell)])
    return found


def from_cells(
    rows: Sequence[Row], separator: str | None, known: Sequence[str]
) -> tuple[list[list[str]], str | None]:
    """The labels in each row's last cell, and the separator that texts were split at, if any.

    A text that is one of the `known` labels is never split.
    """
    texts = {row.cells[-1].strip(): row for row in rows if isinstance(row.cells[-1], str)}
    texts.pop("", None)
    if texts and not separator and all(map(_BRACKETED.fullmatch, texts)):
        parts = {text: _written_list(text) for text in texts}
    else:
        lists = {text: row for text, row in texts.items() if text not in known}
        mark = separator or _separator(lists, known)
        parts = {text: _split(text, mark if text in lists else None) for text in texts}
        if not separator:
            _refuse_other_separators(parts, texts, known)
        separator = mark
    cells = (row.cells[-1] for row in rows)
    listed = (parts.get(cell.strip()) if isinstance(cell, str) else cell for cell in cells)
    found = [_items(cell, row) for cell, row in zip(listed, rows, strict=True)]
    return _from_vectors(found, known) or found, separator


def _written_list(text: str) -> Any:
    """A list as JSON, Python, NumPy or PostgreSQL writes it into a cell."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    inner = re.sub(r"np\.\w+\((.*?)\)(?=,|$)", r"\1", text.removeprefix("set")[1:-1])
    if _ALL_QUOTED.fullmatch(inner):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, inner)]
    if re.fullmatch(r"[\d.\s]*", inner):
        return [number.removesuffix(".") for number in inner.split()]
    return next(csv.reader([" ".join(inner.splitlines())], skipinitialspace=True))


def _split(text: str, separator: str | None) -> list[str]:
    return [text] if separator is None else text.split(None if separator == " " else separator)


def _separator(texts: Mapping[str, Row], known: Sequence[str]) -> str | None:
    for mark in "|;\n,":  # in this order, since a label's name may well hold a comma
        if any(mark in text for text in texts):
            return mark
    words = Counter(word for text in texts for word in set(text.split()))
    if not (spaced := [text for text in texts if text.split()[1:]]):
        return None
    # Labels combine, so that there are more different cells than words. Names do not.
    if len(words) < len(texts) or words.keys() <= {*known, *texts} or "".join(words).isdigit():
        return " "
    for text in (text for text in spaced if any(words[word] > 1 for word in text.split())):
        raise _ambiguous(texts[text], text)
    return None


def _refuse_other_separators(
    parts: Mapping[str, list[str]], rows: Mapping[str, Row], known: Sequence[str]
) -> None:
    """Raises if what has been split still holds lists, which would become labels of their own."""
    cell_of = {part.strip(): text for text, each in parts.items() for part in each if part.strip()}
    for label in (label for label in label_lists([*cell_of]) if label not in known):
        raise _ambiguous(rows[cell_of[label]], label)


def _ambiguous(row: Row, text: str) -> TzooError:
    return TzooError(
        f"{row.place}: '{text[:40]}' may be one label or several. Part all labels by the same "
        'mark, and name it, as in data.label_separator="|" or " ".'
    )


def _items(cell: Any, row: Row) -> list[str]:
    if isinstance(cell, dict) and all(
        _flag(it) is not None for it in cell.values() if _spelled(it)
    ):
        cell = [name for name, flag in cell.items() if _flag(flag)]
    items = cell if isinstance(cell, list) else [cell]
    if any(isinstance(item, list | dict | bytes) for item in items):
        raise TzooError(
            f"{row.place}: '{row.columns[-1]}' holds {str(cell)[:40]}. Give a list of labels."
        )
    return [text for text in map(_spelled, items) if text]


def _from_vectors(found: list[list[str]], known: Sequence[str]) -> list[list[str]] | None:
    """Lists such as `[0, 1, 1]`, all of one length, have a flag for each label, by its number."""
    widths, values = {*map(len, found)}, {item for each in found for item in each}
    if len(widths) != 1 or (width := min(widths)) < 2 or None in map(_flag, values):
        return None
    numbers = [*map(str, range(width))]
    names = known if len(known) == width and set(known).isdisjoint(numbers) else numbers
    return [[name for name, it in zip(names, each, strict=True) if _flag(it)] for each in found]
