import hashlib
import os
import shutil

import pytest

from tzoo.core.errors import TzooError
from tzoo.data import files
from tzoo.data.examples import Example, hashed
from tzoo.data.hashes import Hashes


@pytest.fixture
def large(write):
    return write("large.txt", b"a" * 2**20)


@pytest.fixture
def reads(monkeypatch):
    """The files that are hashed, all of which count as old."""
    found, original = [], files._sha256
    monkeypatch.setattr(files, "_sha256", lambda file: found.append(file) or original(file))
    monkeypatch.setattr(files, "_SETTLED_AFTER", -(10**9))
    return found


def test_a_large_file_is_hashed_once_until_it_is_written_to(large, reads):
    assert files.digest(large) == files.digest(large) == hashlib.sha256(b"a" * 2**20).hexdigest()
    assert len(reads) == 1
    before = large.stat()
    while large.stat().st_ctime_ns == before.st_ctime_ns:
        large.write_bytes(b"b" * 2**20)
        os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert files.digest(large) == hashlib.sha256(b"b" * 2**20).hexdigest()


def test_a_write_within_one_tick_of_the_clock_is_seen(large, monkeypatch):
    stamp = files.stamp(large)
    monkeypatch.setattr(files, "stamp", lambda _: stamp)
    monkeypatch.setattr(files.time, "time_ns", lambda: stamp[-1] + 10**9)
    first = files.digest(large)
    large.write_bytes(b"b" * 2**20)
    assert files.digest(large) != first


def test_a_cache_that_cannot_be_written_still_hashes(large, reads, monkeypatch):
    monkeypatch.setenv("TZOO_CACHE", str(large))
    assert files.digest(large) == hashlib.sha256(b"a" * 2**20).hexdigest()


def turn_into_file(file):
    if file.parent.is_dir():
        shutil.rmtree(file.parent)
        file.parent.touch()


DAMAGE = {
    "emptied": lambda file: file.write_bytes(b""),
    "overwritten": lambda file: file.write_bytes(b"\1" * file.stat().st_size),
    "deleted": lambda file: file.unlink(),
    "no folder": turn_into_file,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("names", ["[!.]*", ".*"])
def test_a_damaged_entry_is_built_again(
    prepare, whole, write, tmp_path, monkeypatch, damage, names
):
    monkeypatch.setenv("TZOO_CACHE", str(tmp_path / "cache"))
    options = {"type": "text", "train": write("a.txt", "soon to be damaged"), "length": 4}
    expected = whole(prepare(options, "text").splits["val"])["input_ids"]
    for file in list(tmp_path.glob(f"cache/*/*/{names}")):
        DAMAGE[damage](file)
    assert whole(prepare(options, "text").splits["val"])["input_ids"].equal(expected)


def test_a_folder_that_cannot_be_entered_is_named(write, monkeypatch):
    def scandir(path, original=os.scandir):
        if str(path).rstrip("/").endswith("closed"):
            raise PermissionError(13, "Permission denied", str(path))
        return original(path)

    write("a.txt", "text")
    folder = write("closed/a.txt", "text").parent
    monkeypatch.setattr(os, "scandir", scandir)  # permissions do not bind root
    for path in (folder, folder / "*.txt", folder.parent / "**/*.txt"):
        with pytest.raises(TzooError, match="closed: cannot be read: Permission denied"):
            files.expand(path)


def test_many_rows_are_hashed_once_for_all_processes(monkeypatch):
    texts = [(f"row {n}", "long. " * (n % 5 * 40)) for n in range(500)]
    rows = {
        "train": [
            Example(each[: 1 + n % 2], f"answer\n{n}" * (n % 3)) for n, each in enumerate(texts)
        ]
    }
    expected = [Hashes.of(row.texts, row.answer) for row in rows["train"]]
    assert [row.hashes for row in hashed(rows, "pairs")["train"]] == expected
    with monkeypatch.context() as patch:
        patch.setattr(Hashes, "of", None)
        assert [row.hashes for row in hashed(rows, "pairs")["train"]] == expected
    rows["train"][7] = Example(("changed",), "answer")
    assert hashed(rows, "pairs")["train"][7].hashes == Hashes.of(["changed"], "answer")
