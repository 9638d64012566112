import json

import pytest
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

import tzoo
from tzoo.analysis.reference.schema import run_schema
from tzoo.cli.main import app
from tzoo.core.documents import merge, read_yaml
from tzoo.core.shipped import shipped_configs
from tzoo.training.config import read_run

RUN = {"model": "decoder", "task": "causal_lm", "data": "python_docs"}
SHIPPED = {name: path for name, path in shipped_configs().items() if path.parent.name == "runs"}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    return Draft202012Validator(schema)


def test_it_is_a_valid_schema(validator):
    Draft202012Validator.check_schema(validator.schema)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_runs_fit_as_written_and_as_resolved(validator, name):
    validator.validate(read_yaml(SHIPPED[name]))
    validator.validate(read_run(name).dump())


@pytest.mark.parametrize(
    "change",
    [
        {"model.attention": ["dense", {"type": "lsh", "hashes": 2}]},
        {"model": {"type": "gpt2", "feedforward": {"hidden": 8}}},
        {"model": {"type": "llama_tiny", "feedforward": {"hidden": 8}}},
        {"model.feedforward": {"type": "moe", "expert": {"type": "gated", "hidden": 8}}},
        {"model": {"type": "seq2seq", "encoder": {"depth": 1}}, "task": "span_corruption"},
        {"data": {"type": "text", "train": ["a.txt", "b.txt"], "val": 0.1}},
        {"model": "seq2seq", "task": "seq2seq", "data": {"type": "parallel", "train": ["a", "b"]}},
        {"train": {"precision": 32, "lora": True, "loggers": "tensorboard", "freeze": "head"}},
        {"train": {"optimizer": {"lr": 0.1}, "callbacks": {"type": "Timer", "duration": 1}}},
    ],
)
def test_it_takes_what_a_run_file_takes(validator, change):
    read_run(merge(RUN, change))
    validator.validate(merge(RUN, change))


def test_it_takes_a_trained_model(validator):
    validator.validate(RUN | {"model": {"from": "runs/a", "dropout": 0.1}})


@pytest.mark.parametrize(
    "change",
    [
        {"model": "decodr"},
        {"model.dimm": 8},
        {"model.attention": {"type": "sliding_window", "window": 0}},
        {"model.attention": ["dense", {"type": "dense", "window": 8}]},
        {"model": {"type": "gpt2", "patch_size": 8}},
        {"model": {"type": "seq2seq", "encoder": {"dept": 1}}, "task": "span_corruption"},
        {"data": {"type": "text", "trian": "a.txt"}},
        {"train.optimizer": {"lr": "fast"}},
        {"train.step": 5},
    ],
)
def test_it_refuses_what_a_run_file_refuses(validator, change):
    with pytest.raises(tzoo.TzooError):
        read_run(merge(RUN, change))
    assert not validator.is_valid(merge(RUN, change))


def test_it_knows_the_names_of_a_user(validator, tmp_path):
    (tmp_path / "mine.yaml").write_text("model:\n  mine: {options: {type: gpt2, depth: 1}}")
    tzoo.add_registry(tmp_path / "mine.yaml")
    assert Draft202012Validator(run_schema()).is_valid(RUN | {"model": "mine"})
    assert not validator.is_valid(RUN | {"model": "mine"})
