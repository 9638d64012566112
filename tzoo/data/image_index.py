"""What is learnt of each image in one pass over its bytes, and kept until its file changes."""

import hashlib
import io
import mimetypes
import os
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from tzoo.core.errors import TzooError
from tzoo.data.cache import cached, progress
from tzoo.data.cores import in_processes, in_threads
from tzoo.data.files import is_settled, read_bytes, stamp
from tzoo.data.hashes import hash_of
from tzoo.data.preprocess import decoded

FACTS = np.dtype(
    [
        ("digest", "V16"),  # of the SHA-256 of its bytes, for the data's fingerprint
        ("check", "<u8"),  # a quick hash of its bytes, to see that they are still the same
        ("length", "<i8"),
        ("key", "<i8"),  # equal for copies: the hash of its pixels, or of a JPEG's coded picture
        ("short", "<i4"),  # its sides
        ("long", "<i4"),
        ("grey", "?"),
        ("coded", "?"),  # it is a JPEG that has not been decoded
        ("broken", "?"),
    ]
)

_CHUNK = 1024  # images in an entry of the cache, on average
_AHEAD = 32  # files
_BASELINE_OR_PROGRESSIVE = (0xC0, 0xC1, 0xC2)


@cache
def image_suffixes() -> frozenset[str]:
    """Image suffixes, even those that Pillow cannot open, so that no image is silently skipped."""
    known = {suffix for suffix, kind in mimetypes.types_map.items() if kind.startswith("image/")}
    return frozenset(known | {".webp", ".jfif", ".avif", ".heic", ".jp2", ".tga", ".apng"})


def hash_pixels(pixels: np.ndarray) -> int:
    """The same for an image of shape (channels, height, width) in any lossless format."""
    grey = len(pixels) > 1 and (pixels[0] == pixels[1:]).all()
    return hash_of(np.ascontiguousarray(pixels[:1] if grey else pixels).tobytes())


def pixel_key(image: Any) -> int:
    return hash_pixels(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))


def facts_of(content: bytes) -> tuple[Any, ...]:
    """One row of `FACTS`. Only what is not a whole, ordinary JPEG is decoded."""
    of_bytes = hashlib.sha256(content).digest()[:16], xxh3_64_intdigest(content), len(content)
    if found := _coded_picture(content):
        return *of_bytes, *found, True, False
    try:
        image = decoded(io.BytesIO(content), "")
    except TzooError:
        return *of_bytes, 0, 0, 0, False, False, True
    return *of_bytes, pixel_key(image), *sorted(image.size), image.mode == "L", False, False


def _coded_picture(content: bytes) -> tuple[int, int, int, bool] | None:
    """A JPEG's hash without its metadata, its two sides, and whether it is grey (ITU T.81, B.2)."""
    from PIL.Image import MAX_IMAGE_PIXELS

    if not content.startswith(b"\xff\xd8"):
        return None
    picture, view, start, frame = xxh3_64(), memoryview(content), 2, None
    while start + 10 <= len(content) and content[start] == 0xFF:
        marker, length = struct.unpack_from(">BH", content, start + 1)
        if marker == 0xDA:  # the scans follow, up to the end marker, which a cut file lacks
            if frame is None or (end := content.rfind(b"\xff\xd9", start)) < 0:
                return None
            bits, height, width, channels = frame
            if bits != 8 or not 0 < height * width <= (MAX_IMAGE_PIXELS or 2**32):
                return None
            picture.update(view[start:end])
            key = int.from_bytes(picture.digest(), signed=True)
            return key, min(height, width), max(height, width), channels == 1
        if marker in _BASELINE_OR_PROGRESSIVE:
            frame = struct.unpack_from(">BHHB", content, start + 4)
        if marker < 0xE0:  # those above are applications' data and comments
            picture.update(view[start : start + 2 + length])
        start += 2 + length
    return None


class Source(ABC):
    """Encoded images that can be read one at a time, by any process."""

    facts: np.ndarray
    parts: np.ndarray | None = None
    """Where images can only be read many at a time: each one's part, or -1 if it stands alone."""

    @abstractmethod
    def read(self, row: int) -> bytes: ...

    @abstractmethod
    def place(self, row: int) -> str: ...


class LooseFiles(Source):
    def __init__(self, files: Sequence[str]) -> None:
        # An array, as forked workers would each come to hold their own copy of a list.
        self.files = np.array([os.fsencode(file) for file in files])
        names = np.array([*map(zlib.crc32, self.files)])
        self.facts = in_chunks("Reading images", lambda rows: _index(files[rows]), names)

    def read(self, row: int) -> bytes:
        return read_bytes(self.place(row))

    def place(self, row: int) -> str:
        return os.fsdecode(self.files[row])


def _index(files: Sequence[str]) -> np.ndarray:
    def read(number: int) -> tuple[Any, ...]:
        for later in files[number + _AHEAD if number else 0 : number + _AHEAD + 1]:
            _announce(later)
        return facts_of(read_bytes(files[number]))

    def compute() -> np.ndarray:
        return np.array(in_threads(read, range(len(files))), FACTS)

    stamps = [*map(stamp, files)]
    return cached_array(["files", stamps], compute) if is_settled(stamps) else compute()


def _announce(file: str) -> None:
    """Has the system fetch a file in the background. A disk is quicker with many to fetch."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(file, "rb", buffering=0) as stream:  # noqa: PTH123
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


class InMemory(Source):
    """Images that a text table holds in base 64."""

    def __init__(self, contents: Sequence[bytes], places: Sequence[str]) -> None:
        self.contents, self.places = contents, places
        checks = np.array([*map(xxh3_64_intdigest, contents)], np.uint64)

        def index(rows: slice) -> np.ndarray:
            return cached_array(
                ["bytes", checks[rows].tolist()],
                lambda: np.array(in_threads(facts_of, contents[rows]), FACTS),
            )

        self.facts = in_chunks("Reading images", index, checks)

    def read(self, row: int) -> bytes:
        return self.contents[row]

    def place(self, row: int) -> str:
        return self.places[row]


def in_chunks(
    title: str, work: Callable[[slice], np.ndarray], hashes: np.ndarray, dtype: Any = FACTS
) -> np.ndarray:
    """Does `work` on runs of images, whose borders follow from their `hashes`.

    A new image thus changes one run only, and the cache still holds what was found for the others.
    """
    borders = sorted({0, *np.flatnonzero(hashes % _CHUNK == 0).tolist(), len(hashes)})
    found, chunks = [], [slice(*each) for each in pairwise(borders)]
    with progress(title, len(hashes)) as advance:
        for result in in_processes(work, chunks, worth_it=len(hashes) > 3 * _CHUNK):
            found.append(result)
            advance(len(result))
    return np.concatenate(found or [np.zeros(0, dtype)])


def cached_array(content: Any, compute: Callable[[], np.ndarray]) -> np.ndarray:
    def build(folder: Path) -> None:
        np.save(folder / "array.npy", compute())

    return np.load(cached("images", content, build) / "array.npy")
