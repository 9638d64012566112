"""64-bit hashes that recognize an input regardless of its case, spacing or file."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from tzoo.data.vocabulary import code_points

# A longer line is cut into passages of about 150 characters, so that a part of it is known too.
_LONG_LINE = 400
_SHORTEST_PASSAGE = 50
_GRAM = 8
_CARRIED = 2**18  # the most characters of an unfinished line that are held


class Hashes(NamedTuple):
    """The hashes of one example."""

    key: int
    """The hash of the whole input. Examples with equal keys are duplicates and share a split."""
    parts: tuple[int, ...] = ()
    """The hash of each passage of the input, if there are several."""
    answer: tuple[int, ...] = ()
    """The hashes of the target text and of its passages."""
    is_one_text: bool = True

    @classmethod
    def of(cls, texts: Sequence[str], answer: str = "") -> Self:
        key, parts = _whole_and_parts(texts)
        if not answer:
            return cls(key, parts, (), len(texts) == 1)
        target, its_parts = _whole_and_parts([answer])
        return cls(key, parts, (target, *its_parts), len(texts) == 1)


def _whole_and_parts(texts: Sequence[str]) -> tuple[int, tuple[int, ...]]:
    key = hash_of(plain("".join(texts)).encode())
    if len(texts) == 1 and len(texts[0]) <= _LONG_LINE and "\n" not in texts[0]:
        return key, ()
    pieces = (plain(piece) for text in texts for piece in passages([text]))
    return key, tuple(hash_of(piece.encode()) for piece in pieces if piece)


def plain(text: str) -> str:
    """Normalizes case, whitespace and Unicode forms, so that duplicates compare equal."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    return "".join(text.casefold().split())


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def passages(chunks: Iterable[str]) -> Iterator[str]:
    """The same text as lines with their ends, and long lines in pieces."""
    rest = ""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        for line in lines:
            if len(line) > _LONG_LINE:
                *pieces, line = _pieces(line)
                yield from pieces
            yield line + "\n"
        if len(rest) > _CARRIED:
            *pieces, rest = _pieces(rest)
            yield from pieces
            if len(rest) > _CARRIED:
                yield rest
                rest = ""
    if rest:
        yield from _pieces(rest) if len(rest) > _LONG_LINE else [rest]


def _pieces(line: str) -> list[str]:
    """Splits a line by content-defined chunking, so that an edit moves only nearby cuts."""
    codes = code_points(line).astype(np.uint32) | 0x20  # ASCII letters in lower case
    mixed = np.zeros(len(codes) - _GRAM, np.uint32)
    for offset in range(_GRAM):
        mixed = (mixed + codes[offset : offset - _GRAM]) * np.uint32(0x9E3779B1)
    cuts = [0]
    for cut in (np.flatnonzero(mixed < 2**32 // 100) + _GRAM).tolist():
        if min(cut - cuts[-1], len(line) - cut) >= _SHORTEST_PASSAGE:
            cuts.append(cut)
    return [line[start:end] for start, end in pairwise([*cuts, len(line)])]


def hash_set(*arrays: np.ndarray | Sequence[int]) -> np.ndarray:
    """All the hashes, sorted and each once."""
    found = np.sort(np.concatenate([np.asarray(each, np.int64) for each in ((), *arrays)]))
    return found[np.append(True, found[1:] != found[:-1])] if len(found) else found


def among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each of `hashes` is in the sorted array `known`."""
    if not len(known):
        return np.zeros(len(hashes), bool)
    return known[known.searchsorted(hashes).clip(max=len(known) - 1)] == hashes
