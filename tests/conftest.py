import os
import subprocess
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tzoo.core import registry
from tzoo.core.shipped import ROOT

RELEASE = "9ea8571"  # 0.1, which wrote format 1

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["TZOO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """Each test starts from one seed, and takes the registries that it adds away with it."""
    torch.manual_seed(0)
    monkeypatch.setattr(registry, "added", registry.added)


@pytest.fixture
def public_data():
    if "TZOO_DATA" not in os.environ:
        pytest.skip("needs the public data sets; point TZOO_DATA at their folder")
    return Path(os.environ["TZOO_DATA"])


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the files of the released commit."""
    folder = tmp_path_factory.mktemp("release")
    archive = folder / "release.tar"
    if subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=ROOT).returncode:
        pytest.skip(f"needs a git checkout that has commit {RELEASE}")
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return folder
