"""Resized images on disk, each added when it is first decoded, by whichever process does that."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from tzoo.core.errors import TzooError
from tzoo.data.cache import cached, grown, locked, mapped
from tzoo.data.preprocess import Preprocess
from tzoo.data.pruning import cache_limit

_SHARE_OF_LIMIT = 4  # one set takes at most a quarter of the cache
_SLOT = np.dtype([("image", "<u8"), ("sum", "<u8")])


class PixelCache:
    """`pixels` holds the images one after another, and `slots` says which each of them is.

    Every read is checked against its slot's checksum, so a write that was cut short, damage and
    pruning only mean that an image is decoded again.
    """

    def __init__(self, checks: np.ndarray, preprocess: Preprocess) -> None:
        """`checks` are the hashes of the set's files."""
        self.images, self.image_of = np.unique(checks, return_inverse=True)
        self.size = preprocess.channels * preprocess.size**2
        # The least hash names the set, and is most likely the same with a few images more or less.
        content = [int(self.images[0]), preprocess.model_dump(exclude={"mean", "std"})]
        self.folder = cached("pixels", content, lambda to: (to / "in use").write_bytes(b"\0"))
        self._in_use = mapped(self.folder / "in use", "uint8")
        self._forget()
        with suppress(OSError, TzooError), locked(self.folder):
            self._catch_up()
            if self._known + int((self._slot < 0).sum()) > self.capacity(self.size):
                for name in ("slots", "pixels"):  # they are full of images that have left the set
                    (self.folder / name).unlink(missing_ok=True)
                self._forget()

    @staticmethod
    def capacity(size: int) -> int:
        return cache_limit() // _SHARE_OF_LIMIT // (size + _SLOT.itemsize)

    def holds(self, rows: np.ndarray) -> bool:
        return bool((self._slot[self.image_of[rows]] >= 0).all())

    def read(self, rows: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Fills `pixels` with those of `rows` that it has, and gives the places of the others."""
        images, missing = self.image_of[rows], np.ones(len(rows), bool)
        with suppress(OSError):
            if (self._slot[images] < 0).any():
                self._catch_up()
            slots, sums, seeds = (
                it[images].tolist() for it in (self._slot, self._sum, self.images)
            )
            with (self.folder / "pixels").open("rb", buffering=0) as stream:
                for place, (image, slot) in enumerate(zip(pixels, slots, strict=True)):
                    if slot >= 0:
                        stream.seek(slot * self.size)
                        stream.readinto(image)
                        missing[place] = xxh3_64_intdigest(image, seeds[place]) != sums[place]
        return np.flatnonzero(missing)

    def write(self, rows: np.ndarray, pixels: np.ndarray) -> None:
        seeds = self.images[self.image_of[rows]].tolist()
        slots = [
            (it, xxh3_64_intdigest(image, it)) for it, image in zip(seeds, pixels, strict=True)
        ]
        with suppress(OSError, TzooError), locked(self.folder):  # a full disk only costs time
            self._catch_up()
            if self._known < self.capacity(self.size):
                _write_at(self.folder / "pixels", self._known * self.size, pixels)
                _write_at(
                    self.folder / "slots", self._known * _SLOT.itemsize, np.array(slots, _SLOT)
                )
                self._catch_up()
        grown(pixels.nbytes)

    def _forget(self) -> None:
        self._known = 0
        self._slot, self._sum = np.full(len(self.images), -1), np.zeros_like(self.images)

    def _catch_up(self) -> None:
        """Learns of the slots that have been added since it last looked."""
        file = self.folder / "slots"
        count = file.stat().st_size // _SLOT.itemsize if file.exists() else 0
        if count < self._known:
            self._forget()
        if count > self._known:
            new = np.fromfile(file, _SLOT, count - self._known, offset=self._known * _SLOT.itemsize)
            found = self.images.searchsorted(new["image"]).clip(max=len(self.images) - 1)
            ours = np.flatnonzero(self.images[found] == new["image"])
            self._slot[found[ours]], self._sum[found[ours]] = self._known + ours, new["sum"][ours]
            self._known += len(new)


def _write_at(file: Path, offset: int, values: np.ndarray) -> None:
    file.touch()
    with file.open("rb+") as stream:
        stream.seek(offset)
        stream.write(values.tobytes())
