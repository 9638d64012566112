"""From the labels in a file to class indices."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, Literal

import numpy as np
from pydantic import field_validator

from tzoo.core.errors import TzooError, suggest
from tzoo.core.options import Options
from tzoo.data.base import Form
from tzoo.data.files import Encoding
from tzoo.data.rows import Row

Placed = tuple[str, object]
"""A label, and where it was written."""


def _whole(label: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", label)


def _all_whole(labels: Iterable[str]) -> bool:
    """Then `1.0` is a spreadsheet's `1`. Beside `1.5` or `1.00` it may be a code of its own."""
    return not any(re.fullmatch(r"-?\d+[.,]\d+", _whole(label)) for label in labels)


def _rejoined(names: Mapping[Any, Any]) -> dict[Any, Any]:
    """A config nests `sci.med` under `sci`, and keeps a value of `sci` itself as its `type`."""
    flat = {}
    for label, name in names.items():
        if not isinstance(name, Mapping):
            flat[label] = name
            continue
        for rest, inner in _rejoined(name).items():
            flat[label if rest == "type" and len(name) > 1 else f"{label}.{rest}"] = inner
    return flat


class LabelColumn(Options):
    """How to read what a table's rows say is to be predicted."""

    label: str = "label"
    """The column to predict: a class, a number, a tag for each word, or a target text."""
    label_names: dict[str, str] = {}  # noqa: RUF012
    """Renames labels, as in `{0: negative, 1: positive}`."""
    decimal: Literal[".", ","] = "."
    """The decimal mark of the numbers in a regression."""
    encoding: Encoding = "utf-8"
    """How the files were saved."""

    @field_validator("label_names", mode="before")
    @classmethod
    def _rejoin_dotted_labels(cls, given: Any) -> Any:
        return _rejoined(given) if isinstance(given, Mapping) else given

    def answer(self, row: Row, form: Form) -> str | float:
        """The class or the number in a row's last cell."""
        if not (written := row.text(-1).strip()):
            raise TzooError(f"{row.place}: '{self.label}' is empty. Fill it in or remove the row.")
        if form != "numbers":
            return self.named(written)
        mark = re.escape(self.decimal if isinstance(row.cells[-1], str) else ".")
        plain = written.replace("\N{MINUS SIGN}", "-")
        spelled = re.fullmatch(rf"[-+]?(\d+({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?", plain)
        if spelled and abs(number := float(plain.replace(",", "."))) < 1e38:  # fits in float32
            return number
        raise TzooError(
            f"{row.place}: '{self.label}' is '{written[:40]}', which is no number with the decimal "
            f"mark '{self.decimal}'. Remove units and thousands separators, or set data.decimal."
        )

    def named(self, written: str) -> str:
        names, label = self.label_names, written.strip()
        if label not in names and _whole(label) in names and _all_whole(names):
            return names[_whole(label)]
        return names.get(label, label)


def label_set(
    splits: Mapping[str, Iterable[Placed]], known: tuple[str, ...] | None
) -> tuple[str, ...]:
    """The `known` labels of a trained model, or else those of the training split, in order."""
    first: dict[str, dict[str, object]] = {name: {} for name in splits}
    for name, labels in splits.items():
        for label, place in labels:
            first[name].setdefault(label, place)
    if _all_whole(chain(known or (), *first.values())):
        first = {
            name: {it if it in (known or ()) else _whole(it): at for it, at in places.items()}
            for name, places in first.items()
        }
    if known is None:
        if "train" not in first:
            raise TzooError("data.train: the labels come from it. Give it, or a trained model.")
        known, owner = tuple(sorted(first["train"], key=_natural)), "the training data"
        _check_distinct(first["train"])
    else:
        owner = "the model"
    for places in first.values():
        for label in sorted(places.keys() - set(known)):
            raise TzooError(
                f"{places[label]}: {owner} has no label '{label}'. {suggest(label, known[:50])}"
            )
    return known


def answer_array(answers: Sequence[Any], labels: tuple[str, ...] | None) -> np.ndarray:
    """Class indices, or without `labels` the numbers of a regression."""
    if labels is None:
        return np.array(answers, np.float64)
    index = label_index(labels)
    return np.array([index(answer) for answer in answers], np.int64)


def label_index(labels: tuple[str, ...]) -> Callable[[str], int]:
    """The class of each label that `label_set` has accepted."""
    index = {label: number for number, label in enumerate(labels)}
    return lambda label: index[label if label in index else _whole(label)]


def _natural(label: str) -> tuple[bool, float, str]:
    number = re.fullmatch(r"[-+]?\d+(\.\d+)?", label)
    return not number, float(label) if number else 0, label


def _check_distinct(places: Mapping[str, object]) -> None:
    spelled: dict[str, str] = {}
    for label, place in places.items():
        # Two spellings of one word are a slip that would split a class. Letters may differ in case.
        plain = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
        if len(plain) > 1 and (other := spelled.setdefault(plain, label)) != label:
            raise TzooError(
                f"{place}: the label '{label}' is another spelling of '{other}'. "
                "Write them alike, or tell them apart with data.label_names."
            )
    if len(places) == 1:
        raise TzooError(f"{place}: every training label is '{label}'. There must be two or more.")
