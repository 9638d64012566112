"""Running text and documents."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from tzoo.core.errors import TzooError
from tzoo.core.options import Choice
from tzoo.data.base import Data, DataSource, Form, Length, Needs, ReadBy
from tzoo.data.cache import key_of
from tzoo.data.corpus import Stream, settle
from tzoo.data.files import digests, read_chunks, read_lines, suffix_of
from tzoo.data.holdout import HeldOut, UserFiles, files_by_split
from tzoo.data.label_column import TableOptions
from tzoo.data.rows import TABLE_SUFFIXES, read_rows
from tzoo.data.tails import divide
from tzoo.data.tokenizer_types import TokenizerType
from tzoo.data.windows import prepare_windows

Documents = Literal["files", "paragraphs", "lines"]


class TextSource(HeldOut, DataSource):
    """Text that is cut into windows."""

    forms: ClassVar[tuple[Form, ...]] = ("text",)

    tokenizer: Annotated[TokenizerType, Choice("tokenizer")] | None = None
    """Fitted on the training text. Unset, a trained model's own, or else `char`."""
    length: Length | None = None
    """Tokens in a window: 256 by default, or the model's `max_length` if that is less."""
    stride: Annotated[Length | None, ReadBy("next_tokens")] = None
    """Evaluates with windows this far apart, so that each token has more context."""

    @abstractmethod
    def streams(self) -> dict[str, Stream]:
        """The splits that are not fractions of another."""

    def streams_for(self, needs: Needs) -> dict[str, Stream]:
        """`streams`, for a source in which they depend on the run."""
        return self.streams()

    def prepare(self, needs: Needs) -> Data:
        self.refuse_unread(needs)
        kind, streams = settle(self.tokenizer, "char", needs), self.streams_for(needs)
        if len({stream.documents for stream in streams.values()}) > 1:
            raise TzooError(
                "data: one split is running text and another is rows of a table. "
                "Set data.documents to say what a document is in the text files."
            )
        division = divide(streams, self.fractions(), needs)
        data = prepare_windows(division.streams(streams), needs, kind, self.length, self.stride)
        division.record(data, needs)
        return data


class TextFiles(TableOptions, UserFiles, TextSource):
    """Text files, plain or gzipped, or one column of tables."""

    documents: Documents | None = None
    """Packs these units so that none attends to another. Unset, the files are one running text."""
    column: str | None = "text"
    """The column of Parquet, JSON, CSV and TSV files; `null` reads those as plain text."""

    def streams(self) -> dict[str, Stream]:
        return self.streams_for(Needs("text"))

    def streams_for(self, needs: Needs) -> dict[str, Stream]:
        files = files_by_split(self.files(), needs)
        tables = [suffix_of(file) in TABLE_SUFFIXES for each in files.values() for file in each]
        if not (self.column and any(tables)):
            self.refuse_set(needs, ("column", "header"), "no file is read as a table")
        elif all(tables):
            self.refuse_set(needs, ("documents",), "each row of a table is one document")
            self.refuse_unread_for(files, needs)
        return {
            name: stream_of(each, self.documents, self.column, self.encoding, self.header)
            for name, each in files.items()
        }


def stream_of(
    files: list[Path],
    unit: Documents | None = None,
    column: str | None = "text",
    encoding: str = "utf-8",
    header: bool = True,
) -> Stream:
    """The text of some files. With a table among them, it is a stream of documents."""
    columns = [column if suffix_of(file) in TABLE_SUFFIXES else None for file in files]
    key = key_of(digests(files), [*map(suffix_of, files)], columns, unit, encoding, header)

    def running() -> Iterator[str]:
        last = "\n"
        for file in files:
            if not last.endswith("\n"):
                yield (last := "\n")
            for last in read_chunks(file, encoding):
                yield last

    def documents() -> Iterator[str]:
        for file, its_column in zip(files, columns, strict=True):
            yield from filter(str.strip, _documents(file, unit, its_column, encoding, header))

    return Stream(documents, key) if unit or any(columns) else Stream(running, key, False)


def _documents(
    file: Path, unit: Documents | None, column: str | None, encoding: str, header: bool
) -> Iterator[str]:
    if column:
        yield from (row.text(0) for row in read_rows(file, [column], encoding, header))
    elif unit == "lines":
        yield from read_lines(file, encoding)
    elif unit == "paragraphs":
        runs = groupby(read_lines(file, encoding), lambda line: bool(line.strip()))
        yield from ("\n".join(lines) for filled, lines in runs if filled)
    else:
        yield "".join(read_chunks(file, encoding))
