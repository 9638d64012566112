"""Writes to paths that the user gives, and overwrites only what tzoo itself wrote there."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tzoo.core.errors import TzooError
from tzoo.core.storage import replacing


@dataclass(frozen=True)
class Output:
    """One kind of file or folder that tzoo writes, and how to know an earlier one of that kind."""

    what: str
    """For messages, as in `a saved model`."""
    written: Callable[[Path], Collection[str]]
    """The names that tzoo wrote in a folder; for a file, its own name if tzoo wrote it."""
    is_folder: bool = False

    def check(self, path: Path) -> None:
        """Refuses a path where writing would lose something. Call it before long work, too."""
        _refuse_inside_work(path.resolve())
        if not os.path.lexists(path):
            return
        if path.is_dir() != self.is_folder:
            found, needed = ("file", "folder") if self.is_folder else ("folder", "file")
            raise TzooError(
                f"{path}: is a {found}, and {self.what} is a {needed}. Choose another name."
            )
        try:
            ours = set(self.written(path))
        except (OSError, ValueError, LookupError, TypeError, TzooError):
            ours = set()
        if not self.is_folder:
            if path.name not in ours and (not path.is_file() or path.stat().st_size):
                raise TzooError(f"{path}: exists, and is not {self.what}. Choose another name.")
        elif others := sorted({file.name for file in path.iterdir()} - ours):
            raise TzooError(
                f"{path}: holds '{others[0]}', which is no part of {self.what}. "
                "Save to a new or empty folder."
            )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yields a temporary path, which replaces `path` once it is completely written."""
        self.check(path)
        with replacing(path) as draft:
            if self.is_folder:
                draft.mkdir()
            yield draft


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def unedited(folder: Path, listed: Mapping[str, str | None]) -> set[str]:
    """The files of `folder` that are `listed` with the `content_hash` that they have, or with none.

    A file that the user has edited is the user's, and an export must not replace it.
    """

    def is_intact(path: Path) -> bool:
        name = path.relative_to(folder).as_posix()
        if any(each.startswith(f"{name}/") for each in listed):
            return path.is_dir() and all(map(is_intact, path.iterdir()))
        known = name in listed and path.is_file()
        return known and (listed[name] is None or listed[name] == content_hash(path.read_bytes()))

    return {path.name for path in folder.iterdir() if is_intact(path)}


@dataclass(frozen=True)
class Workspace:
    """A folder that one command fills over time, and that no other command writes into."""

    what: str
    marker: str
    """The JSON file that is written first."""
    keys: tuple[str, ...]
    """The keys that the marker file has if tzoo wrote it."""
    names: tuple[str, ...]
    """All that the command writes beside the marker. Other names in the folder are the user's."""

    def is_at(self, folder: Path) -> bool:
        try:
            return {"format", *self.keys} <= json.loads((folder / self.marker).read_bytes()).keys()
        except (OSError, ValueError, AttributeError, RecursionError):
            return False

    def check(self, folder: Path) -> None:
        """Refuses a folder in which this command would replace something that it did not write."""
        if folder.exists() and not folder.is_dir():
            raise TzooError(f"{folder}: is a file. Name a folder with --out.")
        taken = [name for name in (self.marker, *self.names) if os.path.lexists(folder / name)]
        if taken and not self.is_at(folder):
            damaged = " If it is one, that file is damaged: restore it." * (self.marker in taken)
            raise TzooError(
                f"{folder}: this is no {self.what} folder, and a {self.what} would overwrite its "
                f"{taken[0]}. Choose another folder with --out.{damaged}"
            )


RUN = Workspace(
    "run",
    "run.json",
    ("run", "data", "choices"),
    (
        *("config.yaml", "metrics.csv", "model", "result.json", "checkpoints", "records"),
        *("logs/csv", "logs/tensorboard", "earlier", "adapter"),
    ),
)
COMPARISON = Workspace(
    "comparison",
    "plan.json",
    ("experiment", "variants"),
    (
        *("report.html", "report.md", "results.tex", "results.csv", "results.json"),
        *("trials", "figures", "earlier"),
    ),
)


def _refuse_inside_work(path: Path) -> None:
    for folder in path.parents:
        for workspace in (RUN, COMPARISON):
            places = (folder / name for name in (workspace.marker, *workspace.names))
            if any(map(path.is_relative_to, places)) and workspace.is_at(folder):
                raise TzooError(
                    f"{path}: belongs to the {workspace.what} in {folder}, whose result describes "
                    "it. Choose another name."
                )
