"""SQuAD's nested JSON, as the flat rows that Hugging Face makes of it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tzoo.core.errors import TzooError

_OPENING = re.compile(r'\s*\{\s*("\w+"\s*:[^\[{]*)?"data"\s*:\s*\[\s*\{[^\[]*"paragraphs"\s*:')


def opens_squad(start: str) -> bool:
    """Whether a file that begins so holds articles with paragraphs."""
    return bool(_OPENING.match(start))


def squad_rows(document: Any, file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """One row for each question, with its place."""
    place = str(file)
    try:
        for a, article in enumerate(document["data"], 1):
            place = f"{file}, article {a}"
            for p, paragraph in enumerate(article["paragraphs"], 1):
                place = f"{file}, article {a}, paragraph {p}"
                shared = {"title": article.get("title", ""), "context": paragraph["context"]}
                for q, asked in enumerate(paragraph["qas"], 1):
                    row = {"id": asked.get("id"), **shared, "question": asked["question"]}
                    yield f"{place}, question {q}", row | _answers(asked)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"has no {error}" if isinstance(error, KeyError) else "holds a wrong kind of value"
        raise TzooError(
            f"{place}: {fault}. In SQuAD's format, each of an article's paragraphs has a context "
            "and qas, each with a question and its answers."
        ) from None


def _answers(asked: dict[str, Any]) -> dict[str, Any]:
    if not (asked.get("is_impossible") or "answers" in asked):
        return {}
    answers = [] if asked.get("is_impossible") else asked["answers"]
    texts, starts = [it["text"] for it in answers], [it.get("answer_start") for it in answers]
    return {"answers": {"text": texts, "answer_start": starts}}
