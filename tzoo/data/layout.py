"""Where a table holds a model's input."""

from dataclasses import dataclass
from typing import Any, Literal

from tzoo.data.rows import Row, row_of


@dataclass(frozen=True)
class Layout:
    """A model keeps this, so that prediction reads a table as training did."""

    columns: tuple[str, ...]
    holds: Literal["text", "joined", "prompt", "words", "image", "graph", "question", "chat"] = (
        "text"
    )
    """`text` is one text or a pair; `joined` is one text, with a pair written as T5 does. A
    `prompt` is joined too, and keeps the whitespace around it, which its answer continues. A
    `question` is a pair whose passage keeps its whitespace, so that places in it stay true. A
    `chat` is a user's message, whose columns are parted by blank lines."""
    header: bool = True
    encoding: str = "utf-8"
    prefix: str = ""

    def texts(self, row: Row) -> tuple[str, ...]:
        texts = tuple(row.text(index) for index in range(len(self.columns)))
        return texts if self.holds in ("prompt", "question") else tuple(map(str.strip, texts))

    def joined(self, texts: tuple[str, ...]) -> str:
        """The one text that a text-to-text model reads."""
        if self.holds == "chat":
            texts = ("\n\n".join(filter(None, texts)),)
        text = " ".join(map("{}: {}".format, self.columns, texts)) if texts[1:] else texts[0]
        return text if self.holds == "prompt" else prefixed(self.prefix, text)


def optional_cell(row: Row, column: str) -> Any:
    """The cell of a column beside those that were asked for, or None if there is none."""
    if any(name.strip().lower() == column for name in row.whole) and column not in row.columns:
        cell = row_of(row.whole, [column], row.file, row.place).cells[0]
        return cell.strip() if isinstance(cell, str) else cell if cell == cell else None
    return None


def prefixed(prefix: str, text: str) -> str:
    return f"{prefix.rstrip()} {text}".lstrip()


def prefixed_once(prefix: str, text: str) -> str:
    """A text that the user has prefixed already stays as it is."""
    return text if text.startswith(prefix) else prefixed(prefix, text)
