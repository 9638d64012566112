"""Finding a user's files, and reading text from them."""

import codecs
import gzip
import hashlib
import os
import re
import time
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Annotated, TextIO

from pydantic import AfterValidator, Field

from tzoo.core.errors import TzooError, suggest
from tzoo.core.options import UserPath
from tzoo.core.outputs import COMPARISON, RUN
from tzoo.data.cache import cached_json

Files = UserPath | Annotated[tuple[UserPath, ...], Field(min_length=1)]
"""A file, a folder, a glob or a pattern with braces, or a list of them."""

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "icon\r", "__pycache__", "lost+found"}
# A NAS keeps a thumbnail of each photo beside it, and a drive keeps what was deleted from it.
_SYSTEM_FILES |= {"@eadir", "#recycle", "@recycle", "$recycle.bin", "system volume information"}
_MOST_NAMED = 10**6
_WORTH_CACHING = 2**20  # bytes
# Some file systems keep times in steps of two seconds, and a second write within one step leaves
# them as they were. So the digest of a file that is newer than this is not kept.
_SETTLED_AFTER = 3 * 10**9  # nanoseconds


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"no encoding named '{name}'. Try utf-8, cp1252 or utf-16") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_text_encoding)]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_FILES


def expand(given: Path | tuple[Path, ...]) -> list[Path]:
    """The files that paths name: in the given order, and by name within a folder or a glob."""
    return [*map(Path, walk(given))]


def walk(given: Path | tuple[Path, ...]) -> list[str]:
    """`expand` as strings, which for a million files are many times quicker to make."""
    if isinstance(given, tuple):
        return [file for path in given for file in walk(path)]
    with _reading(given):
        if given.is_file():
            return [str(given)]
        if (named := _braces_expanded(given)) != (given,):
            return list(dict.fromkeys(walk(named)))
        root = next(path for path in (given, *given.parents) if path.exists())
        if root == given:
            pattern, found = "", [*_files_in(str(root), is_root=True)]
        else:
            found = _matching(root, pattern := str(given.relative_to(root)))
    if found:
        return found
    if root == given or re.search(r"[*?[]", pattern):
        raise TzooError(f"{given}: no files found. Check the path.")
    if (missing := root / Path(pattern).parts[0]) != given:
        raise TzooError(f"{given}: no such file, as there is no folder {missing}. Check the path.")
    hint = suggest(given.name, [path.name for path in root.glob("*")])
    raise TzooError(f"{given}: no such file. {hint if hint[0] == 'D' else 'Check the path.'}")


def _braces_expanded(given: Path) -> tuple[Path, ...]:
    """As a shell reads `shard-{000..127}.tar` and `{a,b}.csv`, unless a file has that very name."""
    if not re.search(r"{.*}", str(given)):
        return (given,)
    from braceexpand import braceexpand

    root = next(path for path in (given, *given.parents) if os.path.lexists(path))
    try:
        names = [*islice(braceexpand(str(given.relative_to(root)), escape=False), _MOST_NAMED + 1)]
    except ValueError:  # the braces are not balanced
        return (given,)
    if len(names) > _MOST_NAMED:
        raise TzooError(f"{given}: stands for over {_MOST_NAMED:,} paths. Narrow the range.")
    return tuple(root / name for name in names)


def _matching(root: Path, pattern: str) -> list[str]:
    """The files at or below a glob's matches that are in no run or comparison folder."""

    @cache
    def is_left_out(folder: Path) -> bool:
        return folder != root and (
            is_hidden(folder.name) or is_left_out(folder.parent) or _is_work(folder)
        )

    if any("**" in part and part != "**" for part in Path(pattern).parts):
        raise TzooError(f"{root / pattern}: '**' stands alone, as in folder/**/*.txt.")
    _enter_folders(root, Path(pattern))
    found: list[str] = []
    for path in sorted(root.glob(pattern)):
        if path == root:
            found += _files_in(str(root), is_root=True)
        elif not (is_hidden(path.name) or is_left_out(path.parent)):
            found += [str(path)] if path.is_file() else _files_in(str(path))
    return list(dict.fromkeys(found))


def _is_work(folder: Path) -> bool:
    return RUN.is_at(folder) or COMPARISON.is_at(folder)


def _enter_folders(root: Path, pattern: Path) -> None:
    """Raises if a folder cannot be listed, since a glob would silently skip its files."""
    inner = (folder for start in pattern.parents[:-1] for folder in root.glob(str(start)))
    for folder in (root, *inner):
        if folder.is_dir() and not any(map(is_hidden, folder.relative_to(root).parts)):
            os.scandir(folder).close()


