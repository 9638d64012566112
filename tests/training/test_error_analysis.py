"""What an evaluation and a comparison show of single examples and classes."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn import metrics as sk

import tzoo
from tests.cli.conftest import cli  # noqa: F401
from tests.comparison.conftest import launched  # noqa: F401
from tests.training.runs import tiny, train
from tzoo import TzooError

NAMES = ["<b>a</b>", "=b", *"cdefg"]
MODEL = {"type": "encoder", "dim": 8, "depth": 1, "heads": 1, "init": {"std": 1}}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    file = tmp_path_factory.mktemp("table") / "rows.csv"
    rows = [(f"=<script>{n},{'ab'[n % 2] * (n % 5)}", NAMES[n % 7]) for n in range(70)]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(file, index=False)
    return {"type": "table", "train": str(file), "val": 0.4, "tokenizer": "char"}


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    config = {"model": MODEL, "task": "classification", "data": table, "train": {"steps": 0}}
    return tzoo.train(config, tmp_path_factory.mktemp("seven") / "run", progress=False)


@pytest.fixture(scope="module")
def scores(run):
    return tzoo.evaluate(run.folder)


def test_each_prediction_is_that_of_the_row_at_its_place(run, scores, table):
    rows, found = pd.read_csv(table["train"]), scores.predictions
    own = rows.iloc[[int(place.rpartition(":")[2]) - 2 for place in found["place"]]]
    assert own.values.tolist() == found[["text", "label"]].values.tolist()
    expected = tzoo.predict(run.model, own, top_k=7)
    assert [*found["prediction"]] == [it["label"] for it in expected]
    shares = [max(it["probabilities"].values()) for it in expected]
    assert [*found["probability"]] == pytest.approx(shares, abs=1e-5)
    assert found["correct"].mean() == scores["val/accuracy"]
    among = [it in [*e["probabilities"]][:5] for it, e in zip(own["label"], expected, strict=True)]
    assert scores["val/top5_accuracy"] == run.metrics["val/top5_accuracy"] == sum(among) / 28
    assert (
        scores.baselines["val/top5_accuracy"] == 5 / 7 and "val/top5_accuracy" in scores.intervals
    )


def test_the_classes_and_their_confusion_are_scikit_learns(scores):
    pair, classes = [scores.predictions[key] for key in ("label", "prediction")], scores.classes
    expected = sk.precision_recall_fscore_support(*pair, labels=NAMES, zero_division=0)
    for key, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [*classes[key]] == pytest.approx(values)
    assert (scores.confusion().values == sk.confusion_matrix(*pair, labels=NAMES)).all()
    for it in classes.itertuples():
        wilson = binomtest(it.hits, it.support).proportion_ci(method="wilson")
        assert (it.recall_low, it.recall_high) == pytest.approx(tuple(wilson), abs=1e-6)


def test_the_files_keep_text_as_text_and_replace_nothing_of_the_users(scores, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert scores.save(tmp_path) == scores.save(tmp_path)
    page = (tmp_path / "errors.html").read_text(encoding="utf-8")
    assert "<script" not in page and "<b>" not in page
    worst = scores.predictions.query("~correct").sort_values("loss", ascending=False)
    assert re.findall(r"&lt;script&gt;(\d+)", page) == [*worst["text"].str.extract(r"(\d+)")[0]]
    for file in tmp_path.glob("*.csv"):
        assert not any(it.startswith("=") for row in csv.reader(file.open()) for it in row)
    (tmp_path / "predictions.csv").write_text("edited")
    with pytest.raises(TzooError, match=r"predictions.csv: exists"):
        scores.save(tmp_path)
    assert (tmp_path / "predictions.csv").read_text() == "edited"


def test_the_command_prints_the_classes_and_writes_beside_the_run(cli, run):  # noqa: F811
    assert re.search(r"precision +recall", cli("eval", run.folder).out)
    assert json.loads((run.folder / "eval" / "eval.json").read_text())["format"] == 1
    (run.folder / "eval" / "classes.csv").write_text("edited")
    done = cli("eval", run.folder, "--json")
    assert len(done.json["classes"]) == 7 and "not saved" in done.error
    cli("eval", run.folder / "model", "data.test=missing.csv", "--out", run.folder / "eval", code=2)


@pytest.mark.parametrize(
    ("task", "shown"),
    [
        ("images", r'<img alt="example \d+" src="data:image/png'),
        ("multi_label", "wrongly given"),
        pytest.param("token_classification", r"<bdi>\w+/(O|B-X)", marks=pytest.mark.slow),
        pytest.param("regression", "13 examples", marks=pytest.mark.slow),
        pytest.param("seq2seq", "13 of 13 examples are not exactly right", marks=pytest.mark.slow),
    ],
)
def test_other_answers_get_their_page(data, tmp_path, task, shown):
    train(tiny(data, task, steps=0), tmp_path / "run")
    scores = tzoo.evaluate(tmp_path / "run")
    scores.save(tmp_path)
    assert re.search(shown, (tmp_path / "errors.html").read_text(encoding="utf-8"))
    assert Counter(scores.predictions["split"]) == {"val": 13, "test": 7}
    assert all(Path(place.split(":")[0]).is_file() for place in scores.predictions["place"])


def test_a_comparison_lists_where_most_seeds_disagree(table, tmp_path, launched, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tzoo.comparison.report.files.render", lambda *_: {})
    base = {"model": MODEL, "task": "classification", "data": table, "train": {"steps": 0}}
    variants = {"narrow": {}, "wide": {"model.dim": 16}}
    experiment = {"base": base, "variants": variants, "seeds": 3, "metric": "top5_accuracy"}
    found = tzoo.compare(experiment, tmp_path)
    results, answers = found.results, {}
    for row in results.rows:
        records = zip(*map(results.records, row.trials), strict=True)
        # The right answer is listed first, since it wins a tie.
        ordered = (sorted(own, key=lambda it: -it["correct"]) for own in records)
        answers[row.name] = [
            Counter(it["predictions"][0] for it in own).most_common(1)[0][0] for own in ordered
        ]
    expected = [[n, a, b] for n, (b, a) in enumerate(zip(*answers.values(), strict=True)) if a != b]
    frame = found.disagreements("wide")
    assert sorted(frame[["example", "first", "second"]].values.tolist()) == expected
    assert [*frame.query("right == 'wide'").index] == [*frame.query("first == label").index] != []
    labels = dict(pd.read_csv(table["train"]).values)
    assert [labels[text] for text in frame["text"]] == [*frame["label"]]
    page = found.paths["html"].read_text(encoding="utf-8")
    assert f"alone right on {sum(frame['right'] == 'wide')} and" in page and "<script" not in page
    with pytest.raises(TzooError, match="Did you mean 'wide'"):
        found.disagreements("wyde")
