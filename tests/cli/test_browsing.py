import subprocess
import sys
from pathlib import Path

import pytest

from tzoo.cli import browsing
from tzoo.comparison.experiment import read_experiment
from tzoo.core import registry
from tzoo.core.shipped import shipped_configs
from tzoo.training.config import read_run


def test_list_names_every_entry_and_shipped_file(cli):
    listed = {(entry["kind"], entry["name"]) for entry in cli("list", "--json").json}
    assert {(kind, name) for kind in registry.kinds() for name in registry.entries(kind)} < listed
    assert {("run", "sst2"), ("experiment", "quickstart")} < listed
    shown = cli("list", "norm").out
    assert "rms_norm" in shown
    assert "dense" not in shown


def test_every_shipped_file_is_listed_with_a_summary(cli):
    entries = cli("list", "run", "--json").json + cli("list", "experiment", "--json").json
    assert {entry["name"] for entry in entries if entry["summary"]} == shipped_configs().keys()


def test_list_imports_nothing_heavy():
    code = (
        "import sys; from tzoo.cli.main import app; app(['list'], standalone_mode=False);"
        "assert not {'torch', 'numpy', 'rich', 'tzoo.core.options'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["list", "attentions"], "attention"),
        (["show", "sliding_windw"], "sliding_window"),
        (["init", "quickstar"], "quickstart"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(cli, arguments, hint):
    assert f"Did you mean '{hint}'?" in cli(*arguments, code=2).error


def test_show_knows_the_shipped_files_that_list_names(cli):
    assert "tzoo init quickstart" in cli("show", "quickstart", code=2).error


def test_show_gives_options_defaults_and_paper(cli):
    shown = cli("show", "sliding_window").out
    assert "arXiv:2004.05150" in shown
    assert "window: 256    # integer > 0" in shown
    assert [page["kind"] for page in cli("show", "linear", "--json").json] == [
        "attention",
        "schedule",
    ]
    assert "batch_size" in cli("show", "train").out


@pytest.mark.parametrize("name", shipped_configs())
def test_a_copy_means_what_the_shipped_file_means(cli, name, monkeypatch):
    copy, *_ = cli("init", name, "--out", "my folder", "--json").json["files"]
    read = read_run if shipped_configs()[name].parent.name == "runs" else read_experiment
    copy = Path(copy).absolute()
    monkeypatch.chdir(copy.parent)  # where a shipped file looks for the models that it names
    assert read(copy) == read(name)


def test_init_never_overwrites(cli):
    Path("sst2.yaml").write_text("mine")
    assert "sst2.yaml: exists already" in cli("init", "sst2", code=2).error
    assert Path("sst2.yaml").read_text() == "mine"
    assert "cannot write" in cli("init", "sst2", "--out", "sst2.yaml/inside", code=2).error
    assert "tzoo train other.yaml" in cli("init", "sst2", "--out", "other.yaml").out


@pytest.mark.parametrize("base", ["sst2", "../runs/mine.yaml"])
def test_init_brings_the_base_along_or_writes_nothing(cli, monkeypatch, base):
    for folder in ("runs", "comparisons"):
        Path("shipped", folder).mkdir(parents=True)
    Path("shipped/runs/mine.yaml").write_text("model: encoder")
    experiment = Path("shipped/comparisons/sizes.yaml")
    experiment.write_text(f"base: {base}  # the run\nseeds: 2\n")
    monkeypatch.setattr(browsing, "shipped_configs", lambda: {"sizes": experiment})
    beside = Path(f"{Path(base).stem}.yaml")

    assert cli("init", "sizes", "--json").json == {"files": ["sizes.yaml", str(beside)]}
    assert Path("sizes.yaml").read_text() == f"base: {beside}  # the run\nseeds: 2\n"
    assert cli("init", "sizes", "--out", "again.yaml", "--json").json == {"files": ["again.yaml"]}
    beside.write_text("edited")
    assert f"{beside}: exists" in cli("init", "sizes", "--out", "third.yaml", code=2).error
    assert not Path("third.yaml").exists()
