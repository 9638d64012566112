"""From the labels in a file to class indices."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tzoo.core.errors import TzooError, suggest
from tzoo.data.class_names import distinct

Placed = tuple[str, object]
"""A label, and where it was written."""


def _whole(label: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", label)


def _all_whole(labels: Iterable[str]) -> bool:
    """Whether `1.0` may be read as `1`. Beside `1.5` or `1.00` it may be a distinct code."""
    return not any(re.fullmatch(r"-?\d+[.,]\d+", _whole(label)) for label in labels)


def renamed(label: str, names: Mapping[str, str]) -> str:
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
    classes = _classes(known)
    for places in first.values():
        for label in sorted(places.keys() - classes.keys()):
            if label in known:
                choices = [f"'{label} ({i})'" for i, name in enumerate(known) if name == label]
                raise TzooError(
                    f"{places[label]}: the model has {len(choices)} classes named '{label}'. "
                    f"Write {' or '.join(choices)}, or the index alone."
                )
            raise TzooError(
                f"{places[label]}: {owner} has no label '{label}'. {suggest(label, known[:50])}"
            )
    return known


def _classes(labels: tuple[str, ...]) -> dict[str, int]:
    """The class of each name. Classes that share one go by `crane (134)`, or by their index."""
    names = distinct(labels)
    shared = {str(index): index for index, name in enumerate(names) if name != labels[index]}
    return shared | {name: index for index, name in enumerate(names)}


def answer_array(answers: Sequence[Any], labels: tuple[str, ...] | None) -> np.ndarray:
    """Class indices, or without `labels` the numbers of a regression."""
    if labels is None:
        return np.array(answers, np.float64)
    index = label_index(labels)
    return np.array([index(answer) for answer in answers], np.int64)


def label_index(labels: tuple[str, ...]) -> Callable[[str], int]:
    """The class of each label that `label_set` has accepted."""
    index = _classes(labels)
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
