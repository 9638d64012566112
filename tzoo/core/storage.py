"""Versioned, all-or-nothing writes of what users keep."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tzoo.core.errors import TzooError

if TYPE_CHECKING:
    from filelock import FileLock


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which replaces `path` once it is written."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        if path.is_dir() and draft.is_dir():
            # A rename cannot replace a full folder, so the old one steps aside first.
            previous = path.rename(draft.with_suffix(".previous"))
            draft.rename(path)
            shutil.rmtree(previous)
        else:
            draft.replace(path)
    except OSError as error:
        raise TzooError(f"{path}: cannot write: {error.strerror or error}.") from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        elif draft.exists():
            draft.unlink()


def hold(folder: Path, rival: str) -> "FileLock":
    """Locks `folder` until release or exit. `rival` describes the other holder in the error."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise TzooError(
            f"{folder}: {rival} in this folder. Wait for it, or choose another folder with --out."
        ) from None
    except OSError as error:
        raise TzooError(f"{folder}: cannot write: {error.strerror}.") from None
    return lock


def write_json(path: Path, content: Mapping[str, Any], version: int) -> None:
    text = json.dumps({"format": version, **content}, indent=2, ensure_ascii=False)
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """What `write_json` stored, if its format is `version` or an earlier one."""
    return read_versioned(path, version)[1]


def read_versioned(path: Path, newest: int) -> tuple[int, dict[str, Any]]:
    """The format that `write_json` stored and the content, for a reader that migrates it."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise TzooError(f"{path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise TzooError(f"{path}: damaged ({error}). Restore it from a copy.") from None
    found = content.pop("format", None) if isinstance(content, dict) else None
    if type(found) is not int or not 1 <= found <= newest:
        fix = "Upgrade tzoo." if isinstance(found, int) else "tzoo did not write this file."
        raise TzooError(f"{path}: has format {found}, and this release reads {newest}. {fix}")
    return found, content
