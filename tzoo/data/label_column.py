"""The options by which a table is read, and the checks of its column of labels."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from pydantic import Field, field_validator

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.data import label_sets
from tzoo.data.base import IGNORED, DataOptions, Form, Needs, ReadBy, Use
from tzoo.data.class_names import distinct
from tzoo.data.files import Encoding, suffix_of
from tzoo.data.label_lists import label_lists
from tzoo.data.labels import renamed
from tzoo.data.notices import unlearnt_label_notices
from tzoo.data.rows import NO_LABEL, Row, class_names, has_columns, read_rows

LABELLED: tuple[Use, ...] = ("classes", "label_sets", "tags", "pairs", "next_tokens")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_MANY_CLASSES = 20
_SAMPLED_ROWS = 10_000
_TOTALS = ("total", "totals", "grand total", "sum")
_SPLIT_AT_SPACES = Notice(
    "changed",
    "",
    'The labels in a cell are split at spaces. If they are names, set data.label_separator="|".',
)

LabelColumns = Annotated[tuple[str, ...], Field(min_length=2)]
_Separator = Annotated[str, Field(min_length=1)]


class TableOptions(DataOptions):
    """How a table was saved."""

    header: bool = True
    """`false` reads CSV and TSV files that have none; columns are then numbers, from 0."""
    encoding: Encoding = "utf-8"
    """How the files were saved."""

    def rows(self, files: Iterable[Path], columns: Sequence[str]) -> Iterator[Row]:
        for file in files:
            yield from read_rows(file, columns, self.encoding, self.header)

    def refuse_unread_for(self, files: Mapping[str, Sequence[Path]], needs: Needs) -> None:
        if all(suffix_of(file) == ".parquet" for each in files.values() for file in each):
            self.refuse_set(needs, ("encoding",), "Parquet holds UTF-8")


class LabelNames(DataOptions):
    """How the labels in a file are to be taken."""

    label_names: Annotated[dict[str, str], ReadBy(*LABELLED)] = {}  # noqa: RUF012
    """Renames labels, as in `{0: negative, 1: positive}`."""
    no_label: Annotated[tuple[str, ...], ReadBy(*LABELLED, "numbers")] = ()
    """Markers for a missing label, as in `["-"]`. Such rows are left out, such words unscored."""

    @field_validator("label_names", mode="before")
    @classmethod
    def _rejoin_dotted_labels(cls, given: Any) -> Any:
        return rejoined(given) if isinstance(given, Mapping) else given

    @field_validator("no_label", mode="before")
    @classmethod
    def _take_one_marker(cls, given: Any) -> Any:
        return (given,) if isinstance(given, str | int | float) else given

    def named(self, written: str) -> str:
        return renamed(written.strip(), self.label_names)

    def tag(self, written: Any, needs: Needs) -> str | None:
        """None for a word that has no label, which torch and `transformers` mark by -100."""
        ignored = needs.format > 1 and self.named(str(written)) in (str(IGNORED), f"{IGNORED}.0")
        unlabelled = ignored or written == NO_LABEL or str(written).strip() in self.no_label
        return None if unlabelled else self.named(str(written))

    def refuse_unused_names(self, written: Iterable[str], needs: Needs) -> None:
        """Raises if `label_names` matches no label. Evaluation may use files already renamed."""
        names = self.label_names
        if (
            names
            and needs.trains
            and not any(renamed(it, names) != it or it in names for it in written)
        ):
            self.refuse_set(needs, ("label_names",), "none of its keys is a label in the data")


class LabelColumn(LabelNames, TableOptions):
    """How to read what a table's rows say is to be predicted."""

    label: str | LabelColumns = "label"
    """The column to predict: a class, a number or several labels. Or a list of 0/1 columns."""
    label_separator: Annotated[_Separator | None, ReadBy("label_sets")] = None
    """What parts the labels in a cell. Unset, it is told from the column."""
    decimal: Annotated[Literal[".", ","], ReadBy("numbers")] = "."
    """The decimal mark of the numbers in a regression."""

    def refuse_unread(self, needs: Needs) -> None:
        super().refuse_unread(needs)
        if isinstance(self.label, tuple) and needs.form != "label_sets":
            raise TzooError(
                "data.label: this task predicts one column. Name one, or use multi_label."
            )

    def answer(self, row: Row, form: Form) -> str | float | tuple[str, ...]:
        """The class, the number or the set of labels in the last cell of one of `labelled_rows`."""
        if form == "label_sets":
            return row.cells[-1]
        if isinstance(row.cells[-1], list) and form == "classes":
            raise _several_labels(row, str(row.cells[-1]), "")
        if not (written := row.text(-1).strip()):
            raise TzooError(
                f"{row.place}: '{self.label}' is empty. Fill it in, remove the row, or leave such "
                'rows out with data.no_label=[""].'
            )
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

    def numbered(self, file: Path, column: Any, needs: Needs) -> dict[str, str]:
        """Parquet's names by number, unless `label_names` or the model goes by the numbers."""
        if suffix_of(file) != ".parquet" or needs.format == 1:
            return {}
        names = {str(n): name for n, name in enumerate(distinct(class_names(file, column)))}
        given = {*self.label_names} or {*(needs.labels or ())}
        return {} if given & names.keys() and given.isdisjoint(names.values()) else names

    def labelled_rows(
        self, files: Mapping[str, Sequence[Path]], columns: Sequence[Any], needs: Needs
    ) -> tuple[dict[str, list[Row]], list[Notice]]:
        """The rows of each split that have a label in the last of `columns`."""
        if needs.form == "label_sets":
            return self._rows_with_sets(files, columns[:-1], needs)
        splits = {name: list(self.rows(each, columns)) for name, each in files.items()}
        if needs.format == 1:
            return splits, []
        notices = self._drop_unlabelled(splits, 1)
        self._check_labels([row for rows in splits.values() for row in rows], needs)
        return splits, notices

    def _rows_with_sets(
        self, files: Mapping[str, Sequence[Path]], inputs: Sequence[str], needs: Needs
    ) -> tuple[dict[str, list[Row]], list[Notice]]:
        """Each row gets one last cell, the sorted tuple of its labels, however they were stored."""
        columns, notices = self._label_columns(next(iter(files.values())), inputs, needs)
        for column in set(columns) & set(inputs):
            raise TzooError(f"data.label: '{column}' is also the model's input. Name another.")
        splits = {name: list(self.rows(each, [*inputs, *columns])) for name, each in files.items()}
        notices += self._drop_unlabelled(splits, len(columns))
        rows = [row for each in splits.values() for row in each]
        if columns[1:]:
            self.refuse_set(needs, ("label_separator",), "each label has a column")
            sets = label_sets.from_columns(rows, len(columns))
            self._refuse_missing_columns(columns, needs)
            unused = (
                [] if "train" not in files or not needs.trains else {*columns}.difference(*sets)
            )
            notices += unlearnt_label_notices(sorted(unused))
        else:
            known = [*self.label_names, *(needs.labels or ())]
            sets, separator = label_sets.from_cells(rows, self.label_separator, known)
            names = {it: self.numbered(it, columns[0], needs) for it in {row.file for row in rows}}
            pairs = zip(rows, sets, strict=True)
            sets = [[names[row.file].get(it, it) for it in each] for row, each in pairs]
            cells = {row.cells[-1]: row for row in rows if isinstance(row.cells[-1], str)}
            _refuse_swallowed_rows(rows, cells, needs.form)
            notices += [_SPLIT_AT_SPACES] * (separator == " " and not self.label_separator)
        self.refuse_unused_names({label for each in sets for label in each}, needs)
        if needs.trains and rows and not any(sets):
            raise TzooError(f"data.label: no row has a label in {', '.join(columns)}. Check it.")
        named = iter([tuple(sorted({*map(self.named, each)})) for each in sets])
        return {
            name: [row._replace(cells=[*row.cells[: len(inputs)], next(named)]) for row in each]
            for name, each in splits.items()
        }, notices

    def _label_columns(
        self, files: Sequence[Path], inputs: Sequence[str], needs: Needs
    ) -> tuple[list[str], list[Notice]]:
        """Those that are named. By default `label` or `labels`, or else all columns of 0 and 1."""
        if self.label != "label" or not self.header or suffix_of(files[0]) in (".tar", ".tgz"):
            return [self.label] if isinstance(self.label, str) else [*self.label], []
        for usual in ("label", "labels"):
            if has_columns(files[0], [*inputs, usual], self.encoding):
                return [usual], []
        top = islice(read_rows(files[0], inputs, self.encoding, whole=True), _SAMPLED_ROWS)
        rows = (row.whole for row in top)
        if needs.labels and not needs.trains:
            names = dict.fromkeys(name for row in rows for name in row)
            found = [name for name in names if self.named(name) in needs.labels]
        else:
            found = label_sets.flag_columns(rows, self.no_label)
        if len(found) < 2:
            return ["label"], []  # which is then reported as missing
        text = (
            f"The {len(found)} columns of 0 and 1 are the labels: {', '.join(found[:40])}. "
            "To choose others, list them in data.label."
        )
        return found, [Notice("changed", "", text)] * needs.trains

    def _refuse_missing_columns(self, columns: Sequence[str], needs: Needs) -> None:
        """A label that is scored without its column would count as absent from every row."""
        scored = () if needs.trains else needs.labels or ()
        for label in sorted({*scored} - {*map(self.named, columns)}):
            raise TzooError(f"data.label: the model's label '{label}' has no column. Add it.")

    def _drop_unlabelled(self, splits: dict[str, list[Row]], cells: int) -> list[Notice]:
        """Drops the rows where one of the last `cells` says that there is no label."""
        notices = []
        for name, rows in splits.items():
            splits[name] = [
                row for row in rows if not any(self._has_no_label(row, ~at) for at in range(cells))
            ]
            if rows and not splits[name]:
                raise TzooError(
                    f"data.{name}: its source marks every row as having no label, so it can be "
                    "neither learnt nor scored. Give labelled rows, or use `tzoo predict`."
                )
            if missing := len(rows) - len(splits[name]):
                text = f"{missing:,} of its {len(rows):,} rows have no label, and are left out."
                notices.append(Notice("cut", name, text))
        return notices

    def _has_no_label(self, row: Row, column: int) -> bool:
        cell = row.cells[column]
        if isinstance(cell, list | dict):
            return cell == NO_LABEL or (bool(cell) and all(each == NO_LABEL for each in cell))
        return bool(self.no_label) and row.text(column).strip() in self.no_label

    def _check_labels(self, rows: list[Row], needs: Needs) -> None:
        if needs.form == "tags":
            self.refuse_unused_names((str(tag) for row in rows for tag in row.items(-1)), needs)
            return
        single = [row for row in rows if not isinstance(row.cells[-1], list)]
        first = {row.text(-1).strip(): row for row in reversed(single)}
        self.refuse_unused_names(first, needs)
        _refuse_swallowed_rows(rows, first, needs.form)
        if needs.form == "numbers":
            self._refuse_totals(rows)
        if needs.form == "classes":
            # A label that the user or the model names is always accepted as a class.
            asked = {*self.label_names, *(needs.labels or ())}
            _refuse_continuous(first, len(single), asked)
            _refuse_several_labels(first, asked)

    def _number(self, row: Row) -> float:
        return cast(float, self.answer(row, "numbers"))

    def _refuse_totals(self, rows: list[Row]) -> None:
        """A spreadsheet's last row may sum the others, and would pass for a huge target."""
        for _, group in groupby(rows, lambda row: row.file):
            *others, last = group
            if len(others) > 2 and str(last.cells[0]).strip(" :").casefold() in _TOTALS:
                total = sum(self._number(row) for row in others)
                if total and math.isclose(self._number(last), total, rel_tol=1e-3):
                    raise TzooError(f"{last.place}: is the total of the rows above. Remove it.")


