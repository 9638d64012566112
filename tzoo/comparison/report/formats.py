"""Numbers and names as a report prints them."""

import math
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from tzoo.comparison.results import Results
    from tzoo.comparison.statistics import Estimate

MISSING = "–"


def count(value: float | None) -> str:
    """Three digits and an SI prefix: 1.25M."""
    if value is None:
        return MISSING
    value = float(f"{value:.3g}")
    power = min(int(math.log10(max(abs(value), 1))) // 3, 6)
    return f"{value / 1000**power:g}{' kMGTPE'[power].strip()}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 600 else (1, "s")
    return f"{seconds / size:.3g} {unit}"


def milliseconds(seconds: float | None) -> str:
    return MISSING if seconds is None else f"{float(f'{seconds * 1e3:.3g}'):,g} ms"


def size(in_bytes: float | None) -> str:
    if in_bytes is None:
        return MISSING
    return f"{in_bytes / 1e9:.3g} GB" if in_bytes >= 999.5e6 else f"{in_bytes / 1e6:.3g} MB"


def ratio(value: float) -> str:
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0)}f}×"


def ratio_interval(found: "Estimate") -> str:
    """An end that is None on its own is open."""
    if found.low is None and found.high is None:
        return ""
    low, high = (end and ratio(end).removesuffix("×") for end in (found.low, found.high))
    return f"[{low or 0}, {high or '∞'}]"


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def one_line(text: str) -> str:
    """Without line breaks or control characters, which no table, terminal or XML file takes."""
    composed = unicodedata.normalize("NFC", text)
    return " ".join(
        "".join(" " if unicodedata.category(c) == "Cc" else c for c in composed).split()
    )


def code_point(character: str) -> str:
    """What stands for a character that no font has."""
    return f"[U+{ord(character):04X}]"


@dataclass(frozen=True)
class Scale:
    """One number of decimals, which shows three digits of each score and two of its uncertainty."""

    decimals: int

    @classmethod
    def of(cls, results: "Results") -> Self:
        rows = results.ladder or results.rows
        scores = [row.score for row in rows if row.score]
        estimates = [row.difference for row in rows if row.difference] or scores
        bounds = [(e.low, e.high) for e in estimates if e.low is not None and e.high is not None]
        halves = [(high - low) / 2 for low, high in bounds if high > low]
        step = median(halves or [abs(score.mean) / 100 for score in scores] or [0]) or 0.01
        sizes = [step, *(abs(score.mean) / 10 for score in scores if score.mean)]
        return cls(min(max(1 - math.floor(math.log10(min(sizes))), 1), 6))

    def plain(self, value: float, sign: str = "") -> str:
        style = f".{self.decimals}f" if abs(value) < 1e6 else ".2e"
        return f"{value:{sign}z{style}}".replace("-", "−")

    def nonzero(self, value: float, sign: str = "") -> str:
        """With one digit where rounding would leave none: a verdict hangs on its sign."""
        if value and not round(value, self.decimals):
            return f"{value:{sign}.1g}".replace("-", "−")
        return self.plain(value, sign)

    def interval(self, found: "Estimate | None", sign: str = "") -> str:
        if found is None or found.low is None or found.high is None:
            return ""
        show = self.nonzero if sign else self.plain
        return f"[{show(found.low, sign)}, {show(found.high, sign)}]"

    def estimate(self, found: "Estimate | None", sign: str = "") -> str:
        if found is None:
            return MISSING
        return f"{self.plain(found.mean, sign)} {self.interval(found, sign)}".strip()
