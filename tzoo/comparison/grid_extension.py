"""Extends a tuning grid whose best value is the smallest or largest that was tried."""

from collections.abc import Sequence
from typing import Any


def at_edge(value: Any, tried: Sequence[Any]) -> bool:
    """Whether `value` is the least or greatest tried. Zero, as in no dropout, never counts."""
    ordered = len(tried) > 1 and all(type(each) in (int, float) for each in tried)
    return ordered and value != 0 and value in (min(tried), max(tried))


def beyond(edge: float, tried: Sequence[float]) -> float | None:
    """One more step past `edge`, like the step that led to it. None if no new value is left."""
    inner = min((each for each in tried if each != edge), key=lambda each: abs(each - edge))
    if all(0.5 < each < 1 for each in tried):  # a momentum: 0.9 and 0.99 lead to 0.999
        value = round(1 - float(f"{(1 - edge) ** 2 / (1 - inner):.2g}"), 12)
    elif edge * inner > 0:
        value = float(f"{edge**2 / inner:.3g}")
    else:
        value = 2 * edge - inner
    if all(type(each) is int for each in tried):
        value = round(edge**2 / inner if edge * inner > 0 else value)
    return None if min(tried) <= value <= max(tried) else value
