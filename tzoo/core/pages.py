"""Helpers for HTML pages: templates that escape users' text, and inline images."""

import base64
import io
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

if TYPE_CHECKING:
    from PIL.Image import Image


def templates_of(package: str) -> Environment:
    """The templates that lie in `package`, with every value escaped."""
    return Environment(
        loader=PackageLoader(package, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def as_png(image: "Image") -> str:
    """Encodes the image as a base64 PNG."""
    image.save(stream := io.BytesIO(), "png")
    return base64.b64encode(stream.getvalue()).decode()
