"""The `train`, `val` and `test` options, and which files each of them stands for."""

import re
from collections.abc import Callable, Hashable, Mapping
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import Options
from tzoo.data.base import Needs
from tzoo.data.draw import stratified_order
from tzoo.data.files import Files, identity_of, walk
from tzoo.data.snapshot import is_dataset, snapshot

T = TypeVar("T")
SPLITS = ("train", "val", "test")

Fraction = Annotated[float, Field(ge=0, lt=1)]


class HeldOut(Options):
    """Where the validation and test data come from."""

    val: Fraction | Files | None = 0.1
    """Files, or a fraction of the training data: the tail of a text, or a fixed draw of rows."""
    test: Fraction | Files | None = None
    """Like `val`, and scored once, after training."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_numbers(cls, given: Any) -> Any:
        for name in ("val", "test") if isinstance(given, Mapping) else ():
            value = given.get(name)
            if isinstance(value, str) and re.fullmatch(r"\s*\d*[.,]?\d+\s*%?\s*", value):
                if not (getattr(value, "folder", Path()) / value).exists():
                    raise OptionError(
                        name,
                        f"'{value}' is text, so it would name a file. Write a fraction as a plain "
                        "number without quotes, as in 0.2",
                    )
            elif isinstance(value, int | float) and not 0 <= value < 1:
                raise OptionError(
                    name,
                    f"{value} is no fraction of the training data. Give a share from 0 to below 1, "
                    "as in 0.05 for 5%, or name a file",
                )
        return given

    @model_validator(mode="after")
    def _leave_training_data(self) -> Self:
        if sum(self.fractions().values()) >= 1:
            raise OptionError("test", "val and test leave nothing to train on; lower one")
        return self

    def fractions(self) -> dict[str, float]:
        given = {"val": self.val, "test": self.test}
        return {name: share for name, share in given.items() if isinstance(share, float) and share}

    def files(self) -> dict[str, Any]:
        """The splits that have files of their own."""
        given = {name: getattr(self, name, None) for name in SPLITS}
        return {name: at for name, at in given.items() if at and not isinstance(at, float)}


class UserFiles(HeldOut):
    """Splits of a user's own data."""

    train: Files | None = None
    """A file, folder or glob, or a list of them; from Python, a data set. Unset to evaluate."""

    @model_validator(mode="before")
    @classmethod
    def _take_datasets(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        stored = {name: snapshot(given[name]) for name in SPLITS if is_dataset(given.get(name))}
        return {**given, **stored}

    @model_validator(mode="before")
    @classmethod
    def _hold_out_only_from_training(cls, given: Any) -> Any:
        untrained = isinstance(given, Mapping) and given.get("train") is None
        return {"val": None, **given} if untrained else given

    @model_validator(mode="after")
    def _need_some_files(self) -> Self:
        if self.train is None and (self.fractions() or not self.files()):
            raise OptionError("train", "this key is required, unless val or test names files")
        return self


class SplitFiles(NamedTuple):
    """A path as it was given for a split, and the files that are read for it."""

    split: str
    path: Path
    names: list[str]

    @property
    def files(self) -> list[Path]:
        return [*map(Path, self.names)]


def listing(given: Mapping[str, Files], needs: Needs) -> list[SplitFiles]:
    """Each file goes to one split: a folder or a glob leaves out the files of the others."""
    listed = [
        SplitFiles(name, path, walk(path))
        for name, paths in given.items()
        for path in (paths if isinstance(paths, tuple) else (paths,))
    ]
    if needs.format == 1 or len(given) == 1:
        return listed
    ids = [[*map(identity_of, each.names)] for each in listed]
    sets = [set(each) for each in ids]
    left_out: list[set[tuple[int, int]]] = [set() for _ in listed]
    for (i, first), (j, second) in combinations(enumerate(listed), 2):
        if first.split == second.split or not (shared := sets[i] & sets[j]):
            continue
        if sets[i] != sets[j]:
            left_out[j if sets[i] < sets[j] else i] |= shared
        elif needs.trains:  # evaluation may score any file, and reports its overlap
            raise TzooError(
                f"{second.path}: is named for both data.{first.split} and data.{second.split}. "
                f"Give each its own files, or make data.{second.split} a fraction such as 0.1."
            )
    return [
        each._replace(names=[f for f, id_ in zip(each.names, own, strict=True) if id_ not in out])
        for each, own, out in zip(listed, ids, left_out, strict=True)
    ]


def files_by_split(given: Mapping[str, Files], needs: Needs) -> dict[str, list[Path]]:
    listed = listing(given, needs)
    found = {name: [f for it in listed if it.split == name for f in it.files] for name in given}
    for name in (name for name, files in found.items() if not files):
        raise TzooError(f"data.{name}: all of its files belong to other splits. Give it its own.")
    return found


def hold_out(
    splits: dict[str, list[T]],
    fractions: Mapping[str, float],
    stratum: Callable[[T], Hashable] = lambda _: None,
) -> dict[str, list[T]]:
    """The split of format 1. Unlike `Pool`, it ignores duplicates and the model's history."""
    if not fractions:
        return splits
    order, members = stratified_order([stratum(row) for row in splits["train"]])
    drawn, start = {}, 0
    for name, count in wanted_rows(fractions, len(order), len(members)).items():
        drawn[name], start = np.sort(order[start : start + count]), start + count
    return with_drawn(splits, drawn | {"train": np.sort(order[start:])})


def wanted_rows(fractions: Mapping[str, float], rows: int, strata: int) -> dict[str, int]:
    wanted = {name: max(1, round(share * rows)) for name, share in fractions.items()}
    if sum(wanted.values()) > rows - strata:
        name = list(wanted)[-1]
        raise TzooError(
            f"data.{name}: {rows} rows are too few to hold out {sum(wanted.values())} and still "
            f"train on every label. Add rows, give data.{name} a file, or set it to 0."
        )
    return wanted


def with_drawn(splits: dict[str, list[T]], drawn: Mapping[str, np.ndarray]) -> dict[str, list[T]]:
    """Moves the training rows into the splits that `drawn` lists their indices under."""
    moved: dict[str, list[T]] = {**splits, "train": []}
    for name, rows in drawn.items():
        if len(rows):
            moved[name] = [*moved.get(name, []), *(splits["train"][row] for row in rows)]
    return {name: moved[name] for name in SPLITS if name in moved}
