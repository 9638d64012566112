"""Runs the tests that are marked `simulated` in one other process, which has the device."""

import ast
import os
import pickle
import platform
import shutil
import socket
import subprocess
import sys
import traceback
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

import pytest
import torch
from _pytest.assertion.rewrite import rewrite_asserts

from tzoo.core import registry
from tzoo.core.shipped import ROOT


def lacking():
    """What this machine lacks to simulate the device, if anything."""
    if platform.system() != "Linux" or not torch.version.cuda:
        return "the simulated device needs torch's CUDA build, on Linux"
    return None if shutil.which("gcc") else "the simulated device needs gcc"


def environment(folder):
    """Builds the driver in `folder`, and returns the environment of a process that loads it."""
    driver, source = Path(folder) / "libcuda.so.1", Path(__file__).with_name("driver.c")
    flags = "-shared", "-fPIC", f"-Wl,-soname,{driver.name}"
    subprocess.run(["gcc", *flags, source, "-o", driver], check=True)
    return os.environ | {"LD_PRELOAD": str(driver), "CUDA_VISIBLE_DEVICES": ""}


class DeviceProcess:
    """Starts at the first test, and again after one that crashed it."""

    def __init__(self, folder):
        self.environment, self.process = environment(folder), None

    def run(self, item, card):
        if not self.process or self.process.poll() is not None:
            self._start()
        arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
        if "monkeypatch" in arguments:
            arguments["monkeypatch"] = pytest.MonkeyPatch()
        self.connection.send((item.module.__name__, item.path, item.originalname, card))
        self.connection.send(arguments)
        try:
            outcome, message, printed = self.connection.recv()
        except (EOFError, ConnectionError):
            pytest.fail(f"the device's process ended with {self.process.wait()}", pytrace=False)
        print(printed, end="")
        if outcome == "skipped":
            pytest.skip(message)
        if outcome == "failed":
            pytest.fail(message, pytrace=False)

    def _start(self):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-X", "faulthandler", "-m", __name__, str(theirs.fileno())]
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=self.environment, pass_fds=[theirs.fileno()]
            )
        self.connection = Connection(ours.detach())

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def _serve(connection):
    from tests.simulated import device

    device.install()
    while True:
        try:
            module, path, test, card = connection.recv()
        except EOFError:
            return
        device.pose(card)
        torch.manual_seed(0)
        with redirect_stdout(StringIO()) as printed:
            outcome = _outcome(connection.recv_bytes(), module, path, test)
        connection.send((*outcome, printed.getvalue()))


def _outcome(pickled, module, path, test):
    try:
        function, arguments = getattr(_imported(module, path), test), pickle.loads(pickled)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(registry, "added", registry.added)
            function(**arguments | ({"monkeypatch": patch} if "monkeypatch" in arguments else {}))
    except pytest.skip.Exception as skipped:
        return "skipped", skipped.msg
    except (Exception, pytest.fail.Exception):
        return "failed", traceback.format_exc()
    return "passed", ""


@cache
def _imported(name, path):
    """The test's module, with assertions that show their values, as pytest's do."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__, source = str(path), path.read_bytes()
    rewrite_asserts(tree := ast.parse(source), source, str(path))
    exec(compile(tree, path, "exec"), vars(module))
    return module


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
