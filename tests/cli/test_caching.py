import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tzoo.cli.main import app
from tzoo.core.errors import TzooError
from tzoo.data import pruning
from tzoo.data.cache import cached, locked, mapped
from tzoo.data.snapshot import snapshot


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pruning, "GRACE", 0)
    return tmp_path / "cache"


def entry(name, kind="tokens", used=None):
    folder = cached(kind, name, lambda to: (to / "ids").write_bytes(bytes(10_000)))
    for file in folder.iterdir() if used else ():
        os.utime(file, (used, used))
    return folder


def command(*arguments):
    result = CliRunner().invoke(app, ["cache", *arguments], catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_the_least_recently_used_entries_go_past_the_limit(monkeypatch):
    monkeypatch.setenv("TZOO_CACHE_LIMIT", "35KB")
    folders = [entry(name, used=when) for when, name in enumerate("abc", 1)]
    entry("a")
    folders.append(entry("d"))
    assert [folder.exists() for folder in folders] == [True, False, True, True]
    assert entry("b") == folders[1] and folders[1].exists()


def test_what_was_just_looked_up_and_a_runs_teacher_outlast_the_limit(monkeypatch):
    monkeypatch.setenv("TZOO_CACHE_LIMIT", "1KB")
    pages = [entry(name, "teachers") for name in "ab"]
    monkeypatch.setattr(pruning, "GRACE", 60)
    assert all(folder.exists() for folder in (*pages, entry("c"), entry("d")))


def test_pruning_spares_what_cannot_be_rebuilt_and_what_is_not_tzoos(cache, tmp_path):
    gone = [
        entry("a"),
        cache / "tokens" / ("0" * 32),
        cache / f"tokens/.{'1' * 32}.{'2' * 8}.partial",
    ]
    spared = [snapshot(["a text"]), cache / "downloads/MNIST/raw", cache / "tokens/notes/a.txt"]
    spared += [cache / "mine" / ("3" * 32) / "a.txt", tmp_path / "outside/a.txt"]
    for file in [*spared[1:], *(folder / "ids" for folder in gone[1:])]:
        file.parent.mkdir(parents=True)
        file.write_text("content")
    (cache / "tokens" / ("4" * 32)).symlink_to(tmp_path / "outside")
    before = command("--json")["kinds"]
    assert before["tokens"]["entries"] == 3 and before["snapshots"]["kept"]
    after = command("--prune", "--json")
    assert after["freed"] == before["tokens"]["bytes"]
    assert after["kinds"].keys() == {"snapshots", "downloads"}
    assert all(file.exists() for file in spared) and not any(it.exists() for it in gone)


def test_pruning_spares_a_folder_with_any_file_that_tzoo_did_not_write(cache):
    theirs = {
        entry("a") / "notes.txt": "mine",
        entry("b") / "more/ids": "mine",
        cache / "pixels" / ("0" * 32) / "scan.png": "mine",
        cache / "runs" / ("0" * 32) / pruning.MANIFEST: '{"files": ["model.pt"]}',
        cache / "runs" / ("0" * 32) / "model.pt": "mine",
    }
    for file, text in theirs.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    grown = entry("c", "pixels")
    (grown / "slots").touch()
    command("--prune")
    assert all(file.exists() for file in theirs) and not grown.exists()


def test_pruning_spares_the_notes_that_nothing_can_make_again():
    notes = [entry("a", kind) for kind in ("tables", "unreadable")]
    command("--prune")
    assert all(folder.exists() for folder in notes)


def test_pruning_leaves_what_is_being_read_or_built():
    read, built, idle = map(entry, "abc")
    array = mapped(read / "ids", "uint8")
    with locked(built):
        assert "is in use" in command("--prune")
    assert read.exists() and built.exists() and not idle.exists()
    del array
    command("--prune")
    assert not read.exists() and not built.exists()


def test_pruning_keeps_as_much_as_is_asked():
    folders = [entry(name, used=when) for when, name in enumerate("abc", 1)]
    assert command("--keep", "25kB").startswith("Freed 10.")
    assert [folder.exists() for folder in folders] == [False, True, True]
    with pytest.raises(TzooError, match="--keep: 'lots' is no size"):
        command("--keep", "lots")


def test_the_command_needs_no_torch():
    entry("a")
    code = "import sys; sys.modules['torch'] = None; from tzoo.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "cache"], capture_output=True, text=True)
    assert done.returncode == 0 and "encoded text" in done.stdout
