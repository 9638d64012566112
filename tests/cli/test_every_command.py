"""What holds for every command."""

import errno
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tzoo.cli import main

TZOO = [sys.executable, "-m", "tzoo.cli.main"]
CHATTY = """
import pathlib, sys, rich
from tzoo.cli import main

@main.app.command()
def chat():
    for _ in range(3):
        print("x" * 100_000)
        print("y", file=sys.stderr)
        rich.print("z")
    pathlib.Path("done").touch()

main.main()
"""


def test_the_version_is_the_installed_one():
    done = subprocess.run([*TZOO, "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"tzoo {version('tzoo')}\n"


def test_a_command_goes_on_when_its_reader_has_left(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", CHATTY, "chat"]
    done = subprocess.run(command, stdout=writer, stderr=writer, cwd=tmp_path)
    os.close(writer)
    assert done.returncode == 0 and (tmp_path / "done").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_that_cannot_be_stored_is_an_error():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*TZOO, "--version"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr == "No space left on device. Free some disk space.\n"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (PermissionError(errno.EACCES, "Permission denied", "a/b"), "a/b: Permission denied. Ch"),
        (OSError("no network"), "no network."),
        (MemoryError(), "out of memory."),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out of memory."),
    ],
)
def test_a_refusal_by_the_system_is_one_line(error, message, monkeypatch, capsys):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(main, "app", fail)
    monkeypatch.setattr(main.gc, "set_threshold", lambda _: None)
    with pytest.raises(SystemExit) as stop:
        main.main()
    said = capsys.readouterr().err
    assert stop.value.code == 2 and said.startswith(message) and said.count("\n") == 1
