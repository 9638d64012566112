"""Data made of images: from their pixels to splits."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.data.augment import Augment
from tzoo.data.base import Batch, Data, DataSource, ImageTransform, Needs, Split
from tzoo.data.cache import key_of
from tzoo.data.hashes import Hashes, hash_of
from tzoo.data.labels import answer_array
from tzoo.data.pool import Pool
from tzoo.data.preprocess import Preprocess
from tzoo.data.subset import with_train_fraction

_STATISTICS_FROM = 2**23  # values
_LARGEST = 4096  # pixels on a side


class ImageExample(NamedTuple):
    store: int
    """Which array of pixels holds it."""
    row: int
    answer: Any
    digest: str
    place: str
    hashes: Hashes


def hash_pixels(pixels: np.ndarray) -> int:
    """The same for an image of shape (channels, height, width) in any lossless format."""
    grey = len(pixels) > 1 and (pixels[0] == pixels[1:]).all()
    return hash_of(np.ascontiguousarray(pixels[:1] if grey else pixels).tobytes())


def digest_of(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@dataclass(eq=False)
class Pictures(Split):
    """Some rows of an array of bytes, shaped (images, channels, side, side)."""

    pixels: np.ndarray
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

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        pixels, wanted = self.pixels[self.rows[rows]], self.preprocess
        augment = self.augment if self.augment and self.augment.transforms else None
        if augment or pixels.shape[1:3] != (wanted.channels, wanted.size):
            from PIL import Image

            planes = pixels[:, 0] if pixels.shape[1] == 1 else pixels.transpose(0, 2, 3, 1)
            pixels = np.stack(
                [
                    augment.picture(it, wanted, int(seed)) if augment else wanted.pixels(it)
                    for it, seed in zip(map(Image.fromarray, planes), seeds, strict=True)
                ]
            )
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
        stores: list[np.ndarray],
        pool: Pool[ImageExample],
        labels: tuple[str, ...] | None,
        preprocess: Preprocess,
        needs: Needs,
    ) -> Data:
        pool = with_train_fraction(pool, self.train_fraction, needs)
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
    shaped: Preprocess, stores: list[np.ndarray], train: list[ImageExample]
) -> Preprocess:
    """`shaped` with the mean and deviation of training images, drawn evenly if they are many."""
    store = stores[train[0].store]
    every = 1 + len(train) * store[0].size // _STATISTICS_FROM
    values = store[[picture.row for picture in train[::every]]]
    axes = (0, 2, 3) if store.shape[1] == shaped.channels else None
    mean, std = (np.atleast_1d(each(values, axes) / 255).round(4) for each in (np.mean, np.std))
    return shaped.changed({"mean": mean.tolist(), "std": std.clip(1 / 255).tolist()})
