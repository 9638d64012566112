"""The names that published data sets give their columns, for a run that names none."""

from collections.abc import Sequence
from pathlib import Path

from tzoo.data.rows import has_columns

QUESTION = ("question", "query")
PASSAGE = ("context", "passage", "paragraph", "text")
ANSWERS = ("answers", "answer", "answer_text", "label")
SOURCE = ("text", "article", "document", "dialogue", "source")
TARGET = ("label", "summary", "highlights", "abstract", "target")


def usual_column(file: Path, names: Sequence[str], encoding: str = "utf-8") -> str:
    """The first of `names` that the file has, or else the first of all."""
    return next((name for name in names if has_columns(file, [name], encoding)), names[0])
