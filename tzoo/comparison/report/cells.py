"""A table as cells of rounded text, which each format lays out in its own way."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from tzoo.comparison.report.formats import MISSING, Scale
from tzoo.comparison.results import Results
from tzoo.comparison.statistics import Estimate


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str = ""
    note: str = ""
    style: str = ""
    """`chosen`, `warned`, or a verdict."""
    variant: int | None = None
    """Which of the results' rows it names."""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.text, self.interval, self.note and f"({self.note})"]))


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]
    figures: frozenset[int] = frozenset()
    """The columns that hold numbers."""
    note: str = ""

    def texts(self) -> list[list[str]]:
        return [[str(cell) for cell in row] for row in self.rows]


def estimate_cell(scale: Scale, found: Estimate | None, sign: str = "") -> Cell:
    return (
        Cell(scale.plain(found.mean, sign), scale.interval(found, sign)) if found else Cell(MISSING)
    )


def at_each_scale(make: Callable[[Results], Table]) -> Callable[[Results], Table]:
    """For a ladder, stacks the tables of its scales, with the scale as the first column."""

    @functools.wraps(make)
    def stacked(results: Results) -> Table:
        if not results.rungs:
            return make(results)
        tables = {scale: make(rung) for scale, rung in results.by_scale.items()}
        shown = {scale: table for scale, table in tables.items() if table.rows} or tables
        header = list(dict.fromkeys(name for table in shown.values() for name in table.header))
        lines: dict[str, list[list[Cell]]] = {scale: [] for scale in tables}
        for scale, table in shown.items():
            for row in table.rows:
                cells = dict(zip(table.header, row, strict=True))
                lines[scale].append([cells.get(name, Cell(MISSING)) for name in header])
        # A line that names no variant and is the same everywhere is given once, at the end.
        common = [
            line
            for line in next(iter(lines.values()))
            if all(cell.variant is None for cell in line)
            and all(line in it for it in lines.values())
        ]
        rows = [[Cell(scale), *it] for scale in lines for it in lines[scale] if it not in common]
        rows += [[Cell("every scale"), *line] for line in common]
        figures = {header.index(it.header[n]) + 1 for it in shown.values() for n in it.figures}
        notes = (part for it in shown.values() for part in re.split(r"(?<=\.) ", it.note))
        title, note = next(iter(tables.values())).title, " ".join(dict.fromkeys(notes))
        return Table(title, ["scale", *header], rows, frozenset(figures), note)

    return stacked
