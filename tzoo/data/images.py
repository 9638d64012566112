"""A user's images: a folder for each class, or a table that lists them."""

import base64
import io
import math
import mimetypes
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.data.augment import Augment
from tzoo.data.base import Data, Form, Needs
from tzoo.data.cache import cached, cached_json, mapped, progress
from tzoo.data.files import digests, suffix_of
from tzoo.data.hashes import Hashes
from tzoo.data.holdout import SplitFiles, UserFiles, listing
from tzoo.data.label_column import LabelColumn, TableOptions
from tzoo.data.labels import label_set
from tzoo.data.layout import Layout
from tzoo.data.pictures import ImageExample, PictureSource, digest_of, hash_pixels
from tzoo.data.pool import Pool
from tzoo.data.preprocess import Preprocess, decoded
from tzoo.data.rows import TABLE_SUFFIXES, Row
from tzoo.data.snapshot import INLINE

if TYPE_CHECKING:
    from PIL.Image import Image

_PATCHES_A_SIDE = range(4, 29)
_LARGEST_DEFAULT = 224
_DECODED_AT_ONCE = 2**27  # bytes
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


class ImageFile(NamedTuple):
    content: Path | bytes
    answer: Any
    place: str

    def open(self) -> "Image":
        if isinstance(self.content, Path):
            return decoded(self.content, self.content)
        return decoded(io.BytesIO(self.content), self.place)


def digests_of(found: Sequence[ImageFile]) -> list[str]:
    files = list(dict.fromkeys(it.content for it in found if isinstance(it.content, Path)))
    known = dict(zip(files, digests(files), strict=True))
    contents = (each.content for each in found)
    return [known[it][:32] if isinstance(it, Path) else digest_of(it) for it in contents]


class ImageFiles(TableOptions, UserFiles, PictureSource):
    """A user's images, which are decoded once."""

    augment: Augment = False  # type: ignore[assignment]
    """`true` shifts and mirrors training images; a mapping sets `shift`, `flip` and `erase`."""
    image: str = "image"
    """In a table, the column of the image: its bytes, or its path from the table's folder."""

    def gather(
        self, found: dict[str, list[ImageFile]], needs: Needs
    ) -> tuple[Data, dict[str, list[ImageExample]]]:
        """The data, and the pictures of each of its splits."""
        known = {name: digests_of(each) for name, each in found.items()}
        first = next(iter(found))
        settled = needs.preprocess or len(self.shape(needs)) == 2
        native = {} if settled else _native_shape(found[first], known[first], needs.format)
        preprocess, stores, splits = self.preprocessing(needs, native), [], {}
        for store, (name, each) in enumerate(found.items()):
            pixels, keys = _stored(each, known[name], preprocess)
            stores.append(pixels)
            splits[name] = [
                ImageExample(store, row, it.answer, known[name][row], it.place, Hashes(keys[row]))
                for row, it in enumerate(each)
            ]
        layout = Layout((self.image,), "image", self.header, self.encoding)
        pool, labels = Pool(splits, self.fractions(), "images", (layout,)).drawn(needs), None
        if needs.form == "classes":
            placed = {n: [(p.answer, p.place) for p in each] for n, each in pool.splits.items()}
            everything = {"train": [label for each in placed.values() for label in each]}
            labels = label_set(everything if needs.open_labels else placed, needs.labels)
        return self.assemble(stores, pool, labels, preprocess, needs), pool.splits


