"""From an image, however it was saved, to a model's input."""

from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, Self

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import Options
from tzoo.ops.host import upload

if TYPE_CHECKING:
    from PIL.Image import Image, Resampling

_MOST_CLIPPED = 0.25  # of an image's values; a few may overshoot, as after sharpening


class Preprocess(Options):
    """Resizes and normalizes images. Call it on a PIL image or a path."""

    size: PositiveInt
    """The side of the square that the model is given."""
    channels: Literal[1, 3] = 3
    """1 for grey, 3 for colour."""
    mean: tuple[float, ...] = (0.5,)
    """Subtracted from values between 0 and 1: one number, or one for each channel."""
    std: tuple[PositiveFloat, ...] = (0.5,)
    """What the values are then divided by."""
    resampling: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bilinear"
    """Pillow's filter for resizing."""
    resize: PositiveInt | None = None
    """Resizes to this side first, then cuts `size` from the centre."""
    keep_aspect: bool = False
    """Fits the shorter side and cuts the longer one, instead of stretching the image."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        for key in ("mean", "std"):
            if len(getattr(self, key)) not in (1, self.channels):
                raise OptionError(key, f"give one number, or {self.channels}")
        if self.resize and self.resize < self.size:
            raise OptionError("resize", f"must be at least the size, {self.size}")
        return self

    @property
    def filter(self) -> "Resampling":
        from PIL.Image import Resampling

        return Resampling[self.resampling.upper()]

    def __call__(self, image: "Image | Path | str") -> Tensor:
        """Floats of shape (channels, size, size)."""
        return self.normalize(torch.from_numpy(self.pixels(image)))

    def pixels(self, image: "Image | Path | str") -> np.ndarray:
        """Bytes of shape (channels, size, size)."""
        image = decoded(image, image) if isinstance(image, Path | str) else upright(image)
        return planes(self.fitted(self.converted(image)))

    def converted(self, image: "Image") -> "Image":
        """In the model's colours."""
        mode = "L" if self.channels == 1 else "RGB"
        return image if image.mode == mode else image.convert(mode)

    def fitted(self, image: "Image") -> "Image":
        """Resized and cut to the model's size."""
        side = self.resize or self.size
        width, height = (
            side * n // min(image.size) if self.keep_aspect else side for n in image.size
        )
        left, top = (width - self.size) // 2, (height - self.size) // 2
        image = image.resize((width, height), self.filter)
        return image.crop((left, top, left + self.size, top + self.size))

    def normalize(self, pixels: Tensor) -> Tensor:
        """Values from 0 to 255, of shape (..., channels, size, size), as the model's input."""
        mean, std = (upload(torch.tensor(each), pixels.device) for each in (self.mean, self.std))
        return (pixels / 255).sub_(mean[:, None, None]).div_(std[:, None, None])


def planes(image: "Image") -> np.ndarray:
    """Bytes of shape (channels, height, width)."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def decoded(file: Path | str | BinaryIO, place: object, least_side: int | None = None) -> "Image":
    """The upright image in a file, or an error that names `place`.

    With `least_side`, a JPEG is shrunk as it is decoded, as far as both sides stay that long.
    """
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(file) as opened:
            if least_side:
                opened.draft(None, (least_side, least_side))
            opened.load()
            return upright(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            cause = "its format is unknown"
        raise TzooError(
            f"{place}: cannot be read as an image ({cause}). Replace or remove it."
        ) from None


def upright(source: "Image") -> "Image":
    """The image as a viewer shows it: turned as its EXIF says, on white, in 8-bit grey or RGB."""
    from PIL import ExifTags, Image, ImageOps

    # Pillow would copy the whole picture for each step, even one that changes nothing.
    is_turned = source.getexif().get(ExifTags.Base.Orientation, 1) != 1
    image = ImageOps.exif_transpose(source) if is_turned else source
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        levels = np.asarray(image) * (255.0 if image.mode == "F" else 1 / 257)
        if np.mean((levels <= -1) | (levels >= 256)) > _MOST_CLIPPED:
            top = "1" if image.mode == "F" else "65,535"
            raise ValueError(f"an image's values must be scaled to lie between 0 and {top}")
        return Image.fromarray(np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
