"""A user's images: a folder for each class, a table that lists them, or shards that hold them."""

import base64
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.data.augment import Augment
from tzoo.data.base import Data, Form, Needs
from tzoo.data.files import stamp, suffix_of
from tzoo.data.holdout import SplitFiles, UserFiles, listing
from tzoo.data.image_copies import hashes_of
from tzoo.data.image_index import InMemory, LooseFiles, Source, image_suffixes
from tzoo.data.image_store import FileStore
from tzoo.data.label_column import LabelColumn, TableOptions
from tzoo.data.labels import label_set
from tzoo.data.layout import Layout
from tzoo.data.pictures import ImageExample, PictureSource
from tzoo.data.pool import Pool
from tzoo.data.preprocess import decoded
from tzoo.data.rows import TABLE_SUFFIXES, MissingColumn, Row
from tzoo.data.shards import SHARD_SUFFIXES, Member, open_shards
from tzoo.data.snapshot import INLINE
from tzoo.data.subset import with_train_fraction

if TYPE_CHECKING:
    from PIL.Image import Image

_PATCHES_A_SIDE = range(4, 29)
_LARGEST_DEFAULT = 224
_TRAIN_NAMES = {"train", "training"}
_SPLIT_NAMES = _TRAIN_NAMES | {"val", "valid", "validation", "dev", "test", "testing"}
_EACH_SPLIT = "Point data.train, data.val and data.test each at its own"
_MOST_PREVIEWS = 20
_SHARDS_OUTWEIGH = 10  # times; an archive of the very images beside it is about their size

Content = Path | str | bytes | Member
"""An image's file, its bytes, or where a shard holds them."""


class ImageFile(NamedTuple):
    content: Content
    answer: Any
    place: str

    def open(self) -> "Image":
        content = self.content
        if isinstance(content, Path | str):
            return decoded(content, content)
        encoded = content if isinstance(content, bytes) else content.shard.read(content.row)
        return decoded(io.BytesIO(encoded), self.place)


def store_of(found: Sequence[ImageFile]) -> FileStore:
    files: list[str] = []
    inline: list[tuple[bytes, str]] = []
    shards: dict[Source, int] = {}
    places = np.empty((len(found), 2), np.int64)
    for number, (content, _, place) in enumerate(found):
        if isinstance(content, Member):
            places[number] = shards.setdefault(content.shard, 2 + len(shards)), content.row
        elif isinstance(content, bytes):
            places[number] = 1, len(inline)
            inline.append((content, place))
        else:
            places[number] = 0, len(files)
            files.append(str(content))
    in_memory = InMemory([each for each, _ in inline], [place for _, place in inline])
    return FileStore([LooseFiles(files), in_memory, *shards], *places.T)


def digests_of(store: FileStore) -> list[str]:
    return [digest.hex() for digest in store.facts["digest"].tolist()]


class ImageFiles(TableOptions, UserFiles, PictureSource):
    """A user's images, which are decoded as they are read."""

    augment: Augment = False  # type: ignore[assignment]
    """`true` shifts and mirrors training images; a mapping sets `shift`, `flip` and `erase`."""
    image: str = "image"
    """In a table, the column of the image: its bytes, or its path from the table's folder."""

    def rows(self, files: Iterable[Path], columns: Sequence[str]) -> Iterator[Row]:
        """The first of `columns` is the image's. A shard's images stay in their file."""
        files = list(files)
        shards = open_shards([it for it in files if suffix_of(it) in SHARD_SUFFIXES], columns[0])
        for file in files:
            if file in shards and not self.header:
                raise TzooError(f"{file}: its columns have names, so header: false does not apply.")
            yield from (
                shards[file].rows(columns) if file in shards else super().rows([file], columns)
            )

    def gather(
        self, found: dict[str, list[ImageFile]], needs: Needs, classes: Sequence[str] = ()
    ) -> tuple[Data, dict[str, list[ImageExample]]]:
        """The data, and the pictures of each split. Labels follow the order of `classes`."""
        stores = {name: store_of(each) for name, each in found.items()}
        settled = needs.preprocess or len(self.shape(needs)) == 2
        native = {} if settled else _native_shape(next(iter(stores.values())), needs.format)
        preprocess, splits = self.preprocessing(needs, native), {}
        for number, (name, hashes) in enumerate(hashes_of(stores, needs.history).items()):
            stores[name].cache_pixels(preprocess)
            each = zip(found[name], digests_of(stores[name]), hashes, strict=True)
            splits[name] = [
                ImageExample(number, row, image.answer, digest, image.place, own)
                for row, (image, digest, own) in enumerate(each)
            ]
        layout = Layout((self.image,), "image", self.header, self.encoding)
        pool, labels = Pool(splits, self.fractions(), "images", (layout,)).drawn(needs), None
        if needs.form in ("classes", "label_sets"):
            placed = {n: [(p.answer, p.place) for p in each] for n, each in pool.splits.items()}
            everything = {"train": [label for each in placed.values() for label in each]}
            labels = label_set(everything if needs.open_labels else placed, needs.labels)
            if classes and not needs.labels:
                rank = {name: index for index, name in enumerate(classes)}
                labels = tuple(sorted(labels, key=lambda label: rank.get(label, len(rank))))
        pool = with_train_fraction(pool, self.train_fraction, needs)
        return self.assemble([*stores.values()], pool, labels, preprocess, needs), pool.splits


