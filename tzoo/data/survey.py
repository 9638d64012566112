"""The hashes of a text's passages and documents, found in one pass and kept in the cache."""

import hashlib
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np

from tzoo.data.cache import cached, cached_json, mapped, progress
from tzoo.data.corpus import Stream
from tzoo.data.hashes import among, hash_of, passages, plain

MIN_COPY_LENGTH = 32
"""The fewest non-space characters that count as a copy. Shorter matches occur in any text."""

_COLUMNS = {"hashes": "q", "sizes": "i", "weights": "i", "ends": "b", "keys": "q", "firsts": "q"}


class PassageIndex:
    """For each passage its hash, its size, its weight, and whether it ends its line.

    A weight counts characters without spaces. For each document, its key and its first passage.
    """

    def __init__(self, stream: Stream) -> None:
        folder = cached("passages", [stream.key, _COLUMNS], lambda folder: _write(stream, folder))
        found = {name: mapped(folder / name, code) for name, code in _COLUMNS.items()}
        self.hashes, self.sizes, self.weights, self.ends, self.keys, self.firsts = found.values()

    def copied(self, known: np.ndarray) -> np.ndarray:
        """Marks runs of `known` passages that are long enough to be copies, across blank lines."""
        known = known | (self.weights == 0)
        stretch = np.cumsum(~known)
        return known & (np.bincount(stretch, self.weights * known)[stretch] >= MIN_COPY_LENGTH)

    def widened(self, chosen: np.ndarray) -> np.ndarray:
        """Adds each passage's neighbours in its line, as one at an edit is only partly new."""
        chosen, joined = chosen.copy(), self.ends[:-1] == 0
        for _ in range(2):  # chunk boundaries may need one passage to realign after an edit
            before = chosen.copy()
            chosen[1:] |= before[:-1] & joined
            chosen[:-1] |= before[1:] & joined
        return chosen

    def documents_in(self, trained: np.ndarray) -> np.ndarray:
        """Whether `trained` holds each document: whole, every line of it, or most of its text."""
        if not len(self.keys) or not len(trained):
            return np.zeros(len(self.keys), bool)
        known = among(self.hashes, trained)
        total, present, copied = (
            np.add.reduceat(self.weights * chosen, self.firsts, dtype=np.int64)
            for chosen in (True, known, self.copied(known))
        )
        return among(self.keys, trained) | (present == total) | (2 * copied > total)


def _write(stream: Stream, folder: Path) -> None:
    columns = {name: array(code) for name, code in _COLUMNS.items()}
    hashes, sizes, weights, ends, keys, firsts = columns.values()
    with progress("Reading", stream.characters):
        for chunks in ([text] for text in stream.read()) if stream.documents else [stream.read()]:
            first = len(hashes)
            for passage in passages(chunks):
                bare = plain(passage)
                hashes.append(hash_of(bare.encode()))
                sizes.append(len(passage))
                weights.append(len(bare))
                ends.append(passage.endswith("\n"))
            if stream.documents and len(hashes) > first:
                single = len(hashes) == first + 1
                keys.append(hashes[-1] if single else hash_of(plain("".join(chunks)).encode()))
                firsts.append(first)
    for name, values in columns.items():
        (folder / name).write_bytes(values)


def by_content(stream: Stream) -> tuple[Stream, int]:
    """Returns the stream keyed by a hash of its text alone, and its number of documents."""

    def measure() -> tuple[str, int, int]:
        content, characters, texts = hashlib.sha256(), 0, 0
        with progress("Reading", stream.characters) as advance:
            for text in stream.read():
                content.update(text.encode() + b"\xff" * stream.documents)
                characters, texts = characters + len(text), texts + 1
                advance(len(text))
        return content.hexdigest()[:32], characters, texts

    key, characters, texts = cached_json("contents", stream.key, measure)
    return replace(stream, key=key, characters=characters), texts
