"""From the labels in a file to class indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tzoo.core.errors import TzooError, suggest
from tzoo.data.class_names import distinct

Placed = tuple[str | tuple[str, ...], object]
"""A label or a row's set of labels, and where it was written."""


class MultiHot:
    """Sets of classes, stored sparsely. Indexed by rows, it gives (rows, classes) of 0 and 1."""

    def __init__(self, sets: Sequence[Sequence[int]], classes: int) -> None:
        from scipy import sparse

        indices, ends = np.fromiter(chain(*sets), np.int64), np.cumsum([0, *map(len, sets)])
        flags = np.ones(len(indices), bool)
        self.matrix = sparse.csr_array((flags, indices, ends), (len(sets), classes))

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.matrix[rows].toarray().astype(np.float32)

    def counts(self) -> np.ndarray:
        return np.bincount(self.matrix.indices, minlength=self.matrix.shape[1])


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
            if isinstance(label, tuple):  # the rarest of many labels may fall in any split
                for each in label:
                    first["train" if "train" in first else name].setdefault(each, place)
            else:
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


def answer_array(answers: Sequence[Any], labels: tuple[str, ...] | None) -> Any:
    """Class indices, a `MultiHot` of label sets, or without `labels` a regression's numbers."""
    if labels is None:
        return np.array(answers, np.float64)
    index = label_index(labels)
    if answers and isinstance(answers[0], tuple):
        return MultiHot([sorted({*map(index, answer)}) for answer in answers], len(labels))
    return np.array([index(answer) for answer in answers], np.int64)


def absent_labels(answers: Sequence[Any], labels: tuple[str, ...]) -> list[str]:
    """Those that no answer holds."""
    held = {each for it in set(answers) for each in (it if isinstance(it, tuple) else [it])}
    classes = {*map(label_index(labels), held)}
    return [label for index, label in enumerate(labels) if index not in classes]


def rarest_labels(answers: Sequence[tuple[str, ...]]) -> list[str | None]:
    """Each set's rarest label, by which sets are stratified, so that rare labels are spread."""
    counts = Counter(chain(*answers))
    return [min(answer, key=counts.__getitem__, default=None) for answer in answers]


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
