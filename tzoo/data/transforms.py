"""Random changes to one training picture, made on the host from that picture's own seed."""

import inspect
import math
import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, model_validator

from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import Part
from tzoo.core.plain import Plain, unwrapped
from tzoo.data.preprocess import Preprocess

if TYPE_CHECKING:
    from PIL.Image import Image

Area = Annotated[float, Field(gt=0, le=1)]

# torchvision and users' code draw from global generators, so threads must take turns.
_drawing = threading.RLock()


class Transform(Part, ABC):
    kind: ClassVar[str] = "transform"
    adapter: ClassVar[str | None] = "tzoo.data.transforms:PlainTransform"

    @abstractmethod
    def apply(self, image: "Image", preprocess: Preprocess, seed: int) -> "Image":
        """The changed picture, of any size. All that is random must come from the 32-bit `seed`."""

    def least_side(self, preprocess: Preprocess) -> int | None:
        """The shorter side to which a picture may be shrunk beforehand, if it may at all."""
        return None


class RandomResizedCrop(Transform):
    """Cuts a random box from the picture, and resizes it to the model's size."""

    scale: tuple[Area, Area] = (0.08, 1.0)
    """The least and the greatest share of the picture's area that the box covers."""
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    """The least and the greatest ratio of its width to its height."""

    @model_validator(mode="after")
    def _least_first(self) -> Self:
        for key, (least, greatest) in {"scale": self.scale, "ratio": self.ratio}.items():
            if least > greatest:
                raise OptionError(key, f"the least comes first: [{greatest}, {least}]")
        return self

    def least_side(self, preprocess: Preprocess) -> int:
        """Even the smallest and narrowest box is then not enlarged."""
        narrowest = min(self.ratio[0], 1 / self.ratio[1])
        return math.ceil(preprocess.size / math.sqrt(self.scale[0] * narrowest))

    def apply(self, image: "Image", preprocess: Preprocess, seed: int) -> "Image":
        crop = _torchvision("RandomResizedCrop", preprocess.size, self.scale, self.ratio)
        with _torch_seeded(seed):
            box = crop.make_params([image])
        right, bottom = box["left"] + box["width"], box["top"] + box["height"]
        cut = image.crop((box["left"], box["top"], right, bottom))
        return cut.resize((preprocess.size, preprocess.size), preprocess.filter)


class RandAugment(Transform):
    """Applies a few of 14 changes of geometry and colour, at the model's size."""

    num_ops: Annotated[int, Field(ge=1, le=64)] = 2
    """How many changes each picture gets."""
    magnitude: Annotated[int, Field(ge=0, le=30)] = 9
    """How strong they are."""

    def least_side(self, preprocess: Preprocess) -> int:
        return preprocess.resize or preprocess.size

    def apply(self, image: "Image", preprocess: Preprocess, seed: int) -> "Image":
        augment = _torchvision("RandAugment", self.num_ops, self.magnitude)
        if image.size != (preprocess.size, preprocess.size):
            image = preprocess.fitted(image)
        with _torch_seeded(seed):
            return augment(image)


class PlainTransform(Plain, Transform):
    """A function of a PIL image, an object that is called on one, or such an object's class."""

    provides: ClassVar[tuple[str, ...]] = ("size",)

    @classmethod
    def around(cls, target: Callable[..., Any], name: str, place: str) -> type[Self]:  # type: ignore[override]
        if not isinstance(target, Hashable):
            raise TzooError(
                f"{place}: this object cannot be hashed. Register its class, "
                f"{type(target).__name__}, or a function that calls it."
            )
        return super().around(target, name, place)

    @classmethod
    def parameters_of(cls, target: Callable[..., Any], place: str) -> list[inspect.Parameter]:
        if isinstance(unwrapped(target), type):
            return super().parameters_of(target, place)
        if not inspect.isroutine(unwrapped(target)):
            return []
        if not (parameters := [*inspect.signature(target).parameters.values()]):
            raise TzooError(f"{place}: a transform is called on a picture. Make it take one.")
        return [each for each in super().parameters_of(target, place) if each != parameters[0]]

    def apply(self, image: "Image", preprocess: Preprocess, seed: int) -> "Image":
        from PIL.Image import Image

        name = self.entry().name
        try:
            change = _callable(self, preprocess.size)
            with _all_seeded(seed):
                changed = change(image)
        except Exception as error:  # a user's code may raise anything
            raise TzooError(
                f"data.augment: '{name}' raised {type(error).__name__}: {str(error).rstrip('.')}. "
                f"It was given a PIL image of {image.width} x {image.height} in mode {image.mode}."
            ) from error
        if not isinstance(changed, Image):
            raise TzooError(
                f"data.augment: '{name}' returns a {type(changed).__name__}. Make it return a PIL "
                "image, without ToTensor or Normalize: tzoo normalizes on the device."
            )
        return preprocess.converted(changed)


@lru_cache(64)
def _callable(transform: PlainTransform, size: int) -> Callable[["Image"], Any]:
    target, arguments = transform.code(), transform.arguments(size=size)
    is_class = isinstance(unwrapped(target), type)
    return target(**arguments) if is_class else partial(target, **arguments)


@lru_cache(64)
def _torchvision(name: str, *arguments: Any) -> Any:
    from torchvision.transforms import v2  # which takes a second to import

    return getattr(v2, name)(*arguments)


@contextmanager
def _torch_seeded(seed: int) -> Iterator[None]:
    with _drawing, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def _all_seeded(seed: int) -> Iterator[None]:
    """Seeds the generators of torch, NumPy and Python, and puts them back afterwards."""
    with _torch_seeded(seed):
        of_python, of_numpy = random.getstate(), np.random.get_state()
        # Unlike seeds, since all three are the same Mersenne Twister.
        random.seed(seed ^ 1)
        np.random.seed(seed ^ 2)
        try:
            yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)