class ImageFolder(LabelColumn, ImageFiles):
    """Folders of images named by class, or tables with an image and a label in each row."""

    forms: ClassVar[tuple[Form, ...]] = ("classes", "numbers", "images")

    def prepare(self, needs: Needs) -> Data:
        self.refuse_unread(needs)
        listed = listing(self.files(), needs)
        is_table = [all(suffix_of(file) in TABLE_SUFFIXES for file in it.files) for it in listed]
        if not any(is_table):
            unread = ("image", "label", "header", "encoding", "no_label")
            self.refuse_set(needs, unread, "the images are in folders, not in a table")
        found: dict[str, list[ImageFile]] = {each.split: [] for each in listed}
        ignored, notices = dict.fromkeys(found, 0), list[Notice]()
        for each, table in zip(listed, is_table, strict=True):
            if table and needs.form == "images":
                self.refuse_unread_for({each.split: each.files}, needs)
                unread = self.rows(each.files, [self.image])
                found[each.split] += [ImageFile(image_in(row), None, row.place) for row in unread]
            elif table:
                files = {each.split: each.files}
                self.refuse_unread_for(files, needs)
                rows, unlabelled = self.labelled_rows(files, [self.image, self.label], needs)
                notices += unlabelled
                found[each.split] += [
                    ImageFile(image_in(row), self.answer(row, needs.form), row.place)
                    for row in rows[each.split]
                ]
            else:
                images = list(self._in_folders(each, needs.form))
                found[each.split] += images
                ignored[each.split] += len(each.files) - len(images)
        if not any(is_table):
            folders = {part for each in listed for file in each.files for part in file.parent.parts}
            self.refuse_unused_names(folders, needs)
        for each in (each for each in listed if not found[each.split]):
            raise TzooError(f"{each.path}: holds no images. Give a folder of class folders.")
        data, _ = self.gather(found, needs)
        data.counts |= {f"{name}/ignored_files": count for name, count in ignored.items()}
        data.notices += notices
        return data

    def _in_folders(self, listed: SplitFiles, form: Form) -> Iterator[ImageFile]:
        """Each image, with the class that its folder names."""
        path, files = listed.path, listed.files
        if form == "numbers":
            raise TzooError(
                f"{path}: folders give classes. For regression, name a table with the columns "
                f"'{self.image}' and '{self.label}'."
            )
        suffixes = _image_suffixes()
        for file in (file for file in files if file.suffix.lower() in suffixes):
            folders = file.relative_to(path).parts[:-1] if path.is_dir() else (file.parent.name,)
            if not folders and form == "images":
                yield ImageFile(file, None, str(file))
                continue
            if not folders:
                raise TzooError(f"{file}: has no class. Move it into a folder named for its class.")
            if len(folders) > 1 and folders[0].lower() in _SPLIT_NAMES:
                raise TzooError(
                    f"{path}: '{folders[0]}' looks like a split, not a class. "
                    "Point data.train, data.val and data.test each at its own folder."
                )
            yield ImageFile(file, self.named(folders[0]), str(file))


def _image_suffixes() -> set[str]:
    """Image suffixes, even those that Pillow cannot open, so that no image is silently skipped."""
    known = {suffix for suffix, kind in mimetypes.types_map.items() if kind.startswith("image/")}
    return known | {".webp", ".jfif", ".avif", ".heic", ".jp2", ".tga", ".apng"}


def image_in(row: Row) -> Path | bytes:
    cell = row.cells[0]
    if isinstance(cell, dict):  # as Hugging Face stores an image
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    written = row._replace(cells=[cell]).text(0)
    try:
        if written.startswith(INLINE):
            return base64.b64decode(written.removeprefix(INLINE))
        if (file := row.file.parent / written.replace("\\", "/")).is_file():
            return file
    except (OSError, ValueError):
        pass
    raise TzooError(
        f"{row.place}: no image at '{written[:100]}'. Paths start in the table's own folder."
    )


def _native_shape(found: list[ImageFile], known: list[str], format: int) -> dict[str, int]:
    def measure() -> dict[str, int]:
        sizes = [each.open().size for each in found[:: 1 + len(found) // 200]]
        side = int(median(map(min, sizes)))
        if len(set(sizes)) > 1 and side > 16:
            side -= side % 16  # so that the usual patch sizes divide it
        grey = all(each.open().mode == "L" for each in found)
        return {"size": min(side, _LARGEST_DEFAULT), "channels": 1 if grey else 3}

    shape = cached_json("shapes", known, measure)
    side = shape["size"]
    has_grid = any(side % patches == 0 for patches in _PATCHES_A_SIDE if patches < side)
    return shape if has_grid or side <= 16 or format == 1 else shape | {"size": side - side % 8}


def _stored(
    found: list[ImageFile], known: list[str], preprocess: Preprocess
) -> tuple[np.ndarray, list[int]]:
    """The images decoded and resized once, on all cores, with a hash of each one's own pixels."""
    shape = (len(found), preprocess.channels, preprocess.size, preprocess.size)

    def decode(each: ImageFile) -> tuple[np.ndarray, int]:
        image = each.open()
        planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        return preprocess.pixels(image), hash_pixels(planes)

    def build(folder: Path) -> None:
        if (size := math.prod(shape)) > shutil.disk_usage(folder).free:
            raise TzooError(
                f"data.size: {len(found):,} images of {preprocess.size} pixels a side take "
                f"{size / 1e9:,.1f} GB, which the cache lacks. Lower it, or move TZOO_CACHE."
            )
        step = max(1, min(256, _DECODED_AT_ONCE // math.prod(shape[1:])))
        with (
            (folder / "pixels").open("wb") as pixels_file,
            (folder / "keys").open("wb") as keys_file,
            ThreadPoolExecutor() as threads,
            progress("Decoding images", len(found)) as advance,
        ):
            for start in range(0, len(found), step):
                pixels, keys = zip(*threads.map(decode, found[start : start + step]), strict=True)
                pixels_file.writelines(each.data for each in pixels)
                keys_file.write(np.array(keys, np.int64).data)
                advance(len(keys))

    folder = cached("pixels", [known, preprocess.model_dump(exclude={"mean", "std"})], build)
    return mapped(folder / "pixels", "uint8", shape), mapped(folder / "keys", "int64").tolist()
