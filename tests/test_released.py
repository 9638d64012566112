"""What a released version stored opens and resumes, and what its manual shows still runs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tzoo
from tests import release_writer, test_docs
from tests.release_writer import EXPERIMENT, NOTES, RUNS, outputs
from tzoo.comparison.runner import report
from tzoo.training.config import read_run
from tzoo.training.evaluation import evaluation_setup
from tzoo.training.setup import prepare

each_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(scope="module")
def written(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    environment = os.environ | {"PYTHONPATH": str(release), "TZOO_REGISTRY": ""}
    subprocess.run(
        [sys.executable, "-P", release_writer.__file__], cwd=folder, env=environment, check=True
    )
    assert Path(read(folder / "outputs.json")["package"]).is_relative_to(release)
    return folder


@pytest.fixture
def project(written, monkeypatch):
    monkeypatch.chdir(written)
    return written


def read(path):
    return json.loads(Path(path).read_text())


def scores(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("val/")}


def stored_scores(name):
    result = read(f"runs/{name}/result.json")
    assert result["format"] == 1
    return pytest.approx(scores(result["metrics"]), rel=1e-4)


@each_run
def test_a_model_gives_the_outputs_that_it_gave(project, name):
    expected = torch.tensor(read("outputs.json")[name])
    torch.testing.assert_close(outputs(tzoo.load(f"runs/{name}")), expected)


@each_run
def test_a_run_evaluates_on_the_split_and_with_the_settings_that_it_had(project, name):
    assert tzoo.evaluate(f"runs/{name}") == stored_scores(name)


@each_run
def test_a_finished_run_gives_its_result_and_stays_as_it_is(project, name):
    files = {file: file.read_bytes() for file in Path("runs", name).rglob("*") if file.is_file()}
    assert scores(tzoo.train(RUNS[name], f"runs/{name}").metrics) == stored_scores(name)
    assert all(file.read_bytes() == content for file, content in files.items())


@each_run
def test_an_interrupted_run_ends_where_the_release_would_have(project, name):
    assert not Path("interrupted", name, "result.json").exists()
    resumed = tzoo.train(RUNS[name], f"interrupted/{name}", progress=False)
    expected = tzoo.load(f"runs/{name}").state_dict()
    torch.testing.assert_close(resumed.model.state_dict(), expected, atol=2e-4, rtol=1e-3)
    assert resumed.metrics["val/loss"] == pytest.approx(
        read(f"runs/{name}/result.json")["metrics"]["val/loss"], rel=1e-3
    )
    assert scores(tzoo.evaluate(resumed.folder)) == pytest.approx(scores(resumed.metrics))


def test_a_stored_run_still_refuses_another_config(project):
    with pytest.raises(tzoo.TzooError, match=r"train\.steps: was 8, is now 9"):
        tzoo.train(RUNS["classifier"], "runs/classifier", {"train.steps": 9})


def test_a_run_evaluates_after_its_project_has_moved(project, tmp_path):
    expected, moved = stored_scores("vit"), project.rename(tmp_path / "elsewhere")
    try:
        assert tzoo.evaluate(moved / "runs/vit") == expected
    finally:
        moved.rename(project)


@pytest.fixture
def edited(project, tmp_path):
    """The training file of `runs/notes` under another name, with a row inserted."""
    header, *rows = Path("notes.csv").read_text().splitlines(keepends=True)
    (tmp_path / "v2.csv").write_text("".join([header, "a new note,yes\n", *rows]))
    return str(tmp_path / "v2.csv")


def further(file, start="runs/notes", role="from"):
    run = RUNS["tuned"] | {"model": {"from": start}, "data": NOTES | {"train": file}}
    if role == "teacher":
        task = {"type": "distillation", "task": "classification", "teacher": start}
        run |= {"model": RUNS["classifier"]["model"], "task": task}
    return prepare(read_run(run))


def texts(setup, split):
    inputs = setup.data.splits[split].inputs
    return {setup.data.tokenizer.decode(inputs[row]) for row in range(len(inputs.lengths))}


def test_no_draw_holds_what_a_model_was_trained_on(edited):
    trained = texts(evaluation_setup("runs/notes", {}), "train")
    for setup in (
        further("notes.csv"),
        further(edited),
        further(edited, "runs/notes/model"),
        further(edited, "runs/later"),
        further(edited, role="teacher"),
        evaluation_setup("runs/notes", {"data.train": edited}),
    ):
        assert len(texts(setup, "val")) > 7 and trained.isdisjoint(texts(setup, "val"))
        assert "overlap" not in {notice.kind for notice in setup.data.notices}
        assert setup.build_model().trained_on is None


def test_a_model_whose_rows_are_unknown_says_so(edited):
    kept = Path("notes.csv").read_bytes()
    shutil.copy(edited, "notes.csv")
    try:
        with pytest.raises(tzoo.TzooError, match="`format: 1`"):
            further("notes.csv")
        for start in ("runs/notes", "runs/later"):
            notices = further(edited, start).data.notices
            assert any(it.kind == "overlap" and "is unknown" in it.text for it in notices)
    finally:
        Path("notes.csv").write_bytes(kept)


def test_a_comparison_is_judged_anew_from_its_stored_models(project):
    folder = shutil.copytree("comparison", "judged")
    before = read("judged/results.json")
    frame = report(folder).dataframe
    after = read("judged/results.json")
    assert before["format"] == 1 and len(frame) == 2
    assert after["variants"][1]["verdict"] == "inconclusive"
    assert after["variants"][1]["dominant_noise"] is not None
    assert len(list(Path("judged").glob("trials/*/records/val.parquet"))) == 4
    assert [v["mean"] for v in after["variants"]] == pytest.approx(
        [v["mean"] for v in before["variants"]]
    )


def test_an_interrupted_comparison_trains_only_what_it_lacks(project):
    folder = Path(shutil.copytree("comparison", "resumed"))
    for trial in folder.glob("trials/*-seed1"):
        shutil.rmtree(trial)
    kept = {file: file.stat().st_mtime_ns for file in folder.glob("trials/*/model/*")}
    comparison = tzoo.compare(EXPERIMENT, folder, progress=False)
    assert not comparison.failures
    assert len(list(folder.glob("trials/*"))) == 4
    assert all(file.stat().st_mtime_ns == time for file, time in kept.items())


@pytest.mark.parametrize("page", ["extending", "models", "tasks", "generation", "training"])
def test_the_plug_in_examples_of_its_manual_run(release, page, tmp_path, monkeypatch):
    test_docs.test_examples_run(release / "docs" / f"{page}.md", tmp_path, monkeypatch)


@pytest.mark.slow
def test_all_examples_of_its_manual_run(release, tmp_path_factory, monkeypatch):
    for page in [release / "README.md", *sorted(release.glob("docs/*.md"))]:
        with monkeypatch.context() as patch:
            patch.setenv("TZOO_REGISTRY", "")
            test_docs.test_examples_run(page, tmp_path_factory.mktemp(page.stem), patch)
        test_docs.test_commands_exist_and_take_their_arguments(page)
