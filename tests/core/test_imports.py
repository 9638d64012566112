import graphlib
import os
import sys

import grimp
import pytest

import tzoo
from tzoo.core.options import choose

BLOCK = """
from tzoo.blocks.norms import RmsNorm
from settings import EPS

class Own(RmsNorm):
    eps: float = EPS
"""


def test_no_files_of_the_package_import_each_other_in_a_circle():
    """Imports inside functions, and those for annotations, count too."""
    graph = grimp.build_graph("tzoo", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # its CycleError lists the files


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def add(name, eps, more=""):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "blocks.py").write_text(BLOCK + more)
        (tmp_path / name / "settings.py").write_text(f"EPS = {eps}")
        (tmp_path / name / "late.py").write_text("VALUE = 7")
        (tmp_path / name / "r.yaml").write_text(f"norm: {{{name}: {{target: 'blocks:Own'}}}}")
        tzoo.add_registry(tmp_path / name / "r.yaml")
        return choose("norm", name)

    yield add
    for name in ("settings", "late"):
        sys.modules.pop(name, None)


def test_a_registry_leaves_the_environment_and_the_path_alone(project):
    before = dict(os.environ), list(sys.path)
    assert project("first", 0.1).eps == 0.1
    assert (dict(os.environ), sys.path) == before


def test_two_registries_each_get_their_own_neighbour(project):
    assert [project("first", 0.1).eps, project("second", 0.2).eps] == [0.1, 0.2]


def test_adding_a_registry_again_takes_up_edits(project):
    older = project("first", 0.1)
    assert project("first", 0.2).eps == 0.2
    assert older.dump() == {"type": "first", "eps": 0.1}


def test_a_neighbour_can_be_imported_inside_a_function(project):
    late = "    def value(self):\n        import late\n        return late.VALUE\n"
    assert project("first", 0.1, late).value() == 7
