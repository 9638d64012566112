"""What a reader of a score must know about it. Every command shows these alike."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["cut", "unknown", "overlap", "trivial", "changed", "unread", "leak"]


@dataclass(frozen=True)
class Notice:
    """Something that remains although the defaults are right, such as a text too long to read."""

    kind: Kind
    split: str
    """`train`, `val` or `test`; empty if it is about the whole run."""
    text: str
    """Whole sentences: what happened, how often, and what would mend it."""

    def __str__(self) -> str:
        return f"{self.split}: {self.text}" if self.split else self.text
