from pathlib import Path

import pandas as pd
import pytest

import tzoo
from tests.hub.checkpoints import with_tokenizer

ROWS = {"id": [7, 8], "claim": ["the cat, it sat", "a dog"], "proof": ["in paris", "ran"]}
PAIRS = list(zip(ROWS["claim"], ROWS["proof"], strict=True))


def shares(results):
    return [pytest.approx(each["probabilities"], abs=1e-5) for each in results]


def test_a_table_is_read_by_the_columns_of_training(cli):
    frame = pd.DataFrame(ROWS)
    frame.assign(label=["no", "yes"]).to_csv("train.csv", index=False)
    data = {"type": "table", "train": "train.csv", "val": 0, "text": ["claim", "proof"]}
    run = {"model": {"type": "encoder", "dim": 16, "depth": 1, "heads": 2, "init": {"std": 0.5}}}
    run |= {"task": "classification", "data": data, "train": {"steps": 1, "batch_size": 2}}
    model = tzoo.train(run, "run", progress=False).model
    expected = shares(tzoo.predict(model, PAIRS))
    frame.to_csv("new.csv", index=False, encoding="utf-8-sig")
    frame.to_csv("new.tsv", index=False, sep="\t")
    for found in (
        tzoo.predict(model, frame),
        cli("predict", "run", "--file", "new.csv", "--json").json,
        cli("predict", "run", "--file", "new.tsv", "--pairs", "--json").json,
    ):
        assert [each["probabilities"] for each in found] == expected
    assert cli("predict", "run", "--file", "new.csv").out.startswith("the cat, it sat | in paris")


def test_a_checkpoint_reads_the_columns_that_are_named(cli, tmp_path):
    source = f"hf:{with_tokenizer('BertForSequenceClassification', tmp_path / 'in')}"
    pd.DataFrame(ROWS).to_csv("new.csv", index=False)
    arguments = "predict", source, "--file", "new.csv"
    assert "'text'" in cli(*arguments, code=2).error
    found = cli(*arguments, "--column", "claim", "--column", "proof", "--json").json
    assert [each["probabilities"] for each in found] == shares(tzoo.predict(source, PAIRS))
    assert "two columns" in cli(*arguments, "--column", "claim", "--pairs", code=2).error
    Path("lines.txt").write_text("a cat 🙂\n")
    assert "only a table" in cli("predict", source, "a", "--column", "claim", code=2).error
    assert "(unknown to the model: 🙂)" in cli("predict", source, "--file", "lines.txt").out


def trained(task, **data):
    run = {"model": {"type": "encoder", "dim": 8, "depth": 1, "heads": 1}, "task": task}
    run |= {"data": data | {"val": 0}, "train": {"steps": 1, "batch_size": 2}}
    return tzoo.train(run, "run", progress=False).model


def test_a_file_is_a_table_by_its_header_and_never_a_text_by_its_name(cli):
    Path("tab.txt").write_text("text\tlabel\ngood\tyes\nbad\tno\n")
    model = trained("classification", type="table", train="tab.txt")
    Path("lines.txt").write_text("fine\ntext\n")
    for name, inputs in {"tab.txt": ["good", "bad"], "lines.txt": ["fine", "text"]}.items():
        assert [
            it["input"] for it in cli("predict", "run", "--file", name, "--json").json
        ] == inputs
    Path("new.csv").write_text("text\nnice\n")
    for given, read in {"new.csv": "nice", "other.csv": "other.csv"}.items():
        assert [it["input"] for it in tzoo.predict(model, given)] == [read]
    assert "--file new.csv" in cli("predict", "run", "new.csv", code=2).error


def test_a_tagger_reads_the_sentences_of_a_conll_file(cli):
    Path("train.txt").write_text("cat O\ndog B-X\n\nsun O\n")
    trained("token_classification", type="conll", train="train.txt")
    Path("bare.conll").write_text("cat\ndog\n\nsun\n")
    Path("lines.txt").write_text("cat dog\nsun\n")
    for name in ("train.txt", "bare.conll", "lines.txt"):
        results = cli("predict", "run", "--file", name, "--json").json
        assert [[it["word"] for it in each["words"]] for each in results] == [
            ["cat", "dog"],
            ["sun"],
        ]
