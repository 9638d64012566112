"""A call from Python leaves the process as it was. Each check runs in a process of its own."""

import json
import os
import subprocess
import sys

import pytest

from tests.training.runs import log, tiny
from tzoo.core.documents import to_yaml

STATE = """
import csv, gc, json, logging, os, random, resource, signal, sys, warnings
import numpy.random, psutil, torch

process = psutil.Process()

def returns_memory():
    before = process.memory_info().rss
    torch.ones(2**26)
    return process.memory_info().rss - before < 2**26

def state():
    limits = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    return {
        "environment": dict(os.environ),
        "warnings": (list(warnings.filters), warnings.formatwarning, warnings.showwarning),
        "random": random.getstate(),
        "numpy": str(numpy.random.get_state()),
        "torch": (torch.get_rng_state().tolist(), torch.get_num_threads()),
        "modes": (torch.is_grad_enabled(), torch.get_default_dtype()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "limits": [resource.getrlimit(limit) for limit in limits],
        # matplotlib keeps the fonts that it has read open, in a cache of its own.
        "files": sorted(it.path for it in process.open_files() if not it.path.endswith(".ttf")),
        "children": process.children(),
        "streams": (sys.stdout, sys.stderr),
        "logging": (list(logging.root.handlers), logging.root.level),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "csv": csv.field_size_limit(),
        "folder": os.getcwd(),
        "malloc": returns_memory(),
    }

def difference(*values):
    old, new = (set(str(value).split()) for value in values)
    return sorted(old ^ new)[:20]

changes = {}
for call in sys.argv[1:]:
    before = state()
    exec(call)
    if changed := {k: difference(before[k], v) for k, v in state().items() if v != before[k]}:
        changes[call] = changed
print(json.dumps(changes))
"""
EXPERIMENT = "{'base': 'run.yaml', 'variants': {'a': {}, 'b': {'model.depth': 1}}, 'seeds': 2}"
QUICK = [
    "import tzoo",
    "result = tzoo.train('run.yaml', 'out')",
    "tzoo.evaluate('out')",
    "tzoo.build_lightning('run.yaml')",
    "tzoo.train('table.yaml', 'table')",
]
SLOW = [
    "import tzoo.core.process\nwith tzoo.core.process.preserved(): import tzoo.analysis.cost.bench",
    f"tzoo.compare({EXPERIMENT}, 'out')",
    "tzoo.analysis.cost.bench.bench({'a': tzoo.build('run.yaml').options}, [16])",
    "tzoo.check('sliding_window')",
    "tzoo.train('run.yaml', 'two', {'train.devices': 2})",
]


@pytest.fixture
def project(data, tmp_path):
    (tmp_path / "run.yaml").write_text(to_yaml(tiny(data).dump()))
    (tmp_path / "table.yaml").write_text(to_yaml(tiny(data, "classification").dump()))
    return tmp_path


def output(script, *arguments, folder=None):
    """Without the variables that this process's own imports have set."""
    kept = ("PATH", "PYTHONPATH", "HOME", "TZOO_CACHE", "OMP_NUM_THREADS")
    env = {name: os.environ[name] for name in kept if name in os.environ}
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("calls", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)])
def test_the_process_is_as_it_was(calls, project):
    assert output(STATE, *calls, folder=project) == {}


LENGTHS = """
import psutil, torch, tzoo
model, sizes = tzoo.build("decoder", vocab_size=256, dim=256, depth=1, heads=4).eval(), []
for length in range(300, 0, -1):
    tzoo.generate(model, torch.randint(256, (1, length)), max_new_tokens=1)
    sizes.append(psutil.Process().memory_info().rss >> 20)
print(sizes)
"""


def test_memory_is_level_over_many_lengths():
    sizes = output(LENGTHS)
    assert sizes[-1] - sizes[150] < 50


def test_training_from_python_goes_on_when_its_reader_has_left(project):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", "import tzoo; tzoo.train('run.yaml', 'out')"]
    done = subprocess.run(command, stdout=writer, stderr=writer, cwd=project)
    os.close(writer)
    assert done.returncode == 0 and len(log(project / "out")) == 8
    assert (project / "out" / "result.json").exists()
