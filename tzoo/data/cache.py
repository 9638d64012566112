"""Work that is done once and kept, under a key made from everything that decides its result."""

import hashlib
import json
import math
import os
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.core.storage import replacing
from tzoo.data.pruning import MANIFEST, cache_limit, entries, in_use, prune, usage

FORMAT = 2
"""Part of every key: raise it when the same input would be stored differently."""

# A larger file is not checksummed while its size and mtime are unchanged, to start faster.
_ALWAYS_CHECKED = 2**22  # bytes
# A teacher's page takes a batch to compute and is read for single rows, so a run that lost its
# own pages would be slower than with no cache. They outlast the limit until it is over.
_TEACHERS_SPARED = 3600  # seconds

_unchecked: dict[Path, float] = {}
"""By cache, the bytes that this process has added since it last held that cache to its limit."""


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("TZOO_CACHE") or user_cache_path("tzoo")).expanduser().resolve()


def key_of(*content: Any) -> str:
    """A hash of plain values."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lets one process at a time make `path`, in the cache."""
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{path.name}.lock")):
            yield
    except OSError as error:
        raise TzooError(
            f"{path.parent}: cannot write: {error.strerror or error}. "
            "Point TZOO_CACHE at a folder with room."
        ) from None


def cached(kind: str, content: Any, build: Callable[[Path], object]) -> Path:
    """The folder that `build` fills for `content`. One process builds it; the others wait.

    An entry that has been damaged since is built again.
    """
    folder = cache_folder() / kind / key_of(FORMAT, content)
    with suppress(OSError):  # before it is checked, so that it is not pruned right after that
        os.utime(folder / MANIFEST)
    if not _is_intact(folder):
        with locked(folder):
            for abandoned in folder.parent.glob(f".{folder.name}.*"):  # left by a killed process
                shutil.rmtree(abandoned, ignore_errors=True)
            if not _is_intact(folder):
                if folder.is_file():
                    folder.unlink()
                with replacing(folder) as draft:
                    draft.mkdir()
                    build(draft)
                    _write_manifest(draft)
                grown(usage(folder)[0])
    return folder


def grown(size: int) -> None:
    """Notes that `size` bytes were added, and removes the least recently used past the limit."""
    root, limit = cache_folder(), cache_limit()
    _unchecked[root] = _unchecked.get(root, math.inf) + size
    if _unchecked[root] >= limit / 100:  # listing the cache after each small entry would be slow
        _unchecked[root], found, since = 0, entries(root), time.time() - _TEACHERS_SPARED
        spare = (entry for entry in found if entry.kind != "teachers" or entry.used < since)
        prune(spare, sum(entry.size for entry in found) - limit)


def cached_json(kind: str, content: Any, compute: Callable[[], Any]) -> Any:
    """The plain value that `compute` gives for `content`."""
    folder = cached(kind, content, lambda to: (to / "value.json").write_text(json.dumps(compute())))
    return json.loads((folder / "value.json").read_bytes())


def _write_manifest(folder: Path) -> None:
    files = {
        str(file.relative_to(folder)): (file.stat().st_size, file.stat().st_mtime_ns, _crc(file))
        for file in folder.rglob("*")
        if file.is_file()
    }
    (folder / MANIFEST).write_text(json.dumps({"files": files}))


def _is_intact(folder: Path) -> bool:
    try:
        files = json.loads((folder / MANIFEST).read_bytes())["files"]
        for name, (size, modified, crc) in files.items():
            now = (folder / name).stat()
            trusted = size > _ALWAYS_CHECKED and now.st_mtime_ns == modified
            if now.st_size != size or not (trusted or _crc(folder / name) == crc):
                return False
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return False
    return True


def _crc(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


def mapped(path: Path, dtype: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """An array in the cache, whose memory is shared by all processes that read it.

    Its entry is not pruned for as long as the array exists.
    """
    try:
        with in_use(path) as stream:
            found: Any = np.memmap(stream, dtype, "r", shape=shape) if path.stat().st_size else []
        return np.asarray(found, dtype)
    except (OSError, ValueError):
        raise TzooError(f"{path.parent}: the cache changed during the run. Start again.") from None


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar, which is drawn only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)
