import shutil
import subprocess
import sys

import pytest

import tzoo
from tzoo.core import handover, registry
from tzoo.core.options import choose
from tzoo.core.sources import source_digests

BLOCK = """
from tzoo.blocks.patterns.base import Pattern
from helpers.reaches import REACH

class Near(Pattern):
    def allows(self, q, k, causal):
        import late
        return (q.position - k.position).abs() <= REACH
"""
CELL = """
import torch
from tzoo.blocks.patterns.base import Pattern
REACH, SEEN, STEPS = 2, {}, [1, 2]

def distance(q, k):
    return (q.position - k.position).abs()

class Base(Pattern):
    def reach(self, causal):
        return 99

class Near(Base):
    size: int = 4

    def allows(self, q, k, causal):
        SEEN[causal] = self.size in {1, "a", "b"}
        return distance(q, k) <= REACH * STEPS[0]
"""


def project(folder):
    (folder / "helpers").mkdir(parents=True)
    files = {
        "near.py": BLOCK,
        "helpers/__init__.py": "",
        "helpers/reaches.py": "from .base import REACH",
        "helpers/base.py": "REACH = 2",
        "late.py": "",
        "unrelated.py": "",
        "registry.yaml": "attention: {near: {target: 'near:Near'}}",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def digests_in(folder):
    registry.use(registry.Additions())
    tzoo.add_registry(folder / "registry.yaml")
    return source_digests(choose("attention", "near"))


def run_cell(text):
    names = {"__name__": "__main__"}
    exec(text, names)
    tzoo.register("attention", "near", names["Near"])
    return names


def near():
    return source_digests(choose("attention", "near"))


def test_a_built_in_part_has_none():
    assert source_digests(choose("attention", "dense")) == {}


def test_files_count_by_content_wherever_they_lie(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = digests_in(project(tmp_path / "a"))
    imported = {"helpers/__init__.py", "helpers/base.py", "helpers/reaches.py", "late.py"}
    assert before.keys() == {"near.py", *imported}
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b")
    sys.path.remove(str(tmp_path / "a"))
    assert digests_in(moved) == before
    (moved / "helpers/base.py").write_text("REACH = 3")
    assert [name for name, it in near().items() if it != before[name]] == ["helpers/base.py"]


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("<= REACH", "< REACH", "function Near.allows"),
        ("= 2, {}", "= 3, {}", "function Near.allows"),
        ("[1, 2]", "[2, 2]", "function Near.allows"),
        (".abs()", "", "function distance"),
        ("99", "98", "function Base.reach"),
        ("import torch", "# A comment.\n\nimport torch\nunrelated = 1", None),
    ],
)
def test_a_notebooks_class_counts_by_its_code(old, new, changed):
    run_cell(CELL)
    before = near()
    run_cell(CELL.replace(old, new))
    assert [name for name, it in near().items() if it != before[name]] == [changed] * bool(changed)


def test_a_later_cell_counts_and_a_cache_does_not():
    names = run_cell(CELL)
    before = near()
    names["SEEN"][True] = False
    assert near() == before
    names["REACH"] = 5
    assert near() != before


def test_a_notebooks_class_has_the_same_digests_in_a_worker_and_after_a_restart():
    run_cell(CELL)["SEEN"][True] = False
    script = f"""
import sys, tzoo
from tzoo.core import handover, options, sources
handover.unpack(sys.stdin.read())
print(sources.source_digests(options.choose("attention", "near")))
exec({CELL!r})
tzoo.register("attention", "near", Near)
print(sources.source_digests(Near))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script], input=handover.pack().encode()
    )
    assert printed.decode().splitlines() == [str(near())] * 2
