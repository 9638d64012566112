"""Finds which images are copies of each other, and decodes no more of them than that takes."""

from collections.abc import Mapping

import numpy as np

from tzoo.data.hashes import Hashes, among
from tzoo.data.history import SeenData
from tzoo.data.image_store import FileStore

# A set within both bounds is decoded in a few seconds.
_FEW_IMAGES, _FEW_BYTES = 20_000, 2**28
_SAMPLED = 200


def hashes_of(stores: Mapping[str, FileStore], history: SeenData) -> dict[str, list[Hashes]]:
    """Images are known by their pixels, except that a large set's JPEGs are by their coded bytes.

    A JPEG that is known by its pixels has its other hash as its only part. A model's history thus
    recognizes it whether it meets it in a small set or in a large one.
    """
    others = np.concatenate([_shapes(it.facts[~it.facts["coded"]]) for it in stores.values()])
    found = {}
    for name, store in stores.items():
        facts = store.facts
        # An image in another format may have a JPEG's pixels, but only if it has its shape.
        due = facts["coded"] & np.isin(_shapes(facts), others)
        is_small = len(facts) <= _FEW_IMAGES and facts["length"].sum() <= _FEW_BYTES
        if is_small or _knows_pixels(history, store, np.flatnonzero(facts["coded"] & ~due)):
            due = facts["coded"]
        hashes = found[name] = [Hashes(key) for key in facts["key"].tolist()]
        rows = np.flatnonzero(due)
        for row, key in zip(rows.tolist(), store.pixel_keys(rows).tolist(), strict=True):
            hashes[row] = Hashes(key, (hashes[row].key,))
    return found


def _shapes(facts: np.ndarray) -> np.ndarray:
    return facts["short"].astype(np.int64) << 32 | facts["long"]


def _knows_pixels(history: SeenData, store: FileStore, rows: np.ndarray) -> bool:
    """Whether the model has met some of these by their pixels, as from PNG files or Python."""
    if not history:
        return False
    keys = store.pixel_keys(rows[:: 1 + len(rows) // _SAMPLED])
    return bool((among(keys, history.trained) | history.was_held_out(keys)).any())