def _files_in(folder: str, is_root: bool = False) -> Iterator[str]:
    if not Path(folder).is_dir():
        raise TzooError(f"{folder}: is no file or folder; a broken link, perhaps. Remove it.")
    if is_root or not _is_work(Path(folder)):
        with os.scandir(folder) as inside:
            found = [(it.path, it.is_file()) for it in inside if not is_hidden(it.name)]
        for path, is_file in sorted(found, key=lambda each: os.path.normcase(each[0])):
            yield from [path] if is_file else _files_in(path)


def suffix_of(path: Path) -> str:
    """The extension that tells the format, as `.csv` for `Reviews.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    return digests([path])[0]


def digests(files: Sequence[Path]) -> list[str]:
    """Each file's SHA-256, from the cache while none of them has been touched."""

    def compute() -> list[str]:
        return [*map(_sha256, files)]

    stamps = [*map(stamp, files)]
    if is_settled(stamps) and sum(size for size, *_ in stamps) >= _WORTH_CACHING:
        with suppress(TzooError):  # a cache that cannot be written only costs time here
            return cached_json("digests", stamps, compute)
    return compute()


def stamp(file: Path | str) -> tuple[int, ...]:
    """Returns file metadata that every write changes, since a program cannot set the ctime."""
    found = _stat(file)
    return found.st_size, found.st_dev, found.st_ino, found.st_mtime_ns, found.st_ctime_ns


def is_settled(stamps: Sequence[tuple[int, ...]]) -> bool:
    """Whether any further write to these files would change their stamps."""
    return time.time_ns() - max((each[-1] for each in stamps), default=0) > _SETTLED_AFTER


def identity_of(file: Path | str) -> tuple[int, int]:
    """Returns the device and inode, which are the same for every link to one file."""
    found = _stat(file)
    return found.st_dev, found.st_ino


def _stat(file: Path | str) -> os.stat_result:
    try:
        return os.stat(file)  # noqa: PTH116
    except OSError as error:
        raise _unreadable(file, error) from None


def read_bytes(file: Path | str, offset: int = 0, length: int = -1) -> bytes:
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123
            if offset:
                stream.seek(offset)
            return stream.read(length)
    except OSError as error:
        raise _unreadable(file, error) from None


def _sha256(file: Path) -> str:
    with _reading(file), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_chunks(
    path: Path, encoding: str = "utf-8", by_line: bool = False
) -> Generator[str, None, None]:
    """A file's text, a little at a time, with every line end as a line feed."""
    with _decoding(path, encoding, None) as stream:
        yield from map(_checked, stream if by_line else iter(lambda: stream.read(2**16), ""))


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """A file's lines without their ends. Form feeds, U+2028 and the like end no line."""
    with _decoding(path, encoding, "\n") as stream:
        for number, line in enumerate(map(_checked, stream)):
            # A lone carriage return ends lines only in a file that has no line feed.
            only_line = number == 0 and not line.endswith("\n")
            line = line.rstrip("\r\n")
            yield from line.split("\r") if only_line else [line]


def _checked(text: str) -> str:
    if "\0" in text:  # valid UTF-8, but the mark of UTF-16 or of a binary file
        raise UnicodeError("NUL")
    return text


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path | str, error: Exception) -> TzooError:
    cause = getattr(error, "strerror", None) or error
    return TzooError(f"{getattr(error, 'filename', 0) or path}: cannot be read: {cause}.")


def _open(path: Path, encoding: str, newline: str | None, errors: str = "strict") -> TextIO:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    return opener(path, "rt", encoding=codec, newline=newline, errors=errors)


@contextmanager
def _decoding(path: Path, encoding: str, newline: str | None) -> Iterator[TextIO]:
    with _reading(path):
        try:
            with _open(path, encoding, newline) as stream:
                yield stream
        except UnicodeError as error:
            cause = "holds NUL bytes, so it is " if error.args == ("NUL",) else ""
            raise TzooError(
                f"{path}:{_first_undecodable_line(path, encoding)}: {cause}not {encoding.upper()} "
                "text. Save it as UTF-8, or set data.encoding (cp1252, utf-16, gb18030, ...)."
            ) from None


def _first_undecodable_line(path: Path, encoding: str) -> int:
    with _open(path, encoding, None, "surrogateescape") as stream:
        faulty = (n for n, line in enumerate(stream, 1) if re.search("[\0\udc80-\udcff]", line))
        try:
            return next(faulty, 1)
        except UnicodeError:  # UTF-16 and UTF-32 cannot escape every fault
            return 1
