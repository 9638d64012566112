"""A user's images, decoded as they are read."""

import io
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_64_intdigest

from tzoo.core.errors import TzooError
from tzoo.data.cache import cache_folder, cached_json
from tzoo.data.cores import in_threads
from tzoo.data.image_index import Source, cached_array, in_chunks, pixel_key
from tzoo.data.pictures import Store
from tzoo.data.pixel_cache import PixelCache
from tzoo.data.preprocess import Preprocess, decoded, planes

if TYPE_CHECKING:
    from PIL.Image import Image

_WINDOW = 2**31  # bytes of compressed parts that a shuffle draws on at a time
_LEAST_PARTS = 4
_WORTH_THREADS = 100**2  # pixels; with fewer, Python's share of the time is too large
_NAMED = 5


class FileStore(Store):
    """Row n is the image at `rows[n]` of `sources[source_of[n]]`."""

    def __init__(self, sources: Sequence[Source], source_of: np.ndarray, rows: np.ndarray) -> None:
        self.sources, self.source_of, self.rows = sources, source_of, rows
        starts = np.cumsum([0, *(len(source.facts) for source in sources)])
        everywhere = starts[source_of] + rows
        self.facts = np.concatenate([source.facts for source in sources])[everywhere]
        self.parts = _parts(sources, starts)[everywhere]
        areas = self.facts["short"].astype(float) * self.facts["long"]
        self._are_large = areas.sum() > _WORTH_THREADS * len(areas)
        self._cache: PixelCache | None = None
        self._warned: set[int] = set()
        if broken := np.flatnonzero(self.facts["broken"]).tolist():
            self._refuse(broken)

    def _refuse(self, broken: list[int]) -> None:
        try:
            self._decoded(broken[0], self._read(broken[0]))
        except TzooError as error:
            others = [self.place(row) for row in broken[1 : 1 + _NAMED]]
            listed = "; ".join(others) + "; ..." * (len(broken) > 1 + _NAMED)
            also = f" Likewise {len(broken) - 1:,} more: {listed}" if others else ""
            raise TzooError(f"{error}{also}") from None

    def cache_pixels(self, preprocess: Preprocess) -> None:
        """From now on, keeps images on disk once they are resized, if all of them fit."""
        if len(self.facts) <= PixelCache.capacity(preprocess.channels * preprocess.size**2):
            self._cache = PixelCache(self.facts["check"], preprocess)

    def decodes(self, rows: np.ndarray, preprocess: Preprocess) -> bool:
        return not (self._cache and self._cache.holds(rows))

    def place(self, row: int) -> str:
        return self.sources[self.source_of[row]].place(self.rows[row])

    def picture(self, row: int, least_side: int | None = None) -> "Image":
        from PIL import Image

        content = self._read(row)
        try:
            return self._decoded(row, content, least_side)
        except TzooError as error:
            # Mending the file would change the data, and the run could then not be resumed.
            self._note_unreadable(row, str(error).removesuffix(" Replace or remove it."))
            return Image.new("L", (16, 16), 128)

    def each(self, work: Callable[[int], np.ndarray], count: int) -> np.ndarray:
        return (
            np.stack(in_threads(work, range(count)))
            if self._are_large
            else super().each(work, count)
        )

    def pixels(self, rows: np.ndarray, preprocess: Preprocess) -> np.ndarray:
        def resized(due: np.ndarray) -> np.ndarray:
            return self.each(
                lambda n: planes(preprocess.fitted(preprocess.converted(self.picture(due[n])))),
                len(due),
            )

        if not self._cache:
            return resized(rows)
        pixels = np.empty((len(rows), preprocess.channels, *[preprocess.size] * 2), np.uint8)
        if len(missing := self._cache.read(rows, pixels)):
            pixels[missing] = resized(rows[missing])
            whole = missing[~np.isin(rows[missing], [*self._warned])]
            self._cache.write(rows[whole], pixels[whole])
        return pixels

    def sample(self, rows: np.ndarray, preprocess: Preprocess, values: int) -> np.ndarray:
        every = 1 + len(rows) * preprocess.channels * preprocess.size**2 // values
        return self.pixels(rows[::every], preprocess)

    def pixel_keys(self, rows: np.ndarray) -> np.ndarray:
        """The hashes of these images' pixels. A broken one is an error here."""

        def key(row: int) -> int:
            return pixel_key(self._decoded(row, self._read(row)))

        def keys(chunk: slice) -> np.ndarray:
            return cached_array(
                ["keys", checks[chunk].tolist()],
                lambda: np.array(in_threads(key, rows[chunk].tolist()), np.int64),
            )

        checks = self.facts["check"][rows]
        return in_chunks("Decoding images", keys, checks, np.int64)

    def local_order(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
        """Where much is compressed, a window slides over the shuffled parts."""
        parts = self.parts[rows]
        packed = parts >= 0
        if (size := self.facts["length"][self.parts >= 0].sum()) <= _WINDOW or not packed.any():
            return None
        distinct, part_of = np.unique(parts[packed], return_inverse=True)
        window = min(1, max(_WINDOW / size, _LEAST_PARTS / len(distinct)))
        starts = random.permutation(len(distinct)) / len(distinct)
        times = random.random(len(rows))
        # It wraps around, so that the first and last batches are as mixed as the others.
        times[packed] = (starts[part_of] + window * times[packed]) % 1
        return times.argsort(kind="stable")

    def unreadable(self, rows: np.ndarray) -> list[str]:
        checks = []
        for note in cache_folder().glob("unreadable/*/value.json"):
            with suppress(OSError, ValueError):
                checks.append(json.loads(note.read_bytes()))
        found = rows[np.isin(self.facts["check"][rows], np.array(checks, np.uint64))]
        return [*map(self.place, found.tolist())]

    def _note_unreadable(self, row: int, cause: str) -> None:
        if row not in self._warned:
            self._warned.add(int(row))
            logging.getLogger("tzoo").warning(
                "%s A grey picture stands in for it. Replace or remove it after this run.", cause
            )
            with suppress(TzooError):  # through the cache, the result learns of it from any process
                check = int(self.facts["check"][row])
                cached_json("unreadable", check, lambda: check)

    def _read(self, row: int) -> bytes:
        content = self.sources[self.source_of[row]].read(self.rows[row])
        if xxh3_64_intdigest(content) != int(self.facts["check"][row]):
            raise TzooError(
                f"{self.place(row)}: has changed since this run began. Restore it and run the "
                "same command to resume, or start a new run."
            )
        return content

    def _decoded(self, row: int, content: bytes, least_side: int | None = None) -> "Image":
        return decoded(io.BytesIO(content), _Place(self, row), least_side)


class _Place:
    """Is written out only for an error, as that takes a while in an archive."""

    def __init__(self, store: FileStore, row: int) -> None:
        self.store, self.row = store, row

    def __str__(self) -> str:
        return self.store.place(self.row)


def _parts(sources: Sequence[Source], starts: np.ndarray) -> np.ndarray:
    """A number for each part of any source, and -1 for the images that are in none."""
    parts, first = np.full(starts[-1], -1), 0
    for source, start in zip(sources, starts, strict=False):
        if source.parts is not None:
            parts[start : start + len(source.parts)] = np.where(
                source.parts < 0, -1, first + source.parts
            )
            first += source.parts.max(initial=-1) + 1
    return parts
