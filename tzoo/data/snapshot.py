"""Data sets given as Python objects, copied to a file that configs and other processes can name."""

import base64
import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

from tzoo.core.errors import TzooError
from tzoo.data.cache import cache_folder, cached, locked, progress
from tzoo.data.files import digest
from tzoo.data.rows import NO_LABEL

INLINE = "data:;base64,"
"""Begins a cell that holds a file's bytes."""


def is_dataset(given: Any) -> bool:
    """Whether an option holds examples, as opposed to paths or a fraction."""
    if isinstance(given, list | tuple):
        return not all(isinstance(item, str | os.PathLike) for item in given)
    rows = hasattr(given, "__iter__") or hasattr(given, "__getitem__")
    return rows and not isinstance(given, str | bytes | Mapping)


def is_frame(given: Any) -> bool:
    """Whether it is a pandas DataFrame, without importing pandas."""
    return hasattr(given, "columns") and hasattr(given, "iloc")


def snapshot(dataset: Any) -> Path:
    """A JSON Lines file in the cache that holds the examples; images are PNG, in base 64."""
    home = cache_folder() / "snapshots"
    with locked(home / "drafts"), tempfile.TemporaryDirectory(dir=home) as scratch:
        draft = Path(scratch, "rows.jsonl")
        with draft.open("w", encoding="ascii") as stream, progress("Copying data", None):
            stream.writelines(json.dumps(row, default=_plain) + "\n" for row in _rows(dataset))
        folder = cached("snapshots", digest(draft), lambda to: draft.rename(to / draft.name))
    return folder / draft.name


def _rows(dataset: Any) -> Iterator[dict[str, Any]]:
    names = _class_names(dataset)
    for item in _items(dataset):
        if isinstance(item, Mapping):
            row = dict(item)
        else:
            cells = item if isinstance(item, tuple | list) else (item,)
            row = dict(zip(_columns(cells), cells, strict=False))
        for column in names.keys() & row.keys():
            row[column] = _named(np.asarray(row[column]).tolist(), names[column])
        yield row


def _columns(cells: Sequence[Any]) -> list[str]:
    if len(cells) > 3:
        raise TzooError(f"data: an example has {len(cells)} parts. Give each as a mapping by name.")
    if len(cells) == 3:
        return ["first", "second", "label"]
    return ["image" if cells and not isinstance(cells[0], str | list) else "text", "label"]


def _items(dataset: Any) -> Iterable[Any]:
    if is_frame(dataset):
        return dataset.to_dict("records")
    if hasattr(dataset, "__iter__") or not hasattr(dataset, "__len__"):
        return dataset
    return (dataset[index] for index in range(len(dataset)))


def _class_names(dataset: Any) -> dict[str, list[str]]:
    """What numbered labels stand for, as torchvision and Hugging Face record it."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping):
        return {"label": dataset.classes} if hasattr(dataset, "classes") else {}
    inner: dict[str, Any] = {
        column: getattr(kind, "feature", kind) for column, kind in features.items()
    }
    return {column: kind.names for column, kind in inner.items() if hasattr(kind, "names")}


def _named(label: Any, names: list[str]) -> Any:
    if isinstance(label, list):
        return [_named(each, names) for each in label]
    if label == -1:
        return NO_LABEL
    return names[label] if isinstance(label, int) and 0 <= label < len(names) else label


def _plain(value: Any) -> Any:
    from PIL import Image

    from tzoo.data.preprocess import upright

    if getattr(value, "ndim", 0) >= 2:
        value = Image.fromarray(_image_bytes(np.asarray(value)))
    if isinstance(value, Image.Image):
        upright(value).save(encoded := io.BytesIO(), "png", compress_level=1)
        value = encoded.getvalue()
    if isinstance(value, bytes):
        return INLINE + base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _image_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    top = 1 if pixels.dtype.kind in "fb" else 255
    shaped = pixels.ndim == 2 or pixels.shape[2:] in [(1,), (3,), (4,)]
    if not (shaped and pixels.min() >= 0 and pixels.max() <= top):
        raise TzooError(
            f"data: an array of shape {pixels.shape} with values from {pixels.min():g} to "
            f"{pixels.max():g} is no image. Give floats from 0 to 1 or integers from 0 to 255, "
            "with 1, 3 or 4 channels; tzoo normalizes them itself."
        )
    levels = (pixels * (255 / top)).round().astype(np.uint8)
    return levels[..., 0] if levels.shape[2:] == (1,) else levels
