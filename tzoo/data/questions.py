"""Rows with a question, its passage and its answers, in the shapes that people keep them."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tzoo.core.errors import TzooError
from tzoo.data.encoding import Example
from tzoo.data.hashes import Hashes
from tzoo.data.layout import Layout
from tzoo.data.pool import Pool
from tzoo.data.rows import Row, has_columns, read_rows
from tzoo.data.usual_columns import ANSWERS, PASSAGE, QUESTION, usual_column

_START = "answer_start"


class Gold(NamedTuple):
    texts: tuple[str, ...]
    """Each right answer. There is none if the passage does not answer the question."""
    span: tuple[int, int] | None
    """The characters of the first one that the passage holds."""


def question_pool(
    files: Mapping[str, Sequence[Path]],
    given: Layout,
    label: str | None,
    fractions: Mapping[str, float],
) -> Pool[Example]:
    """`given` and `label` are a table's options, whose defaults stand for the usual names."""
    first = next(iter(files.values()))[0]

    def usual(names: Sequence[str]) -> str:
        return usual_column(first, names, given.encoding) if given.header else names[0]

    columns = (usual(QUESTION), usual(PASSAGE)) if given.columns == ("text",) else given.columns
    if len(columns) != 2:
        raise TzooError("data.text: name two columns, as in text: [question, context].")
    if label is None:
        raise TzooError("data.label: this task learns a column of answers. Name it.")
    answers = usual(ANSWERS) if label == "label" else label
    starts = [_START] if given.header and has_columns(first, [_START], given.encoding) else []
    layout = Layout(columns, "question", given.header, given.encoding)
    splits = {
        name: _examples(
            row
            for file in each
            for row in read_rows(file, [*columns, answers, *starts], given.encoding, given.header)
        )
        for name, each in files.items()
    }
    for name, rows in splits.items():
        _refuse_foreign_answers(name, rows, answers, columns[1])
    if fractions and len({row.texts[1] for row in splits["train"]}) == 1:
        raise TzooError(
            f"data.{next(iter(fractions))}: a passage's questions stay together, and all of these "
            "are on one passage. Give each question its own section, give held-out questions a "
            "file, or set this to 0."
        )
    return Pool(splits, fractions, "questions", (layout,))


def _examples(rows: Iterator[Row]) -> list[Example]:
    """Rows that repeat a question on a passage give it further answers."""
    asked: dict[tuple[str, str], tuple[str, list[tuple[str, int | None]]]] = {}
    passages: dict[str, str] = {}  # one copy of each
    for row in rows:
        question, passage = row.text(0), row.text(1)
        for column, text in zip(row.columns, (question, passage), strict=False):
            if not text.strip():
                raise TzooError(f"{row.place}: '{column}' is empty. Fill it in, or remove the row.")
        key = question.strip(), passages.setdefault(passage, passage)
        asked.setdefault(key, (row.place, []))[1].extend(_answers(row, passage))
    # A passage is the key, so that its questions share a split.
    hashes = {passage: Hashes.of([passage]) for passage in passages}
    return [
        Example(texts, _gold(answers, texts[1]), place, hashes[texts[1]])
        for texts, (place, answers) in asked.items()
    ]


def _answers(row: Row, passage: str) -> list[tuple[str, int | None]]:
    """Each answer of a row, with its first character if that is given."""
    cell, starts = row.cells[2], row.cells[3] if row.cells[3:] else None
    if isinstance(cell, str) and cell not in passage:
        cell = _unprinted(cell)
    try:
        if isinstance(cell, Mapping):
            cell, starts = cell["text"], cell.get(_START)
        texts, starts = _listed(cell), _listed(_unprinted(starts))
        pairs = [
            (it["text"], it.get(_START)) if isinstance(it, Mapping) else (it, start)
            for it, start in zip(texts, [*starts, *[None] * len(texts)], strict=False)
        ]
        return [
            (written, None if start is None or _is_blank(start) else int(float(start)))
            for text, start in pairs
            if (written := row._replace(cells=[text], columns=row.columns[2:]).text(0).strip())
        ]
    except (KeyError, TypeError, ValueError, OverflowError):
        held = map("'{}' holds {!r:.60}".format, row.columns[2:], row.cells[2:])
        raise TzooError(
            f"{row.place}: {' and '.join(held)}. Give a text, a list of texts, or "
            '{"text": [...], "answer_start": [...]}; a start is a whole number.'
        ) from None


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _is_blank(cell: Any) -> bool:
    return cell in (None, "") or cell != cell


class _WithoutArrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        return node.args[0] if node.args else node


def _unprinted(cell: Any) -> Any:
    """A list or mapping that pandas printed into a CSV cell, NumPy's `array(...)` included."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_WithoutArrays().visit(ast.parse(cell, mode="eval")))
    return cell


def _gold(answers: list[tuple[str, int | None]], passage: str) -> Gold:
    spans = (locate(text, passage, start) for text, start in answers)
    return Gold(tuple(dict.fromkeys(text for text, _ in answers)), next(filter(None, spans), None))


def locate(answer: str, passage: str, start: int | None) -> tuple[int, int] | None:
    """The occurrence nearest to `start`, which changed line ends may have moved, or the first."""
    if start is not None and start >= 0 and passage.startswith(answer, start):
        return start, start + len(answer)
    words = r"\s+".join(map(re.escape, answer.split()))
    whole = rf"(?<!\w){words}(?!\w)"
    for pattern in (whole, f"(?i){whole}", f"(?i){words}"):
        if spans := [match.span() for match in re.finditer(pattern, passage)]:
            return min(spans, key=lambda span: abs(span[0] - (start or 0)))
    return None


def _refuse_foreign_answers(split: str, rows: list[Example], answers: str, passage: str) -> None:
    answered = [row for row in rows if row.answer.texts]
    if rows and not answered and split == "train":
        raise TzooError(f"data.train: '{answers}' is empty in every row. Give some answers.")
    foreign = [row for row in answered if not row.answer.span]
    if 2 * len(foreign) > len(answered):
        raise TzooError(
            f"{foreign[0].place}: the answer '{foreign[0].answer.texts[0]:.40}' is not in its "
            f"'{passage}', like {len(foreign):,} of {len(answered):,}. This task marks answers in "
            "the passage. Check the columns, or use task: seq2seq to write free answers."
        )
