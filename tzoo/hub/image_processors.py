"""A checkpoint's image preprocessing, in and out."""

from typing import Any, get_args

from tzoo.core.errors import TzooError
from tzoo.core.options import parse
from tzoo.data.preprocess import Preprocess
from tzoo.hub.checkpoint import Checkpoint

_FILTERS = get_args(Preprocess.model_fields["resampling"].annotation)  # in Pillow's numbering
_VIT = {"size": 224, "crop_size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5}
_CLIP = _VIT | {
    **{"size": {"shortest_edge": 224}, "resample": 3},
    **{"do_center_crop": True, "default_to_square": False},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# The classes that only resize, crop and normalize, with what each assumes for a missing key.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": _VIT,
    "DeiT": _VIT | {"size": 256, "do_center_crop": True, "resample": 3},
    "Beit": _VIT | {"resample": 3},
    "CLIP": _CLIP,
    "Bit": _CLIP,
}
_USUAL = {"clip": "CLIP", "dinov2": "Bit"}


def read_preprocess(checkpoint: Checkpoint) -> Preprocess | None:
    file, given = "processor_config.json", checkpoint.json("processor_config.json")
    if not (given := given.get("image_processor", {})):
        file, given = "preprocessor_config.json", checkpoint.json("preprocessor_config.json")
    if not given:
        return None
    place, config = f"{checkpoint}/{file}", checkpoint.json("config.json")

    def refuse(key: str, reason: str) -> TzooError:
        return TzooError(f"{place}: {key}: {given[key]} would not be honoured. {reason}.")

    def side(key: str) -> int:
        size = given[key]
        sides = set(size.values() if isinstance(size, dict) else [size]) - {None}
        if len(sides) != 1 or (isinstance(size, dict) and size.get("longest_edge")):
            raise refuse(key, "Images must be square")
        return sides.pop()

    key = "image_processor_type" if "image_processor_type" in given else "feature_extractor_type"
    kind = given.get(key) or _USUAL.get(config.get("model_type", ""), "ViT")
    kind = kind.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    if kind not in _DEFAULTS:
        raise refuse(key, f"Supported: the processors of {', '.join(_DEFAULTS)}")
    given = _DEFAULTS[kind] | {key: value for key, value in given.items() if value is not None}
    if isinstance(given["size"], int) and not given.get("default_to_square", True):
        given["size"] = {"shortest_edge": given["size"]}
    normalizes, crops = given.get("do_normalize", True), given.get("do_center_crop")
    # Without a crop, only images of the model's size would do there, and resizing keeps those.
    if crops and not given.get("do_resize", True):
        raise refuse("do_resize", "Images are resized before they are cropped")
    if given.get("do_pad") and given.get("pad_size"):
        raise refuse("do_pad", "Images are never padded")
    # Preprocess scales to 0..1, so another scale is folded into the statistics.
    unit = 255 * given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 255
    mean, std = (
        [number / unit for number in (each if isinstance(each, list) else [each])]
        for each in ((given["image_mean"], given["image_std"]) if normalizes else (0, 1))
    )
    options = {
        "size": side("crop_size" if crops else "size"),
        "resize": side("size") if crops else None,
        "keep_aspect": isinstance(given["size"], dict) and bool(given["size"].get("shortest_edge")),
        "resampling": dict(enumerate(_FILTERS))[given["resample"]],
        "channels": (config.get("vision_config") or config).get("num_channels", 3),
    }
    return parse(Preprocess, options | {"mean": mean, "std": std}, place)


def preprocessor_config(preprocess: Preprocess) -> dict[str, Any]:
    side, size = preprocess.resize or preprocess.size, preprocess.size
    copies = [preprocess.channels // len(each) for each in (preprocess.mean, preprocess.std)]
    return {
        "image_processor_type": "ViTImageProcessor",
        "size": {"shortest_edge": side} if preprocess.keep_aspect else _square(side),
        "do_center_crop": preprocess.keep_aspect or side != size,
        "crop_size": _square(size),
        "resample": _FILTERS.index(preprocess.resampling),
        "image_mean": preprocess.mean * copies[0],
        "image_std": preprocess.std * copies[1],
        "do_convert_rgb": preprocess.channels == 3,
    }


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}