def rejoined(names: Mapping[Any, Any]) -> dict[Any, Any]:
    """Restores dotted labels. A config nests `sci.med` under `sci`, and `sci` itself as `type`."""
    flat = {}
    for label, name in names.items():
        if not isinstance(name, Mapping):
            flat[label] = name
            continue
        for rest, inner in rejoined(name).items():
            flat[label if rest == "type" and len(name) > 1 else f"{label}.{rest}"] = inner
    return flat


def _refuse_swallowed_rows(rows: list[Row], labels: Mapping[str, Row], form: Form) -> None:
    """Raises if two stray quotes seem to have merged several rows into one cell."""
    for row in (row for row in rows if row.lines):
        numbers = form == "numbers" and len(row.lines) > 2
        known = sum(
            bool(
                cells
                and cells[-1]
                and (cells[-1] in labels or (numbers and _NUMBER.fullmatch(cells[-1])))
            )
            for cells in row.lines.values()
        )
        # One of the lines holds the row's own label, and so proves nothing.
        if known > 1 and 2 * known > len(row.lines):
            raise TzooError(
                f"{row.place}: a quote opens here and closes on line {max(row.lines)}, which makes "
                f"one text of {len(row.lines)} lines that look like rows with their own labels. "
                'Quote each text that holds a quote, and write the quotes inside it as "".'
            )


