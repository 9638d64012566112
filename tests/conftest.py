import os
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.simulated import process
from tzoo.core import registry
from tzoo.core.shipped import ROOT

RELEASE = "9ea8571"  # 0.1, which wrote format 1

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated: runs on the device of tests/simulated")


def pytest_runtest_setup(item):
    # The lowest versions of tzoo's dependencies admit only an older one, which computes otherwise.
    if item.get_closest_marker("recent_transformers"):
        pytest.importorskip("transformers", "5.27")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("simulated"):
        if reason := process.lacking():
            pytest.skip(reason)
        item.fixturenames += [
            name for name in ("card", "device_process") if name not in item.fixturenames
        ]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("simulated"):
        pyfuncitem.funcargs["device_process"].run(pyfuncitem, pyfuncitem.funcargs["card"])
        return True
    return None


@pytest.fixture
def card():
    """What the simulated device poses as."""
    return "H100"


@pytest.fixture(scope="session")
def device_process(private_cache, tmp_path_factory):
    with closing(process.DeviceProcess(tmp_path_factory.mktemp("driver"))) as started:
        yield started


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
