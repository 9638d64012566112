import subprocess
import sys

import pytest

import tzoo
from tzoo.core import registry
from tzoo.core.documents import read_yaml
from tzoo.core.options import Part, choose
from tzoo.core.outputs import RUN
from tzoo.core.storage import write_json

BLOCK = """
from tzoo.blocks.patterns.base import Pattern

class Own(Pattern):
    size: int = {size}

    def allows(self, q, k, causal):
        return q.position // self.size == k.position // self.size
"""


def write_registry(folder, name, size=2):
    folder.mkdir()
    (folder / "blocks.py").write_text(BLOCK.format(size=size))
    (folder / "registry.yaml").write_text(f"attention:\n  {name}: {{target: 'blocks:Own'}}\n")
    return folder / "registry.yaml"


@pytest.mark.parametrize("kind", registry.kinds())
def test_every_entry_loads_and_is_described(kind):
    for entry in registry.entries(kind).values():
        assert entry.summary
        if entry.target:
            assert issubclass(entry.load(), Part)
            assert entry.load().entry().name == entry.name


def test_targets_are_found_beside_their_own_registry(tmp_path):
    tzoo.add_registry(write_registry(tmp_path / "a", "first", 2))
    tzoo.add_registry(write_registry(tmp_path / "b", "second", 3))
    assert choose("attention", "first").dump() == {"type": "first", "size": 2}
    assert choose("attention", "second").dump() == {"type": "second", "size": 3}


def test_the_variable_names_registries_and_listing_imports_no_torch(tmp_path, monkeypatch):
    monkeypatch.setenv(registry.VARIABLE, str(write_registry(tmp_path / "a", "own")))
    code = (
        "import sys; from tzoo.cli import main; from tzoo.core.registry import entries;"
        "print('own' in entries('attention'), {'torch', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True set()\n"


def test_an_installed_package_adds_its_registry(tmp_path):
    write_registry(tmp_path / "addon", "installed")
    (tmp_path / "addon/__init__.py").touch()
    info = tmp_path / "addon-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: addon\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tzoo.registries]\naddon = addon\n")
    code = "from tzoo.core.registry import entries; print('installed' in entries('attention'))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"True\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("attention:\n  dense: {target: 'a:B'}", r"mine.yaml:2: 'dense' is taken"),
        ("atention: {}", r"mine.yaml:1: no kind named 'atention'. Did you mean 'attention'"),
        ("attention:\n  own: {summary: x}", r"mine.yaml:2: give 'own' either"),
    ],
)
def test_a_faulty_registry_is_refused_and_not_kept(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.add_registry(tmp_path / "mine.yaml")
    assert registry.entries("attention")["dense"].built_in


def test_a_target_that_fails_to_import_is_named(tmp_path):
    (tmp_path / "mine.yaml").write_text("attention:\n  own: {target: 'absent:Own'}")
    tzoo.add_registry(tmp_path / "mine.yaml")
    with pytest.raises(tzoo.TzooError, match=r"mine.yaml:2: cannot load 'absent:Own'"):
        choose("attention", "own")


def test_a_config_can_name_a_block_but_never_import_one():
    with pytest.raises(tzoo.TzooError, match="no attention named"):
        choose("attention", "tzoo.blocks.patterns.dense:Dense")


def test_a_saved_model_whose_registry_is_missing_says_so(tmp_path):
    tzoo.add_registry(write_registry(tmp_path / "a", "dense2"))
    tzoo.save(tzoo.build("decoder", vocab_size=9, dim=8, attention="dense2"), tmp_path / "model")
    registry.use(registry.Additions())
    with pytest.raises(tzoo.TzooError, match=r"named 'dense2'.* its registry was not given"):
        tzoo.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "in_run", "hinted"),
    [("dnse", False, False), ("dnse", True, True), ("gru", False, True)],
)
def test_only_a_near_miss_in_a_users_own_file_is_taken_for_a_slip(tmp_path, name, in_run, hinted):
    (tmp_path / "config.yaml").write_text(f"type: {name}")
    if in_run:
        write_json(tmp_path / RUN.marker, dict.fromkeys(RUN.keys), 1)
    with pytest.raises(tzoo.TzooError) as raised:
        choose("attention", read_yaml(tmp_path / "config.yaml"))
    assert ("--registry FILE" in str(raised.value)) == hinted
