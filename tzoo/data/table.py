"""Tables with a text, and what is to be predicted from it, in each row."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.data.base import Form, Needs, ReadBy
from tzoo.data.examples import Example, PooledSource, hashed
from tzoo.data.holdout import UserFiles, files_by_split
from tzoo.data.label_column import LABELLED, LabelColumn, LabelColumns
from tzoo.data.layout import Layout
from tzoo.data.pool import Pool
from tzoo.data.questions import question_pool
from tzoo.data.rows import Row, has_columns
from tzoo.data.usual_columns import SOURCE, TARGET, usual_column

_HOLDS: dict[Form, Any] = {"tags": "words", "pairs": "joined", "text": "prompt"}
_MOST_CLASSES, _TEXTS_OF_A_CLASS, _SAMPLED_ROWS = 20, 5, 10_000
_DEFAULT_ANSWERS = Notice(
    "changed",
    "",
    "The column 'label' is learnt as the answer to each text, and only answers are scored. "
    "Set data.label=null to model the texts alone.",
)
_CLASSES_LEFT_OUT = Notice(
    "unread",
    "",
    "The column 'label' holds classes, so the texts are modelled without it. To learn it as their "
    "answer, name it second in data.text; to say that it is not wanted, set data.label=null.",
)


class Table(LabelColumn, UserFiles, PooledSource):
    """Rows of CSV, TSV, JSON or Parquet files."""

    forms: ClassVar[tuple[Form, ...]] = (
        *("classes", "label_sets", "numbers", "tags", "spans", "pairs", "text"),
    )

    text: str | tuple[str, str] = "text"
    """The column of the text, or the two of a sentence pair. For tags, it holds the words.
    For answers, it is `[question, context]`."""
    label: Annotated[str | LabelColumns | None, ReadBy(*LABELLED, "numbers", "spans")] = "label"  # type: ignore[assignment]
    """The column to predict: a class, a number, a tag for each word, or a target text. `causal_lm`
    learns it as the answer to the text, unless it is `null`, or a column `label` of classes.
    `multi_label` takes a column of several labels, or a list of columns of 0 and 1."""

    def pool(self, needs: Needs) -> Pool[Example]:
        files, form = files_by_split(self.files(), needs), needs.form
        texts: tuple[str, ...] = (self.text,) if isinstance(self.text, str) else self.text
        if form == "tags" and len(texts) > 1:
            raise TzooError("data.text: token classification reads one column of words, not two.")
        self.refuse_unread_for(files, needs)
        if form == "spans":
            given = Layout(texts, "question", self.header, self.encoding)
            assert not isinstance(self.label, tuple)
            return question_pool(files, given, self.label, self.fractions())
        classes = self._has_classes_beside_text(texts, files, needs)
        texts, label = self._columns(texts, None if classes else self.label, files, needs)
        holds: Any = _HOLDS.get(form, "text") if label else "text"
        layout = Layout(texts, holds, self.header, self.encoding)
        if label is None:
            self.refuse_set(needs, ("label_names", "no_label"), "no column of answers is read")
            splits = {
                name: [
                    Example(layout.texts(row), None, row.place) for row in self.rows(each, texts)
                ]
                for name, each in files.items()
            }
            return Pool(
                hashed(splits, form), self.fractions(), notices=(_CLASSES_LEFT_OUT,) * classes
            )
        rows, notices = self.labelled_rows(files, [*texts, label], needs)
        if form == "pairs":
            rows = {n: [it for row in each for it in _each_target(row)] for n, each in rows.items()}
        splits = {
            n: [self._example(row, layout, needs) for row in each] for n, each in rows.items()
        }
        if form == "tags" and needs.format > 1:
            _refuse_single_words(splits)
        if form == "text" and label == "label" and self.text[1:] != (label,):
            notices.append(_DEFAULT_ANSWERS)
        splits = hashed(splits, form)
        if form in ("text", "pairs"):  # only now, as rows are known by what the file says
            splits = {
                name: [row._replace(texts=(layout.joined(row.texts),)) for row in each]
                for name, each in splits.items()
            }
        return Pool(splits, self.fractions(), "rows", (layout,), tuple(notices))

    def _has_classes_beside_text(
        self, texts: tuple[str, ...], files: dict[str, list[Path]], needs: Needs
    ) -> bool:
        """Whether `label` holds classes, so a language model should train on the texts alone."""
        usual = self.label == "label" and self.label not in texts and not self.label_names
        if not (usual and needs.shifted and needs.format > 1 and self._has_label_column(files)):
            return False
        rows = [*islice(self.rows(next(iter(files.values())), [texts[0], "label"]), _SAMPLED_ROWS)]
        inputs, labels = (len({str(row.cells[at]) for row in rows}) for at in (0, 1))
        return labels <= _MOST_CLASSES and inputs >= _TEXTS_OF_A_CLASS * labels

    def _has_label_column(self, files: dict[str, list[Path]]) -> bool:
        return self.header and has_columns(next(iter(files.values()))[0], ["label"], self.encoding)

    def _columns(
        self, texts: tuple[str, ...], label: Any, files: dict[str, list[Path]], needs: Needs
    ) -> tuple[tuple[str, ...], Any]:
        """Returns the input columns, and the target column if there is one."""
        if needs.form != "text":
            if self.label is None:
                raise TzooError("data.label: this task predicts a column. Name it.")
            if self.label in texts and needs.form != "pairs" and needs.format > 1:
                raise TzooError(f"data.label: '{self.label}' is also in data.text. Name another.")
            if needs.form == "pairs" and self.header:
                usual = partial(usual_column, next(iter(files.values()))[0], encoding=self.encoding)
                texts = (usual(SOURCE),) if texts == ("text",) else texts
                return texts, usual(TARGET) if self.label == "label" else self.label
            return texts, self.label
        if not needs.shifted or needs.format == 1:
            return texts, None
        if label == "label" and not self._has_label_column(files):
            label = None
        # Two columns alone are a prompt and its answer.
        return (texts[:1], texts[1]) if texts[1:] and label in (None, texts[1]) else (texts, label)

    def _example(self, row: Row, layout: Layout, needs: Needs) -> Example:
        if (form := needs.form) == "tags":
            return self._tagged(row, needs)
        texts = layout.texts(row)
        if form in ("classes", "label_sets", "numbers"):
            return Example(texts, self.answer(row, form), row.place)
        target = (
            row.text(-1) if form == "text" and not self.label_names else self.named(row.text(-1))
        )
        return Example(texts, target, row.place)

    def _tagged(self, row: Row, needs: Needs) -> Example:
        words, tags = row.items(0), row.items(1)
        if len(words) != len(tags) or not words:
            raise TzooError(
                f"{row.place}: has {len(words)} words and {len(tags)} tags. Give each word one "
                "tag, in a list or separated by spaces."
            )
        return Example((one_line(words),), tuple(self.tag(tag, needs) for tag in tags), row.place)


def _each_target(row: Row) -> list[Row]:
    """A list of references stands for a row for each."""
    *sources, targets = row.cells
    if not (targets and isinstance(targets, list) and all(type(it) is str for it in targets)):
        return [row]
    return [row._replace(cells=[*sources, target]) for target in targets]


def one_line(words: list[str]) -> str:
    """A listed word may hold spaces; it must stay one word."""
    return " ".join(str(word).strip().replace(" ", "\N{NO-BREAK SPACE}") for word in words)


def _refuse_single_words(splits: dict[str, list[Example]]) -> None:
    for rows in splits.values():
        if len(rows) > 1 and all(len(row.answer) == 1 for row in rows):
            raise TzooError(
                f"{rows[0].place}: every row is one word, so no word would see its sentence. If "
                "blank lines or a column of ids part the sentences, set data.type=conll; else put "
                "a sentence in a row."
            )
