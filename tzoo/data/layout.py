"""Where a table holds a model's input."""

from dataclasses import dataclass
from typing import Literal

from tzoo.data.rows import Row


@dataclass(frozen=True)
class Layout:
    """A model keeps this, so that prediction reads a table as training did."""

    columns: tuple[str, ...]
    holds: Literal["text", "joined", "words", "image", "graph"] = "text"
    """`text` is one text or a pair; `joined` is one text, with a pair written as T5 does."""
    header: bool = True
    encoding: str = "utf-8"
    prefix: str = ""

    def texts(self, row: Row) -> tuple[str, ...]:
        return tuple(row.text(index).strip() for index in range(len(self.columns)))

    def joined(self, texts: tuple[str, ...]) -> str:
        """The one text that a text-to-text model reads."""
        text = " ".join(map("{}: {}".format, self.columns, texts)) if texts[1:] else texts[0]
        return prefixed(self.prefix, text)


def prefixed(prefix: str, text: str) -> str:
    return f"{prefix.rstrip()} {text}".lstrip()
