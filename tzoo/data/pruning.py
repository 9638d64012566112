"""What the cache holds, and which of it may go. All of this is safe beside running jobs."""

import json
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

from pydantic import ByteSize, TypeAdapter

from tzoo.core.errors import TzooError

MANIFEST = ".manifest.json"
"""Is in every entry. Its mtime is when the entry was last used."""

KEPT = {
    "snapshots": "data sets given from Python",
    "downloads": "named data sets",
    "benchmarks": "benchmarks' data sets",
    "tables": "which tables predict wrote",
    "unreadable": "which images failed to decode",
}
"""What a run cannot make again from its own files. It is never removed, and has no limit."""

REBUILT = {
    "tokens": "encoded text",
    "tokenizers": "fitted tokenizers",
    "pixels": "resized images",
    "images": "indexes of images",
    "unpacked": "parts of compressed shards",
    "teachers": "teachers' outputs",
}

GRACE = 3
"""The seconds that a process has to open an entry that it has just looked up."""

_DEFAULT_LIMIT = "20GB"
# By kind, the files that no manifest lists: those of release 0.1, and those that grow later.
_UNLISTED = {
    "pixels": {"pixels", "slots"},
    "shapes": {"shape.json"},
    "surveys": {"survey.json"},
    "teachers": {"items.safetensors", "counts.safetensors"},
    "tokenizers": {"tokenizer.json", "tokenizer_roles.json"},
    "tokens": {"ids", "offsets", "about.json"},
}
_NAME = re.compile(r"(?P<key>[0-9a-f]{32})|\.(?P<of>[0-9a-f]{32})\.[0-9a-f]{8}\.(partial|previous)")


@dataclass(frozen=True)
class Entry:
    folder: Path
    key: str
    size: int
    used: float

    @property
    def kind(self) -> str:
        return self.folder.parent.name


@cache
def size_of(written: str, place: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(written))
    except ValueError:
        raise TzooError(f"{place}: '{written}' is no size. Write it as in 50GB or 500MB.") from None


def cache_limit() -> int:
    """The bytes that the entries which can be rebuilt may take together."""
    return size_of(os.environ.get("TZOO_CACHE_LIMIT") or _DEFAULT_LIMIT, "TZOO_CACHE_LIMIT")


def entries(root: Path) -> list[Entry]:
    """What tzoo wrote and can rebuild, abandoned drafts too; the least recently used first."""
    found = []
    for kind in (kind for kind in _folders(root) if kind.name not in KEPT):
        for folder in _folders(kind):
            name = _NAME.fullmatch(folder.name)
            if name and (name["of"] or _is_all_ours(folder)):
                found.append(Entry(folder, name["key"] or name["of"], *usage(folder)))
    return sorted(found, key=lambda entry: entry.used)


def _is_all_ours(folder: Path) -> bool:
    """Other programs name folders by hashes too, and a user may have saved a file in an entry."""
    ours = _UNLISTED.get(folder.parent.name, set())
    with suppress(OSError, ValueError, TypeError, LookupError):
        listed = json.loads((folder / MANIFEST).read_bytes())["files"]
        ours = ours | {MANIFEST, *(name for name in listed if len(listed[name]) == 3)}
    held = {
        os.path.relpath(f"{parent}/{name}", folder)
        for parent, _, names in os.walk(folder)
        for name in names
        if name != ".DS_Store"
    }
    return bool(held) and held <= ours


def kept(root: Path) -> list[Entry]:
    folders = (folder for kind in KEPT for folder in _folders(root / kind))
    return [Entry(folder, folder.name, *usage(folder)) for folder in folders]


def _folders(parent: Path) -> list[Path]:
    with suppress(OSError), os.scandir(parent) as inside:
        return [Path(each) for each in inside if each.is_dir(follow_symlinks=False)]
    return []


def usage(folder: Path) -> tuple[int, float]:
    """The bytes in a folder, and when it was last used or written to."""
    size, used = 0, 0.0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # another process has just removed it
                found = os.lstat(f"{parent}/{name}")
                size, used = size + found.st_size, max(used, found.st_mtime)
    return size, used


def prune(found: Iterable[Entry], excess: float) -> list[Entry]:
    """Removes entries in turn until `excess` bytes are freed, and gives those that it removed."""
    removed = []
    for entry in found:
        if excess > 0 and _remove(entry):
            removed.append(entry)
            excess -= entry.size
    return removed


def _remove(entry: Entry) -> bool:
    """Unless it is being built or read. It is renamed first, so nobody sees a part of it."""
    from filelock import FileLock

    lock = entry.folder.with_name(f"{entry.key}.lock")
    aside = entry.folder.with_name(f".{entry.key}.{uuid.uuid4().hex[:8]}.previous")
    try:
        with FileLock(lock, blocking=False):
            for file in filter(Path.is_file, entry.folder.iterdir()):
                with file.open("rb+") as stream:
                    _flock(stream, alone=True)
            if abs(time.time() - usage(entry.folder)[1]) < GRACE:
                return False
            entry.folder.rename(aside)
            shutil.rmtree(aside, ignore_errors=True)
    except OSError:  # filelock's Timeout is one too
        return False
    return True


@contextmanager
def in_use(file: Path) -> Iterator[IO[bytes]]:
    """Opens a file. Its entry is not removed while the file, or any mapping of it, is open."""
    with file.open("rb") as stream:
        with suppress(OSError):  # some file systems have no locks
            _flock(stream, alone=False)
        yield stream


def _flock(stream: IO[bytes], alone: bool) -> None:
    if sys.platform != "win32":  # which itself refuses to rename a folder that has an open file
        import fcntl

        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
