import random
import subprocess
import sys
from pathlib import Path

import pytest

import tzoo
from tzoo import api
from tzoo.core.documents import read_yaml
from tzoo.training.config import read_run

RUN = """\
model: {type: encoder, dim: 16, depth: 1, heads: 2}
task: classification
data: {type: table, train: reviews.csv, val: 0.2, tokenizer: bpe}
train: {steps: 60, batch_size: 16, optimizer: {type: adamw, lr: 0.01}, precision: 32}
"""


@pytest.fixture(scope="module")
def run_file(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("run"), random.Random(0)
    rows = [
        f"{rng.choice(['a', 'the', 'one'])} {word} {rng.choice(['film', 'play', 'book'])},{label}"
        for word, label in [("good", "yes"), ("bad", "no")] * 40
    ]
    (folder / "reviews.csv").write_text("\n".join(["text,label", *rows]))
    (folder / "run.yaml").write_text(RUN)
    return folder / "run.yaml"


@pytest.fixture(scope="module")
def trained(run_file):
    return tzoo.train(run_file, run_file.parent / "out", progress=False)


def test_train_takes_overrides_and_names_its_folder_after_the_file(cli, run_file):
    result = cli("train", run_file, "train.steps=2", "--json").json
    assert (result["folder"], result["metrics"]["train/steps"]) == (str(Path("runs/run")), 2)
    assert "val/accuracy" in cli("train", run_file, "train.steps=2").out


def test_eval_repeats_the_runs_figures_and_takes_other_data(cli, trained):
    figures = cli("eval", trained.folder, "--json").json
    assert figures["val/accuracy"] == 1
    assert figures["val/loss"] == pytest.approx(trained.metrics["val/loss"], rel=1e-4)
    Path("other.csv").write_text("text,label\na good film,yes\na good play,no\n")
    assert cli("eval", trained.folder, "data.test=other.csv", "--json").json["test/accuracy"] == 0.5


def test_predict_labels_arguments_and_each_line_of_a_file(cli, trained):
    Path("lines.txt").write_bytes(b"\xef\xbb\xbfthe bad book\r\n\r\none good play\r\n")
    found = cli("predict", trained.folder, "a good film", "--file", "lines.txt", "--json").json
    assert [each["input"] for each in found] == ["a good film", "the bad book", "", "one good play"]
    assert [found[line]["label"] for line in (0, 1, 3)] == ["yes", "no", "yes"]
    shown = cli("predict", trained.folder, "a [b]good film", "--top-k", 1).out
    assert shown.startswith("a [b]good film\n  ")
    assert shown.count("%") == 1


def test_predict_takes_pairs_as_arguments_or_between_tabs(cli, trained):
    Path("pairs.tsv").write_text("a film\tgood\n")
    first, second = cli(
        "predict", trained.folder, "--pairs", "a film", "good", "--file", "pairs.tsv", "--json"
    ).json
    assert first["input"] == second["input"] == ["a film", "good"]
    assert "two at a time" in cli("predict", trained.folder, "--pairs", "a", code=2).error
    Path("pairs.tsv").write_text("a\tb\nc\n")
    error = cli("predict", trained.folder, "--pairs", "--file", "pairs.tsv", code=2).error
    assert error.startswith("pairs.tsv:2:")
    assert "nothing to predict" in cli("predict", trained.folder, code=2).error


def test_describe_prints_a_config_that_reads_back_and_the_layers(cli, run_file, trained):
    config, rest = cli("describe", run_file).out.split("\n\n", 1)
    Path("resolved.yaml").write_text(config)
    assert read_run("resolved.yaml") == read_run(read_yaml(trained.folder / "config.yaml"))
    assert "└─ head" in rest
    figures = cli("describe", run_file, "--json").json["figures"]
    assert figures["parameters"] == sum(p.numel() for p in trained.model.parameters())
    assert figures["steps"] == 60
    assert cli("describe", trained.folder, "--json").json["layers"]["shape"] == [1, 2]


def test_a_wrong_config_is_refused_before_any_heavy_import(tmp_path):
    (tmp_path / "run.yaml").write_text(RUN.replace("tokenizer: bpe", "tokenizer: bep"))
    command = [sys.executable, "-X", "importtime", "-m", "tzoo.cli.main", "train", "run.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    *imports, message = done.stderr.splitlines()
    assert done.returncode == 2
    assert message == "run.yaml:3: data.tokenizer: no tokenizer named 'bep'. Did you mean 'bpe'?"
    heavy = {"lightning", "pandas", "torchmetrics", "torchvision", "scipy", "sacrebleu"}
    assert not heavy & {line.split()[-1] for line in imports}
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("result", "lines"),
    [
        ({"value": 4.25}, ["4.25"]),
        (
            {"words": [{"word": "Ada", "label": "B-PER"}, {"word": "ran", "label": "O"}]},
            ["Ada/B-PER ran/O"],
        ),
        (
            {"filled": "a cat", "masks": [[{"token": " cat", "probability": 0.5}]]},
            ["a cat", "' cat' 50.0%"],
        ),
    ],
)
def test_predict_prints_each_kind_of_answer(cli, monkeypatch, result, lines):
    model = api.build("encoder", vocab_size=8, dim=8, depth=1, heads=1)
    monkeypatch.setattr(api, "load", lambda _: model)
    monkeypatch.setattr(api, "predict", lambda *_, **__: [{"input": "text"} | result])
    assert cli("predict", "model", "text").out == "\n  ".join(["text", *lines]) + "\n"