def _refuse_continuous(labels: Mapping[str, Row], rows: int, asked: set[str]) -> None:
    if not asked.isdisjoint(labels) or not all(_NUMBER.fullmatch(label) for label in labels):
        return
    fractional = any(re.search(r"\.\d*[1-9]", label) for label in labels)
    many, mostly_once = len(labels) > _MANY_CLASSES, 2 * len(labels) > rows
    if (many and (fractional or mostly_once)) or (fractional and mostly_once and len(labels) > 5):
        row = [*labels.values()][-1]
        raise TzooError(
            f"{row.place}: '{row.columns[-1]}' holds {len(labels):,} different numbers in {rows:,} "
            "rows, which look continuous, not like classes. Use task: regression. If they are "
            "codes, name at least one in data.label_names."
        )


def _refuse_several_labels(labels: Mapping[str, Row], asked: set[str]) -> None:
    """One such cell that is named as a class shows that they all are classes."""
    if (lists := label_lists([*labels][::-1])) and asked.isdisjoint(lists):
        raise _several_labels(labels[lists[0]], lists[0])


def _several_labels(
    row: Row,
    cell: str,
    advice: str = " If such cells are classes, name this in data.label_names.",
) -> TzooError:
    return TzooError(
        f"{row.place}: '{row.columns[-1]}' holds a list of labels, '{cell[:40]}', and "
        f"classification takes one for each row. Use task: multi_label, or keep one.{advice}"
    )
