"""errors.html: one file, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from tzoo.core.pages import templates_of
from tzoo.training.error_analysis.classes import weakest_first
from tzoo.training.error_analysis.examples import as_text
from tzoo.training.error_analysis.result import WORST, ErrorAnalysis

_LARGEST_MATRIX = 24  # classes; more would not fit a screen
_MOST_PAIRS = 20
_MOST_LISTED = 2000


class _Matrix(NamedTuple):
    names: list[str]
    rows: list[list[int]]
    """With a last column for all other classes, unless the matrix is whole."""
    is_whole: bool


def page(title: str, scores: Any, analyses: Mapping[str, ErrorAnalysis]) -> str:
    """`scores` maps metrics to values, and has `intervals`, `baselines` and `notices`."""
    return (
        templates_of(__package__)
        .get_template("page.html")
        .render(
            title=title,
            scores=scores,
            splits={name: _section(analysis) for name, analysis in analyses.items()},
            as_text=as_text,
        )
    )


def _section(analysis: ErrorAnalysis) -> dict[str, Any]:
    mistakes = [it for it in analysis.confusions.most_common() if it[0][0] != it[0][1]]
    taken_for = {label: (given, count) for (label, given), count in reversed(mistakes)}
    matrix = _matrix(analysis, [pair for pair, _ in mistakes])
    return {
        "analysis": analysis,
        "classes": weakest_first(analysis.classes)[:_MOST_LISTED],
        "taken_for": taken_for,
        "matrix": matrix,
        "pairs": mistakes[:_MOST_PAIRS] if matrix and not matrix.is_whole else [],
        "support": {it.label: it.support for it in analysis.classes},
        "worst": analysis.errors[:WORST],
    }


def _matrix(analysis: ErrorAnalysis, mistakes: list[tuple[str, str]]) -> _Matrix | None:
    """Of many classes, only those of the commonest mistakes, with each such two side by side."""
    counts = analysis.confusions
    names = [it.label for it in analysis.classes if it.support or it.predicted]
    if not (is_whole := len(names) <= _LARGEST_MATRIX):
        names = [*dict.fromkeys(chain.from_iterable(mistakes))][:_LARGEST_MATRIX]
    if not (counts and names):
        return None
    support = Counter({it.label: it.support for it in analysis.classes})
    rows = [[counts[label, given] for given in names] for label in names]
    for label, row in () if is_whole else zip(names, rows, strict=True):
        row.append(support[label] - sum(row))
    return _Matrix(names, rows, is_whole)
