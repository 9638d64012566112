"""Files that hold many images: Parquet, and WebDataset's tar archives.

An image that stands in its file as it is, is read from there. Compressed ones can only be had a row
group or an archive at a time, so such a part is unpacked into the cache, for all processes.
"""

import json
import mmap
import re
import tarfile
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.data.cache import cached, key_of, progress
from tzoo.data.cores import in_processes
from tzoo.data.files import is_hidden, is_settled, read_bytes, stamp, suffix_of
from tzoo.data.image_index import FACTS, Source, facts_of, image_suffixes
from tzoo.data.rows import MissingColumn, Row, outer_column, read_rows, row_of

SHARD_SUFFIXES = (".parquet", ".tar", ".tgz")

_WORTH_WORKERS = 2**24  # bytes
_NO_IMAGE = (b"", 0, 0, 0, 0, 0, False, False, False)
# WebDataset's convention: a sample's members share their path up to the name's first dot.
_MEMBER = re.compile(r"(?P<key>(?:.*/)?[^./]+)\.(?P<suffix>[^/]+)")
_TEXT_MEMBERS = {"cls", "cls2", "class", "index", "inx", "id", "txt", "text", "label", "caption"}
_USUAL_MEMBERS = {"label": "cls", "caption": "txt"}


class Member(NamedTuple):
    """Stands in a row's cell for the image that a shard holds."""

    shard: "Shard"
    row: int


class _Sample(NamedTuple):
    content: bytes | None
    offset: int
    """Where the content stands in the file; -1 if it is compressed."""
    part: int
    rest: Any
    """Plain values that its row is made of."""


class Shard(Source):
    """`column` names the image among each sample's fields."""

    parts: np.ndarray

    def __init__(self, file: Path, column: str) -> None:
        self.file, self.column = file, column
        self._unpacked: dict[int, Path] = {}
        stamps = [stamp(file)]
        # A file this new may change again without a new stamp, so its entry is not found later.
        unique = None if is_settled(stamps) else np.random.default_rng().bytes(8).hex()
        folder = cached("images", ["shard", stamps, column, unique], self._index)
        self.facts = np.load(folder / "facts.npy")
        self.offsets, self.parts = np.load(folder / "places.npy")
        self._rest = (folder / "rest.jsonl.z").read_bytes()

    @abstractmethod
    def samples(self, part: int | None = None) -> Iterator[_Sample]:
        """All of them, or those of one part."""

    @abstractmethod
    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        """The first of `columns` is the image's."""

    def place(self, row: int) -> str:
        return f"{self.file}, row {row + 1}"

    def read(self, row: int) -> bytes:
        part, where = int(self.parts[row]), (int(self.offsets[row]), int(self.facts["length"][row]))
        if part < 0:
            return read_bytes(self.file, *where)
        with suppress(KeyError, TzooError):  # it is yet to be unpacked, or has been pruned since
            return read_bytes(self._unpacked[part], *where)

        def unpack(folder: Path) -> None:
            with (folder / "images").open("wb") as stream:
                stream.writelines(it.content or b"" for it in self.samples(part) if it.offset < 0)

        # With its stamp, so that a file that was changed for a while leaves no wrong entry behind.
        content = key_of(self.facts["check"][self.parts == part].tolist(), stamp(self.file))
        self._unpacked[part] = cached("unpacked", content, unpack) / "images"
        return read_bytes(self._unpacked[part], *where)

    def _index(self, folder: Path) -> None:
        facts, places, rest = [], [], []
        for part, samples in groupby(self.samples(), lambda sample: sample.part):
            unpacked = 0
            for content, offset, _, values in samples:
                facts.append(_NO_IMAGE if content is None else facts_of(content))
                places.append((unpacked, part) if offset < 0 else (offset, -1))
                unpacked += len(content or b"") if offset < 0 else 0
                rest.append(json.dumps(values, default=str))
        np.save(folder / "facts.npy", np.array(facts, FACTS))
        np.save(folder / "places.npy", np.array(places, np.int64).reshape(-1, 2).T)
        (folder / "rest.jsonl.z").write_bytes(zlib.compress("\n".join(rest).encode(), 1))

    def _rests(self) -> Iterator[Any]:
        return map(json.loads, zlib.decompress(self._rest).decode().splitlines())


class ParquetShard(Shard):
    def samples(self, part: int | None = None) -> Iterator[_Sample]:
        from pyarrow import ArrowException, parquet

        try:
            with parquet.ParquetFile(self.file, buffer_size=2**20, pre_buffer=False) as table:
                name = outer_column(self.column, table.schema_arrow.names, str(self.file))[0]
                for group in range(table.num_row_groups) if part is None else (part,):
                    yield from self._group(table, group, name)
        except (ArrowException, OSError) as error:
            raise TzooError(f"{self.file}: cannot be read as Parquet: {error}") from None

    def _group(self, table: Any, group: int, name: str) -> Iterator[_Sample]:
        about = table.metadata.row_group(group)
        chunks = map(about.column, range(about.num_columns))
        own = (it for it in chunks if f"{it.path_in_schema}.".startswith(f"{name}."))
        chunk = max(own, key=lambda it: it.total_compressed_size)
        cursor = chunk.dictionary_page_offset or chunk.data_page_offset
        end = cursor + chunk.total_compressed_size
        is_plain = chunk.compression == "UNCOMPRESSED"
        offsets: dict[int, int] = {}  # a dictionary page holds a repeated image only once
        with (
            self.file.open("rb") as stream,
            mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as raw,
        ):
            for batch in table.iter_batches(64, [group], [name], use_threads=False):
                for record in batch.to_pylist():
                    cell = row_of(record, [self.column], self.file, str(self.file)).cells[0]
                    content = cell.get("bytes") or None if isinstance(cell, dict) else cell
                    if not isinstance(content, bytes):
                        yield _Sample(None, 0, group, [cell])
                        continue
                    if is_plain and hash(content) not in offsets:
                        offset = offsets[hash(content)] = raw.find(content, cursor, end)
                        is_plain, cursor = offset >= 0, offset + len(content)
                    yield _Sample(content, offsets.get(hash(content), -1), group, None)

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        others = read_rows(self.file, columns[1:]) if columns[1:] else None
        for number, rest in enumerate(self._rests()):
            cells = [*(rest or [Member(self, number)]), *(next(others).cells if others else ())]
            yield Row(self.file, self.place(number), columns, cells)


