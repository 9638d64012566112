"""The tests, at the lowest version of each dependency that pyproject.toml allows."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tzoo.core.shipped import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ITSELF, *TOOLS = PROJECT["optional-dependencies"]["test"]
EXTRAS = sorted(Requirement(ITSELF).extras)
LINTERS = ("import-linter", "mypy", "ruff")  # they run no test, and ask for newer libraries


def floors():
    extras = (each for name in EXTRAS for each in PROJECT["optional-dependencies"][name])
    return {
        canonicalize_name(it.name): Version(bound.version)
        for it in map(Requirement, [*PROJECT["dependencies"], *extras])
        for bound in it.specifier
        if bound.operator == ">="
    }


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv: pip install uv")
def test_the_tests_pass_at_the_lowest_versions(tmp_path):
    """TZOO_LOWEST names a folder that keeps the environment, which takes several gigabytes."""
    folder = Path(os.environ.get("TZOO_LOWEST", tmp_path / "lowest"))

    def uv(*arguments):
        return subprocess.check_output(["uv", *map(str, arguments)], cwd=ROOT, text=True)

    uv("venv", "--allow-existing", "--python", sys.executable, folder)
    lowest = "--resolution", "lowest-direct", *(f"--extra={name}" for name in EXTRAS)
    resolved = uv("pip", "compile", "--python", folder, *lowest, "pyproject.toml")
    pins = {
        name: it for name, it in re.findall(r"^(\S+)==(\S+)", resolved, re.M) if name in floors()
    }
    assert {name: Version(it) for name, it in pins.items()} == floors()  # each can be installed
    tools = [it for it in TOOLS if not it.startswith(LINTERS)]
    pinned = (f"{name}=={version}" for name, version in pins.items())
    uv("pip", "install", "--python", folder, "--editable", ROOT, *pinned, *tools)
    command = [folder / "bin/python", "-m", "pytest", "-q", "-n", "2", "--dist", "loadfile"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