class ImageFolder(LabelColumn, ImageFiles):
    """Folders of images named by class, or tables or tar shards of images with their labels."""

    forms: ClassVar[tuple[Form, ...]] = ("classes", "label_sets", "numbers", "images")

    def prepare(self, needs: Needs) -> Data:
        self.refuse_unread(needs)
        listed = listing(self.files(), needs)
        tables = [tables_in(each.names) for each in listed]
        if not any(tables):
            unread = ("image", "label", "header", "encoding", "no_label")
            self.refuse_set(needs, unread, "the images are in folders, not in a table")
        found: dict[str, list[ImageFile]] = {each.split: [] for each in listed}
        ignored, notices, classes = dict.fromkeys(found, 0), list[Notice](), list[str]()
        for each, files in zip(listed, tables, strict=True):
            if each.split == "train" and needs.format > 1:
                _refuse_several_splits(each, files)
            if files:
                # `labelled_rows` names the members of a set itself.
                single = needs.form not in ("numbers", "label_sets")
                names = {it: self.numbered(it, self.label, needs) if single else {} for it in files}
                classes = classes or [*map(self.named, names[files[0]].values())]
                images, unlabelled = self._in_tables(each.split, names, needs)
                notices += unlabelled
            else:
                images = list(self._in_folders(each, needs.form))
            found[each.split] += images
            ignored[each.split] += len(each.names) - len(files or images)
        if not any(tables):
            parents = {parent for each in listed for parent in _parents(each)}
            self.refuse_unused_names({part for it in parents for part in Path(it).parts}, needs)
        for each in (each for each in listed if not found[each.split]):
            raise TzooError(f"{each.path}: holds no images. Give a folder of class folders.")
        data, _ = self.gather(found, needs, classes)
        data.counts |= {f"{name}/ignored_files": count for name, count in ignored.items()}
        data.notices += notices
        return data

    def _in_tables(
        self, split: str, names: dict[Path, dict[str, str]], needs: Needs
    ) -> tuple[list[ImageFile], list[Notice]]:
        """`names` has the files, each with what its numbered classes stand for."""
        files = {split: [*names]}
        self.refuse_unread_for(files, needs)
        if needs.form == "images":
            return self._with_any_labels(names), []
        named = any(names.values())  # then `label_names` is about those names, not the numbers
        reader = self.model_copy(update={"label_names": {}}) if named else self
        rows, notices = reader.labelled_rows(files, [self.image, self.label], needs)
        if named:
            self.refuse_unused_names({it for own in names.values() for it in own.values()}, needs)
        return [
            ImageFile(
                image_in(row), self.answer(_named(row, names[row.file]), needs.form), row.place
            )
            for row in rows[split]
        ], notices

    def _with_any_labels(self, names: dict[Path, dict[str, str]]) -> list[ImageFile]:
        """Labels are not learnt, but the splits are drawn by them as for a later fine-tuning."""
        is_optional = self.label == type(self).model_fields["label"].default
        with suppress(*[MissingColumn] * is_optional):
            return [
                ImageFile(image_in(row), self.named(str(row.cells[-1])), row.place)
                for row in self.rows(names, [self.image, str(self.label)])
            ]
        return [ImageFile(image_in(row), None, row.place) for row in self.rows(names, [self.image])]

    def _in_folders(self, listed: SplitFiles, form: Form) -> Iterator[ImageFile]:
        """Each image, with the class that its folder names."""
        _, path, files = listed
        if form in ("numbers", "label_sets"):
            raise TzooError(
                f"{path}: folders give one class. For this task, name a table with the columns "
                f"'{self.image}' and '{self.label}'."
            )
        classes: dict[str, str | None] = {}
        for file in _images_among(files):
            if (folder := file.rpartition(os.sep)[0]) not in classes:
                classes[folder] = self._class_of(Path(file), path, form)
            yield ImageFile(file, classes[folder], file)

    def _class_of(self, file: Path, path: Path, form: Form) -> str | None:
        folders = file.relative_to(path).parts[:-1] if path.is_dir() else (file.parent.name,)
        if not folders and form == "images":
            return None
        if not folders:
            raise TzooError(f"{file}: has no class. Move it into a folder named for its class.")
        if len(folders) > 1 and folders[0].lower() in _SPLIT_NAMES:
            raise TzooError(
                f"{path}: '{folders[0]}' looks like a split, not a class. {_EACH_SPLIT} folder."
            )
        return self.named(folders[0])


