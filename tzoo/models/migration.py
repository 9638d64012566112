"""Brings the options that an earlier release stored up to date."""

from collections.abc import Mapping
from typing import Any

from tzoo.core import registry
from tzoo.core.documents import merge
from tzoo.core.options import Choice

_PATCH_SIZE = {"patch_size": 4}


def from_format_1(model: Mapping[str, Any] | str) -> Mapping[str, Any] | str:
    """A model's options with the defaults of format 1 written out, where they have changed."""
    try:
        spelt = Choice("model").expand(model)
    except ValueError:  # parsing reports the fault, with its place
        return model
    own = {"type": model} if isinstance(model, str) else model
    interface = getattr(registry.entries("model")[spelt["type"]].load(), "interface", None)
    if interface == "vit" and not spelt.get("patch_size"):
        return {**own, **_PATCH_SIZE}
    if interface == "dual_encoder":
        image = spelt.get("image", {})
        image = {"type": image} if isinstance(image, str) else merge({}, image)
        if not Choice("model", "vit").expand(image).get("patch_size"):
            return {**own, "image": image | _PATCH_SIZE}
    return model
