"""Random changes to a batch of training images, each drawn from its own seed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional as F

from tzoo.core.errors import OptionError
from tzoo.core.options import Choice, Options, as_written
from tzoo.data.noise import uniform
from tzoo.data.preprocess import Preprocess, planes
from tzoo.data.transforms import Transform
from tzoo.ops.host import upload

if TYPE_CHECKING:
    from PIL.Image import Image

_STRIDE = 0x9E3779B9  # between the seeds of one picture's transforms

Share = Annotated[float, Field(ge=0, le=1)]


class Augment(Options):
    """Transforms each picture on the host, then shifts, mirrors and erases the batch on its device.

    What is uncovered or erased is black.
    """

    transforms: Annotated[tuple[Transform, ...], Choice("transform", many=True, optional=True)] = (
        as_written([])
    )
    """Applied in turn to the full-size picture, as in `[random_resized_crop, rand_augment]`."""
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0
    """Moves an image by up to this share of its side, each way: 0.125 is 4 pixels in 32."""
    flip: bool = False
    """Mirrors half of the images, left to right."""
    erase: Share = 0
    """The share of images that lose a square of half their side (Cutout)."""

    @model_validator(mode="before")
    @classmethod
    def _point_to_the_task(cls, given: Any) -> Any:
        for key in ("mixup", "cutmix") if isinstance(given, Mapping) else ():
            if key in given:
                raise OptionError(key, f"it mixes the labels too, so write task.{key}")
        return given

    def overridden(self, given: Any) -> Any:
        """What the option `augment` stands for, if these are a data set's usual changes."""
        if given is None or isinstance(given, bool):
            return self if given else {}
        if isinstance(given, str | list | tuple):
            given = {"transforms": given}
        if not isinstance(given, Mapping):
            return given
        # A crop takes the place of the shift, which would only add black borders to it.
        return self.dump() | ({"shift": 0} if given.get("transforms") else {}) | dict(given)

    def picture(self, image: "Image", preprocess: Preprocess, seed: int) -> np.ndarray:
        """Like `preprocess.pixels`, after the `transforms`. Threads may call it side by side."""
        image = preprocess.converted(image)
        for place, transform in enumerate(self.transforms):
            image = transform.apply(image, preprocess, (seed + place * _STRIDE) % 2**32)
        fits = image.size == (preprocess.size, preprocess.size)
        return planes(image if fits else preprocess.fitted(image))

    def __call__(self, pixels: Tensor, seeds: np.ndarray) -> Tensor:
        """Takes and gives shape (batch, channels, side, side). Only the draws are on the host."""
        side, device = pixels.shape[-1], pixels.device
        down, right, flipped, erased, *centre = uniform(seeds, 6)[0].T

        def there(values: np.ndarray) -> Tensor:
            return upload(torch.from_numpy(values), device)

        if reach := round(self.shift * side):
            top, left = (there((draw * (2 * reach + 1)).astype(int)) for draw in (down, right))
            crops = F.pad(pixels, [reach] * 4).unfold(2, side, 1).unfold(3, side, 1)
            pixels = crops[torch.arange(len(pixels), device=device), :, top, left]
        if self.flip:
            chosen = there(np.flatnonzero(flipped < 0.5))
            pixels = pixels.index_put((chosen,), pixels.index_select(0, chosen).flip(-1))
        if self.erase:
            rows, columns = (abs(np.arange(side) - side * at[:, None]) < side / 4 for at in centre)
            rows &= (erased < self.erase)[:, None]
            pixels = pixels * ~(there(rows)[:, None, :, None] & there(columns)[:, None, None])
        return pixels
