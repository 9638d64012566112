"""Data made of images: from their pixels to splits."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.data.augment import Augment
from tzoo.data.base import Batch, Data, DataSource, ImageTransform, Needs, Split
from tzoo.data.cache import key_of
from tzoo.data.hashes import Hashes
from tzoo.data.labels import answer_array
from tzoo.data.notices import MOST_NAMED
from tzoo.data.pool import Pool
from tzoo.data.preprocess import Preprocess

if TYPE_CHECKING:
    from PIL.Image import Image

_STATISTICS_FROM = 2**23  # values
_LARGEST = 4096  # pixels on a side


class ImageExample(NamedTuple):
    store: int
    """Which store holds it."""
    row: int
    answer: Any
    digest: str
    place: str
    hashes: Hashes


def digest_of(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Store(ABC):
    """Images by row."""

    @abstractmethod
    def picture(self, row: int, least_side: int | None = None) -> "Image":
        """At its full size, or any size whose sides are at least `least_side`."""

    @abstractmethod
    def place(self, row: int) -> str: ...

    @abstractmethod
    def pixels(self, rows: np.ndarray, preprocess: Preprocess) -> np.ndarray:
        """Resized, as bytes of shape (images, channels, side, side)."""

    @abstractmethod
    def sample(self, rows: np.ndarray, preprocess: Preprocess, values: int) -> np.ndarray:
        """Like `pixels`, of evenly drawn images that hold at most about so many `values`."""

    @abstractmethod
    def decodes(self, rows: np.ndarray, preprocess: Preprocess) -> bool:
        """Whether `pixels` has more to do than to copy."""

    def each(self, work: Callable[[int], np.ndarray], count: int) -> np.ndarray:
        """The results of `work` on so many of its images, on several threads if that pays."""
        return np.stack([*map(work, range(count))])

    def local_order(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
        return None

    def unreadable(self, rows: np.ndarray) -> list[str]:
        """The places of those that turned out to be broken when they were decoded."""
        return []


@dataclass(eq=False)
class ArrayStore(Store):
    """Bytes of shape (images, channels, side, side)."""

    array: np.ndarray
    name: str

    def picture(self, row: int, least_side: int | None = None) -> "Image":
        from PIL import Image

        planes = self.array[row]
        return Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))

    def place(self, row: int) -> str:
        return f"{self.name}, image {row + 1}"

    def pixels(self, rows: np.ndarray, preprocess: Preprocess) -> np.ndarray:
        if self.decodes(rows, preprocess):
            return self.each(lambda n: preprocess.pixels(self.picture(rows[n])), len(rows))
        return self.array[rows]

    def sample(self, rows: np.ndarray, preprocess: Preprocess, values: int) -> np.ndarray:
        return self.array[rows[:: 1 + len(rows) * self.array[0].size // values]]

    def decodes(self, rows: np.ndarray, preprocess: Preprocess) -> bool:
        return self.array.shape[1:3] != (preprocess.channels, preprocess.size)


@dataclass(eq=False)
class Pictures(Split):
    """Some rows of a store."""

    store: Store
    rows: np.ndarray
    labels: np.ndarray | None
    preprocess: Preprocess
    augment: Augment | None
    leaves_bytes: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def as_bytes(self) -> tuple[Split, ImageTransform]:
        return replace(self, leaves_bytes=True), partial(
            _transformed, self.preprocess, self.augment
        )

    @property
    def is_slow(self) -> bool:
        transforms = self.augment and self.augment.transforms
        return bool(transforms) or self.store.decodes(self.rows, self.preprocess)

    def picture(self, row: int) -> "Image":
        return self.store.picture(self.rows[row])

    def place(self, row: int) -> str:
        return self.store.place(self.rows[row])

    def local_order(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
        return self.store.local_order(self.rows[rows], random)

    def notices(self, name: str) -> list[Notice]:
        places = self.store.unreadable(self.rows)
        text = (
            f"{len(places):,} of its images cannot be decoded, and a grey picture stood in for "
            f"each: {'; '.join(places[:MOST_NAMED])}. Replace or remove them."
        )
        return [Notice("unknown", name, text)] if places else []

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        stored, wanted, augment = self.rows[rows], self.preprocess, self.augment
        if augment and augment.transforms:
            least_side = augment.transforms[0].least_side(wanted)

            def transformed(n: int) -> np.ndarray:
                picture = self.store.picture(stored[n], least_side)
                return augment.picture(picture, wanted, int(seeds[n]))

            pixels = self.store.each(transformed, len(rows))
        else:
            pixels = self.store.pixels(stored, wanted)
        images = torch.from_numpy(np.ascontiguousarray(pixels))
        if not self.leaves_bytes:
            images = _transformed(wanted, self.augment, seeds, images)
        batch = {"pixel_values": images}
        if self.labels is not None:
            batch["labels"] = torch.from_numpy(self.labels[rows])
        return batch


def _transformed(
    preprocess: Preprocess, augment: Augment | None, seeds: np.ndarray, pixels: Tensor
) -> Tensor:
    return preprocess.normalize(augment(pixels, seeds) if augment else pixels).contiguous()


class PictureSource(DataSource):
    """Images, each with a class, a number or captions."""

    images: ClassVar[bool] = True
    usual: ClassVar[Augment] = Augment(shift=0.125, flip=True)
    """What `augment: true` stands for."""

    size: Annotated[int, Field(gt=0, le=_LARGEST)] | None = None
    """The side that images are resized to. Unset, the model's `image_size`, or else their own."""
    channels: Literal[1, 3] | None = None
    """1 for grey, 3 for colour. Unset, the model's, or else 1 only if every image is grey."""
    augment: Augment = True  # type: ignore[assignment]
    """`true`, `false`, or changes to the usual `shift`, `flip` and `erase`. For training only."""
    train_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Trains on this share of the training images: a fixed draw that keeps the classes' shares."""

    @field_validator("augment", mode="before")
    @classmethod
    def _expand_augment(cls, given: Any) -> Any:
        return cls.usual.overridden(given)

    def shape(self, needs: Needs) -> dict[str, int]:
        """The `size` and `channels` that the options or the model settle."""
        own = {"size": self.size, "channels": self.channels}
        asked = {"size": needs.image_size, "channels": needs.channels}
        if (needs.image_size or 0) > _LARGEST:
            raise TzooError(f"model.image_size: images have at most {_LARGEST} a side. Lower it.")
        for key in own:
            if own[key] and asked[key] and own[key] != asked[key]:
                raise TzooError(
                    f"data.{key}: is {own[key]}, but the model takes {asked[key]}. Remove one."
                )
        return {key: value for key in own if (value := own[key] or asked[key])}

    def preprocessing(self, needs: Needs, native: Mapping[str, int]) -> Preprocess:
        """A trained model's preprocessing or a new one, at the settled shape."""
        if needs.preprocess is None:
            return Preprocess.model_validate({**native, **self.shape(needs)})
        old, shape = needs.preprocess, self.shape(needs)
        margin = old.resize and old.resize * shape.get("size", old.size) // old.size
        return old.changed({**shape, "resize": margin})

    def assemble(
        self,
        stores: Sequence[Store],
        pool: Pool[ImageExample],
        labels: tuple[str, ...] | None,
        preprocess: Preprocess,
        needs: Needs,
    ) -> Data:
        splits = pool.splits
        if needs.preprocess is None and "train" in splits:
            preprocess = _standardizing(preprocess, stores, splits["train"])
        data = Data({}, {}, preprocess=preprocess, labels=labels)
        for name, pictures in splits.items():
            store, rows, answers, digests, *_ = zip(*pictures, strict=True)
            data.splits[name] = Pictures(
                stores[store[0]],
                np.array(rows),
                None if needs.form in ("captions", "images") else answer_array(answers, labels),
                preprocess,
                self.augment if name == "train" else None,
            )
            data.fingerprints[name] = key_of(digests, answers)
            data.counts[f"{name}/examples"] = len(pictures)
        pool.record(data, needs)
        return data


def _standardizing(
    shaped: Preprocess, stores: Sequence[Store], train: list[ImageExample]
) -> Preprocess:
    """`shaped` with the mean and deviation of training images, drawn evenly if they are many."""
    rows = np.array([picture.row for picture in train])
    values = stores[train[0].store].sample(rows, shaped, _STATISTICS_FROM)
    axes = (0, 2, 3) if values.shape[1] == shaped.channels else None
    mean, std = (np.atleast_1d(each(values, axes) / 255).round(4) for each in (np.mean, np.std))
    return shaped.changed({"mean": mean.tolist(), "std": std.clip(1 / 255).tolist()})