class TarShard(Shard):
    def samples(self, part: int | None = None) -> Iterator[_Sample]:
        with self._opened() as (archive, is_plain):
            for key, members in groupby(_members(archive), lambda member: member[0]):
                record: dict[str, Any] = {"__key__": key}
                images = {}
                for _, suffix, member in members:
                    kind = suffix.rpartition(".")[2]
                    is_image = f".{kind}" in image_suffixes() or suffix == self.column.lower()
                    if not (is_image or kind == "json" or kind in _TEXT_MEMBERS):
                        continue
                    if suffix in images or suffix in record:
                        raise TzooError(
                            f"{self.file}: holds {member.name} twice. Name each sample once."
                        )
                    content = archive.extractfile(member).read()  # type: ignore[union-attr]
                    if is_image:
                        images[suffix] = (content, member.offset_data if is_plain else -1)
                    else:
                        record[suffix] = self._value(member.name, content, kind)
                if images or len(record) > 1:
                    yield _Sample(*self._image(key, images), 0, record)

    @contextmanager
    def _opened(self) -> Iterator[tuple[tarfile.TarFile, bool]]:
        try:
            with self.file.open("rb") as stream, tarfile.open(fileobj=stream) as archive:
                yield archive, archive.fileobj is stream
                # Python takes a header that is cut or damaged for the archive's end.
                archive.fileobj.seek(archive.offset)
                if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError("it is cut short or damaged")
        except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
            cause = str(error).partition(":\n")[0]
            raise TzooError(
                f"{self.file}: cannot be read as a tar archive ({cause}). Replace or remove it."
            ) from None

    def _image(self, key: str, images: dict[str, tuple[bytes, int]]) -> tuple[bytes, int]:
        if self.column.lower() in images:
            return images[self.column.lower()]
        if self.column == "image" and len(images) == 1:
            return next(iter(images.values()))
        if not images:
            raise TzooError(
                f"{self.file}, sample {key}: has no image. The files of a sample must follow "
                "each other, as `tar --sort=name` stores them."
            )
        raise TzooError(
            f"{self.file}, sample {key}: its images end in {' and '.join([*images][:3])}"
            f"{' and more' * (len(images) > 3)}. Set data.image to the one to read. If they are "
            "separate samples, rename them: a sample's name ends at the first dot."
        )

    def _value(self, name: str, content: bytes, kind: str) -> Any:
        try:
            return json.loads(content) if kind == "json" else content.decode("utf-8-sig").strip()
        except (ValueError, RecursionError) as error:
            what = "JSON" if kind == "json" else "UTF-8 text"
            raise TzooError(f"{self.file}, {name}: is not {what} ({error}). Replace it.") from None

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for number, record in enumerate(self._rests()):
            place = f"{self.file}, sample {record.pop('__key__')}"
            usual = {name: record[it] for name, it in _USUAL_MEMBERS.items() if it in record}
            fields = record["json"] if isinstance(record.get("json"), dict) else {}
            if columns[1:] and not record:
                advice = (
                    "It is only an image: put its label in a .cls file or its caption in a .txt "
                    "file beside it. Unpack an archive of class folders first."
                )
                raise MissingColumn(place, columns[1], [], advice)
            cells = row_of(fields | usual | record, columns[1:], self.file, place).cells
            yield Row(self.file, place, columns, [Member(self, number), *cells])

    def place(self, row: int) -> str:
        line = zlib.decompress(self._rest).splitlines()[row]
        return f"{self.file}, sample {json.loads(line)['__key__']}"


def _members(archive: tarfile.TarFile) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    for member in archive:
        named = member.isreg() and _MEMBER.fullmatch(member.name)
        if named and not any(
            is_hidden(name) or re.fullmatch("__.*__", name)
            for name in member.name.removeprefix("./").split("/")
        ):
            yield named["key"], named["suffix"].lower(), member


def open_shards(files: Sequence[Path], column: str) -> dict[Path, Shard]:
    def opened(file: Path) -> Shard:
        return (ParquetShard if suffix_of(file) == ".parquet" else TarShard)(file, column)

    found, large = {}, sum(stamp(file)[0] for file in files) > _WORTH_WORKERS
    with progress("Reading shards", len(files)) as advance:
        for shard in in_processes(opened, files, large):
            found[shard.file] = shard
            advance(1)
    return found
