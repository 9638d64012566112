"""From a file or folder of inputs to a table of the same rows with their predictions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.core.outputs import Output
from tzoo.data.cache import cached_json, progress
from tzoo.data.files import digest
from tzoo.data.table_writing import Extension, check_suffix, chunks, free_names
from tzoo.models.base import Model
from tzoo.tasks.input_files import InputRow, InputRows
from tzoo.tasks.prediction import Prediction, Predictor, predicting

# Texts are sorted by length within this many batches, which removes most padding.
_BATCHES_AT_ONCE = 32


def _if_unedited(table: Path) -> list[str]:
    """A table has no place for a mark, so the cache keeps the hash of each that was written."""

    def unknown() -> NoReturn:
        raise LookupError

    return [table.name] if table.is_file() and cached_json("tables", digest(table), unknown) else []


PREDICTIONS = Output("an unedited table of tzoo's predictions", _if_unedited)


class PredictedFile(NamedTuple):
    path: Path
    rows: int
    columns: list[str]
    """The names of those that were added."""
    notices: list[Notice]


def check_out(out: Path) -> None:
    """Refuses a path that could not be written, before a model is loaded for nothing."""
    check_suffix(out)
    PREDICTIONS.check(out)


def predict_file(
    model: Model,
    given: InputRows,
    out: Path,
    batch_size: int = 32,
    labels: Sequence[str] | None = None,
    templates: Sequence[str] | None = None,
) -> PredictedFile:
    """Writes all or nothing, and holds only a few batches at a time. Call `check_out` first."""
    with predicting(model, 1, batch_size, labels, templates) as predictor:
        # A first pass is quick, and finds a faulty row before the model has worked for hours.
        names, total = dict[str, Any](), 0
        for row in given.read():
            names |= row.cells
            total += 1
        if not total:
            raise TzooError(f"{given.name}: holds nothing to predict. Check it.")
        columns = free_names(predictor.adds, names)
        samples = dict(zip(columns, predictor.adds.values(), strict=True))
        table = Extension(
            lambda: (row.cells for row in given.read()), [*names], samples, given.file
        )
        labeller = _Labeller(model, predictor, batch_size)
        with PREDICTIONS.writing(out) as draft, progress("Predicting", total) as advance:

            def added() -> Iterator[list[Any]]:
                for rows in chunks(given.read(), labeller.rows_at_once):
                    found = labeller.new_cells(rows)
                    advance(len(rows))
                    yield from found

            table.write(added(), out, draft)
            if labeller.unreadable and not labeller.counts["predicted"]:
                raise labeller.unreadable
    with suppress(TzooError):  # without a cache, the table only counts as the user's own
        cached_json("tables", digest(out), lambda: True)
    return PredictedFile(out, total, columns, labeller.notices(total))


@dataclass
class _Labeller:
    """Gives rows their new cells, and counts what a reader of the table should know."""

    model: Model
    predictor: Predictor
    batch_size: int
    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)
    unreadable: TzooError | None = None

    @property
    def rows_at_once(self) -> int:
        return self.batch_size * (1 if self.model.preprocess else _BATCHES_AT_ONCE)

    def new_cells(self, rows: list[InputRow]) -> list[list[Any]]:
        filled = [not all(map(_is_blank, row.cells.values())) for row in rows]
        found = iter(self._predict([row for row, full in zip(rows, filled, strict=True) if full]))
        predictions = (next(found) if full else None for full in filled)
        cells = (self.predictor.cells(it) if it else {} for it in predictions)
        return [[each.get(key) for key in self.predictor.adds] for each in cells]

    def _predict(self, rows: list[InputRow]) -> list[Prediction | None]:
        if not rows:
            return []
        try:
            inputs = [row.input() for row in rows]
            found = self.predictor.run(self.model, inputs, 1, self.batch_size)
        except TzooError as error:
            if len(rows) > 1:  # the fault is traced to its row by halving
                return self._predict(rows[: len(rows) // 2]) + self._predict(rows[len(rows) // 2 :])
            if not self.model.preprocess:
                raise TzooError(
                    f"{rows[0].place}: {str(error).removeprefix('input 1: ')}"
                ) from None
            # One damaged photo must not cost the predictions of a million others.
            self.counts["unreadable"] += 1
            self.unreadable = self.unreadable or error
            return [None]
        self.counts["predicted"] += len(rows)
        for row, given, it in zip(rows, inputs, found, strict=True):
            empty = all(map(_is_blank, given)) if isinstance(given, tuple) else _is_blank(given)
            kinds = {"empty": empty, "cut": it.get("truncated"), "unknown": it.get("unknown")}
            for kind in filter(kinds.get, kinds):
                self.counts[kind] += 1
                self.firsts.setdefault(kind, row.place)
        return [*found]

    def notices(self, total: int) -> list[Notice]:
        usual_cut = f"are cut to the {self.model.reading_length:,} tokens that it reads"
        said: list[tuple[Any, str, str]] = [
            ("unread", "empty", "have an empty text, so their prediction means little"),
            ("cut", "cut", self.predictor.cut or usual_cut),
            ("unknown", "unknown", "hold characters that are unknown to the model"),
        ]
        texts = [
            (kind, key, f"{what}; the first is {self.firsts[key]}.")
            for kind, key, what in said
            if self.counts[key]
        ]
        if self.unreadable:
            texts.append(("unread", "unreadable", f"got no prediction. First, {self.unreadable}"))
        return [
            Notice(kind, "", f"{self.counts[key]:,} of {total:,} rows {text}")
            for kind, key, text in texts
        ]


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
