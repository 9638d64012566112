"""What the report shows of the examples on which variants disagree."""

from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd

from tzoo.comparison.disagreements import Disagreement, disagreements
from tzoo.comparison.results import Results, Row
from tzoo.core.errors import TzooError, suggest

_SHOWN = 5  # for each side
_MOST_VARIANTS = 12


class Contrast(NamedTuple):
    """A variant against the baseline."""

    row: Row
    counts: list[int]
    """The examples that only it gets right, that only the baseline does, and that neither does."""
    shown: list[Disagreement]


def contrasts(results: Results) -> list[Contrast]:
    found = []
    for row in [row for row in results.ranking if row is not results.baseline][:_MOST_VARIANTS]:
        with suppress(TzooError):  # as for a language model, whose trials keep no answers
            every = disagreements(results, row, results.baseline)
            # Only each trial's worst errors have their image, so among equals those go first.
            every.sort(key=lambda it: (-it.firmness[0], not it.example["image"]))
            sides = [[it for it in every if it.winner == side] for side in (0, 1, None)]
            shown = [it for side in sides[:2] for it in side[:_SHOWN]] or sides[2][:_SHOWN]
            found.append(Contrast(row, [*map(len, sides)], shown))
    return found


def frame(results: Results, first: str, second: str | None, scale: str | None) -> pd.DataFrame:
    scales = results.by_scale
    if scale is not None and scale not in scales:
        raise TzooError(f"no scale named '{scale}'. {suggest(scale, [*filter(None, scales)])}")
    rung = [*scales.values()][-1] if scale is None else scales[scale]
    rows, names = {row.name: row for row in rung.rows}, [first, second or rung.baseline.name]
    for name in (name for name in names if name not in rows):
        raise TzooError(f"no variant named '{name}'. {suggest(name, rows)}")
    if names[0] == names[1]:
        raise TzooError(f"'{first}' would be compared with itself. Name a second variant.")

    def line(it: Disagreement) -> list[Any]:
        example, votes = it.example, (it.first, it.second)
        answers = [vote.error["prediction"] if vote.error else example["label"] for vote in votes]
        known = [
            example["example"],
            example["place"],
            " | ".join(example["texts"]),
            example["label"],
        ]
        right = None if it.winner is None else names[it.winner]
        return [*known, *answers, right, *(vote.seeds for vote in votes), it.seeds]

    columns = ["example", "place", "text", "label", "first", "second", "right"]
    found = disagreements(rung, rows[names[0]], rows[names[1]])
    return pd.DataFrame(
        map(line, found), columns=[*columns, "first_seeds", "second_seeds", "seeds"]
    )
