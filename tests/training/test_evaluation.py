"""A run and its model folder are evaluated alike, whatever has become of their files."""

import shutil
from pathlib import Path

import pytest

import tzoo

DATA = {"type": "table", "train": "data/d.csv", "header": False, "text": 1, "label": 0}
DATA |= {"encoding": "cp1252", "label_names": {0: "no", 1: "yes"}}
ROWS = "".join(f"{n % 2},café {n}\n" for n in range(20))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    for name in ("data/d.csv", "new.csv"):
        Path(name).write_text(ROWS, "cp1252")


def train(out="run", family="encoder", task="classification", **data):
    run = {"model": {"type": family, "dim": 8, "depth": 1, "heads": 1}, "task": task}
    run |= {"data": DATA | data, "train": {"steps": 1, "batch_size": 2, "precision": "32-true"}}
    return tzoo.train(run, out, progress=False)


@pytest.mark.parametrize(
    ("family", "task"), [("encoder", "classification"), ("decoder", "causal_lm")]
)
def test_a_file_is_read_as_in_training_without_the_run_or_its_data(family, task):
    train("run", family, task)
    scores = tzoo.evaluate("run", {"data.test": "new.csv"})
    expected = pytest.approx({name: it for name, it in scores.items() if name.startswith("test")})
    shutil.rmtree("data")
    assert tzoo.evaluate("run", {"data.test": "new.csv"}) == expected
    assert tzoo.evaluate(shutil.copytree("run/model", "copy"), {"data.test": "new.csv"}) == expected
    assert tzoo.evaluate("copy", {"data.test": [("one", "no"), ("two", "yes")]})
    with pytest.raises(tzoo.TzooError, match=r"there is no folder \S+data\."):
        tzoo.evaluate("run")


def test_other_metrics_keep_the_notice_of_changed_data_and_unread_settings_are_refused():
    train()
    Path("data/d.csv").write_text(ROWS + "0,one more\n", "cp1252")
    notices = tzoo.evaluate("run", {"task.metrics": ["accuracy"]}).notices
    assert any("the data has changed" in notice.text for notice in notices)
    for key in ("ema", "optimizer.lr"):
        with pytest.raises(tzoo.TzooError, match=f"train.{key[:3]}.*would not read it"):
            tzoo.evaluate("run", {f"train.{key}": 0.9})


@pytest.mark.parametrize("files", ["data", "data/**/*.csv"])
def test_a_run_folder_inside_the_data_is_no_data(files):
    assert train("data/run", train=files).metrics == train("data/run", train=files).metrics


def test_a_moved_run_is_trained_from_its_own_config(tmp_path):
    metrics = train().metrics
    run = (tmp_path / "project").rename(tmp_path / "moved") / "run"
    assert tzoo.train(run / "config.yaml", run).metrics == metrics