def tables_in(names: Sequence[str]) -> list[Path]:
    """The tables or shards among files that are no images. Shards may have notes beside them."""
    images = _images_among(names)
    files = [*map(Path, names)] if not images else _beside_previews(names, images)
    if archives := [file for file in files if suffix_of(file) in (".tar", ".tgz")]:
        return archives
    if all(suffix_of(file) in TABLE_SUFFIXES for file in files):
        return files
    return [file for file in files if suffix_of(file) == ".parquet"]


def _images_among(names: Sequence[str]) -> list[str]:
    suffixes = image_suffixes()
    return [name for name in names if name[name.rfind(".") :].lower() in suffixes]


def _beside_previews(names: Sequence[str], images: Sequence[str]) -> list[Path]:
    """The shards, if the images beside them are too little to be the set, as a README's figures."""
    if len(images) > _MOST_PREVIEWS:
        return []
    shards = [file for file in map(Path, names) if suffix_of(file) in SHARD_SUFFIXES]
    packed, loose = (sum(stamp(file)[0] for file in each) for each in (shards, images))
    return shards if packed > _SHARDS_OUTWEIGH * loose else []


def _refuse_several_splits(listed: SplitFiles, tables: Sequence[Path]) -> None:
    """A downloaded set has all of its splits in one folder, and would be trained on whole."""
    if not listed.path.is_dir():
        return
    if tables:
        parts = {part for file in tables for part in file.relative_to(listed.path).parts}
        words = {re.split("[^a-z]", part.lower())[0] for part in parts} & _SPLIT_NAMES
    else:  # 'train' may be a class among others
        folders = {Path(name).relative_to(listed.path).parts[:1] for name in _parents(listed)}
        words = {part.lower() for parts in folders for part in parts}
    if words & _TRAIN_NAMES and words - _TRAIN_NAMES and words <= _SPLIT_NAMES:
        raise TzooError(
            f"{listed.path}: holds the splits {', '.join(sorted(words))}, and all would be "
            f"trained on. {_EACH_SPLIT} {'files, as in train-*' if tables else 'folder'}."
        )


def _parents(listed: SplitFiles) -> set[str]:
    return {name.rpartition(os.sep)[0] for name in listed.names}


def _named(row: Row, names: dict[str, str]) -> Row:
    def named(cell: Any) -> Any:
        return [*map(named, cell)] if isinstance(cell, list) else names.get(str(cell), cell)

    return row._replace(cells=[*row.cells[:-1], named(row.cells[-1])]) if names else row


def image_in(row: Row) -> Content:
    cell = row.cells[0]
    if isinstance(cell, dict):  # as Hugging Face stores an image
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes | Member):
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


def _native_shape(store: FileStore, format: int) -> dict[str, int]:
    rows = range(0, len(store.facts), 1 + len(store.facts) // 200)
    side = min(int(np.median(store.facts["short"][rows])), _LARGEST_DEFAULT)
    if side > 16 and side % 16 and len({store.picture(row).size for row in rows}) > 1:
        side -= side % 16  # so that the usual patch sizes divide it
    has_grid = any(side % patches == 0 for patches in _PATCHES_A_SIDE if patches < side)
    size = side if has_grid or side <= 16 or format == 1 else side - side % 8
    return {"size": size, "channels": 1 if store.facts["grey"].all() else 3}
