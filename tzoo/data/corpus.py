"""Text that is tokenized once, into a memory-mapped file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.core.storage import read_json, write_json
from tzoo.data.base import Needs
from tzoo.data.cache import FORMAT, cached, key_of, mapped, progress
from tzoo.data.frame import Frame
from tzoo.data.notices import MOST_NAMED
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import Texts, TokenizerType

# In characters. The tokenizer spreads the pieces of a group over all cores.
_PIECE = 2**13
_GROUP = 2**20
_SEARCHED = 200  # pieces of a group in which unknown characters are looked up
# Places where no tokenizer that splits on words would join the two sides, best first.
_CUTS = (re.compile(r"(?<=\S)(?= \S)"), re.compile(r"(?<=\S\n)(?=\S)"))


@dataclass(frozen=True)
class Stream:
    """Running text in chunks of any size, or else whole `documents`."""

    read: Texts
    key: str
    """Differs whenever the text does."""
    documents: bool = True
    characters: int | None = None

    @classmethod
    def of(cls, texts: Sequence[str], documents: bool = True) -> Self:
        return cls(lambda: texts, key_of(texts, documents), documents, sum(map(len, texts)))


class Corpus:
    """Token `ids`; document i lies from `offsets[i]` to `offsets[i + 1]`."""

    def __init__(self, folder: Path) -> None:
        about = read_json(folder / "about.json", FORMAT)
        self.folder = folder
        self.unknown: int = about["unknown"]
        self.unknown_texts: list[str] = about["unknown_texts"]
        """Some of the stretches that became the unknown token."""
        self.offsets = mapped(folder / "offsets", "int64", (about["documents"] + 1,))
        self.ids = mapped(folder / "ids", about["dtype"], (int(self.offsets[-1]),))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder,)  # another process maps the file instead of copying it

    def __getitem__(self, document: int) -> np.ndarray:
        return self.ids[self.offsets[document] : self.offsets[document + 1]]


def settle(asked: TokenizerType | None, default: str, needs: Needs) -> TokenizerType:
    """Returns the type of tokenizer to train if the model has none of its own."""
    refuse_other("tokenizer", asked, needs.tokenizer)
    return asked or choose("tokenizer", default)


def refuse_other(key: str, asked: TokenizerType | None, brought: Tokenizer | None) -> None:
    if asked and brought and asked.dump() != brought.recipe:
        recipe = ", ".join(f"{name}: {value}" for name, value in (brought.recipe or {}).items())
        raise TzooError(
            f"data.{key}: the trained model brings another tokenizer ({recipe or 'its own'}), and "
            f"its weights fit no other. Remove the key, or override it with data.{key}=null."
        )


def fit(kind: TokenizerType, needs: Needs, streams: Sequence[Stream]) -> Tokenizer:
    """A new tokenizer, fitted on the training `streams`."""
    if kind.learns and not streams:
        raise TzooError(
            f"data.tokenizer: '{kind.entry().name}' is fitted on training text. "
            "Give data.train, or start from a model that has a tokenizer."
        )

    def fitted() -> Tokenizer:
        with progress("Fitting the tokenizer", None):
            return kind.fit(
                lambda: (text for stream in streams for text in stream.read()), needs.special_tokens
            )

    if not kind.entry().built_in:  # a user's code may have changed since the last run
        return fitted()
    content = {
        "recipe": kind.dump(),
        "special": needs.special_tokens,
        "texts": [stream.key for stream in streams],
    }
    return Tokenizer.load(cached("tokenizers", content, lambda folder: fitted().save(folder)))


def tokenizer_with_cls(kind: TokenizerType, needs: Needs, streams: Sequence[Stream]) -> Tokenizer:
    """The model's tokenizer or a new one, which puts CLS and SEP around a text if it has them."""
    tokenizer = needs.tokenizer or fit(kind, needs, streams)
    unframed = {"cls", "sep"} <= tokenizer.roles.keys() and not tokenizer.frame().after
    return tokenizer.reframed("cls", "sep") if unframed else tokenizer


def tokenize(stream: Stream, tokenizer: Tokenizer, frame: Frame | None = None) -> Corpus:
    """The stream's ids, each document inside `frame`. Running text is one document."""
    before, after = (frame.before, frame.after) if frame else ((), ())
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1)

    def build(folder: Path) -> None:
        joint = np.array([*after, *before], dtype)
        written, documents, unknown = len(before), 0, 0
        unknown_texts: dict[str, None] = {}
        with (
            (folder / "ids").open("wb") as ids_file,
            (folder / "offsets").open("wb") as offsets_file,
            progress("Tokenizing", stream.characters) as advance,
        ):
            ids_file.write(np.array(before, dtype).data)
            offsets_file.write(np.zeros(1, np.int64).data)
            for pieces, closing in _groups(stream):
                ids, lengths = tokenizer.encode_many(pieces)
                ends = lengths.cumsum()[closing]
                unknown += len(places := np.flatnonzero(ids == tokenizer.unknown_id))
                faulty = np.unique(lengths.cumsum().searchsorted(places, "right"))
                for piece in faulty[:_SEARCHED] if len(unknown_texts) <= MOST_NAMED else ():
                    unknown_texts |= dict.fromkeys(tokenizer.unknown_in(pieces[piece]))
                ids = np.insert(
                    ids.astype(dtype), ends.repeat(len(joint)), np.tile(joint, len(ends))
                )
                ids_file.write(ids.data)
                offsets_file.write(
                    (written + ends + len(joint) * np.arange(len(ends)) + len(after)).data
                )
                written, documents = written + len(ids), documents + len(ends)
                advance(sum(map(len, pieces)))
        about = {"dtype": dtype.name, "documents": documents, "unknown": unknown}
        about["unknown_texts"] = list(unknown_texts)[: MOST_NAMED + 1]
        write_json(folder / "about.json", about, FORMAT)

    return Corpus(cached("tokens", [stream.key, tokenizer.fingerprint, before, after], build))


def _groups(stream: Stream) -> Iterator[tuple[list[str], list[bool]]]:
    """Pieces to encode at once, and whether each is the last of its document."""
    pieces: list[str] = []
    closing: list[bool] = []
    size = 0
    for chunks in ([text] for text in stream.read()) if stream.documents else [stream.read()]:
        for piece in _pieces(chunks):
            if size >= _GROUP:
                yield pieces, closing
                pieces, closing, size = [], [], 0
            pieces.append(piece)
            closing.append(False)
            size += len(piece) + 1
        closing[-1] = True
    if pieces:
        yield pieces, closing


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut where that changes no token. Gives at least one piece."""
    rest = ""
    for chunk in chunks:
        rest, start = rest + chunk, 0
        while len(rest) - start > 4 * _PIECE:
            found = (cut.search(rest, start + _PIECE, start + 4 * _PIECE) for cut in _CUTS)
            end = next((match.start() for match in found if match), start + 4 * _PIECE)
            yield rest[start:end]
            start = end
        rest = rest[start:]
    yield rest
