"""Starting from a trained model, and evaluating one."""

import math

import pytest
import torch
import torch.nn.functional as F

import tzoo
from tests.training.runs import After, scores, tiny, train, weights
from tzoo.core.documents import to_yaml
from tzoo.core.errors import TzooError
from tzoo.training.config import read_run
from tzoo.training.setup import prepare


@pytest.fixture(scope="module")
def pretrained(data, tmp_path_factory):
    return train(tiny(data, "masked_lm"), tmp_path_factory.mktemp("pretrained"))


def tuning(data, source, task="classification", model=(), **changes):
    document = tiny(data, task, **changes).dump() | {"model": {"from": str(source), **dict(model)}}
    del document["data"]["tokenizer"]
    return read_run(document)


def changed(result, pretrained):
    before, after = weights(pretrained.folder), weights(result.folder)
    return {name for name in before.keys() & after.keys() if not before[name].equal(after[name])}


def in_blocks(model, blocks):
    inside = {parameter for block in blocks for parameter in block.parameters()}
    return {name for name, parameter in model.named_parameters() if parameter in inside}


@pytest.mark.parametrize("part", ["", "model"])
def test_tuning_starts_from_the_trained_body_with_a_seeded_new_head(part, data, pretrained):
    first, again, other = (
        prepare(tuning(data, pretrained.folder / part, seed=seed)).build_model().state_dict()
        for seed in (0, 0, 1)
    )
    for name in in_blocks(pretrained.model, pretrained.model.blocks()):
        assert first[name].equal(weights(pretrained.folder)[name])
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    differing = [name for name in first if not first[name].equal(other[name])]
    assert differing and all(name.startswith("head") for name in differing)


def test_a_source_is_relative_to_the_run_file_whose_lines_errors_name(data, pretrained):
    file = pretrained.folder.parent / "tune.yaml"
    document = tuning(data, pretrained.folder).dump() | {"model": {"from": pretrained.folder.name}}
    file.write_text(to_yaml(document))
    assert read_run(file).model.source == str(pretrained.folder.resolve())
    file.write_text(file.read_text().replace("model:\n", "model:\n  atention: dense\n"))
    with pytest.raises(TzooError, match=r"tune\.yaml:3: .*Did you mean 'attention'"):
        prepare(read_run(file))


def test_an_override_gives_a_run_file_its_starting_point(data, pretrained):
    setup = prepare(tiny(data, "classification", model__from=str(pretrained.folder)))
    assert setup.data.tokenizer.fingerprint == pretrained.model.tokenizer.fingerprint
    with pytest.raises(TzooError, match=r"is of type encoder\. Remove 'decoder'"):
        prepare(tiny(data, model__from=str(pretrained.folder)))


def test_a_source_of_the_wrong_family_is_refused(data, pretrained):
    with pytest.raises(TzooError, match="causal_lm trains a model of type decoder, not encoder"):
        prepare(tuning(data, pretrained.folder, "causal_lm"))


def test_frozen_layers_stay_and_the_others_move(data, pretrained, tmp_path):
    result = train(tuning(data, pretrained.folder, freeze=1), tmp_path / "a")
    moved, (low, high) = changed(result, pretrained), result.model.blocks()
    assert not moved & in_blocks(result.model, [low])
    assert not any("embedding" in name for name in moved)
    assert in_blocks(result.model, [high]) <= moved
    moved = changed(
        train(tuning(data, pretrained.folder, freeze="bias"), tmp_path / "b"), pretrained
    )
    assert moved and not any(name.endswith("bias") for name in moved)


def test_lora_is_merged_as_a_low_rank_change_of_the_blocks(data, pretrained, tmp_path):
    ids, outputs = torch.randint(5, 15, (2, 6)), []

    def probe(learner):
        outputs.append(learner.model.eval()(ids).detach())

    run = tuning(data, pretrained.folder, lora={"rank": 2}, optimizer__lr=0.01)
    result = train(run, tmp_path, After(8, probe))
    before, after = weights(pretrained.folder), weights(tmp_path)
    blocks = in_blocks(result.model, result.model.blocks())
    moved = {name for name in changed(result, pretrained) if not name.startswith("head")}
    assert moved == {name for name in blocks if before[name].ndim == 2}
    assert {int(torch.linalg.matrix_rank(after[n] - before[n], atol=1e-5)) for n in moved} == {2}
    torch.testing.assert_close(result.model(ids), outputs[0])
    assert tzoo.evaluate(tmp_path) == pytest.approx(scores(result.metrics), rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"freeze": ["atention"]}, "train.freeze: 'atention' matches nothing.*attention"),
        ({"freeze": "*"}, "leaves nothing to train"),
        ({"freeze": 3}, "has 2 layers"),
        ({"lora": {"targets": ["q_proj"]}}, "train.lora.targets: 'q_proj' matches nothing"),
    ],
)
def test_patterns_that_miss_are_refused(changes, message, data, tmp_path):
    with pytest.raises(TzooError, match=message):
        train(tiny(data, **changes), tmp_path)


def test_a_classifier_keeps_its_labels_if_they_cover_the_data(data, tmp_path):
    source = train(tiny(data, "classification", steps=1), tmp_path / "a").folder
    renamed = {"data__label_names": {"no": "x", "yes": "y"}}
    merged = {"data__label_names": {"no": "yes"}, "steps": 0}
    assert prepare(tuning(data, source, **renamed)).data.labels == ("x", "y")
    assert prepare(tuning(data, source, **merged)).data.labels == ("no", "yes")


def test_evaluation_on_other_data_and_with_other_blocks(data, pretrained):
    own = scores(pretrained.metrics)
    assert tzoo.evaluate(pretrained.folder) == pytest.approx(own)
    swapped = tzoo.evaluate(pretrained.folder, {"data.val": str(data / "test.txt")})
    assert swapped["val/loss"] == pytest.approx(own["test/loss"])
    window = {"model.attention": {"type": "sliding_window", "window": 2}}
    assert tzoo.evaluate(pretrained.folder, window)["val/loss"] != own["val/loss"]
    lines = {"data.documents": "lines", "data.length": 18, "data.test": str(data / "test.txt")}
    assert tzoo.evaluate(pretrained.folder / "model", lines)["test/loss"] == pytest.approx(
        own["test/loss"]
    )
    with pytest.raises(TzooError, match="name the data to evaluate on"):
        tzoo.evaluate(pretrained.folder / "model")


def test_a_hugging_face_model_scores_as_in_transformers_and_fine_tunes(data, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    text = (data / "test.txt").read_text()
    vocabulary = {word: index for index, word in enumerate(["<e>", *sorted({*text.split()})])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<e>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=16, bos_token_id=0, eos_token_id=0, **sizes)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    theirs.save_pretrained(tmp_path / "gpt2")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<e>")
    tokenizer.save_pretrained(tmp_path / "gpt2")
    ids = torch.tensor(backend.encode(text).ids)
    expected = F.cross_entropy(theirs(ids[None, :-1]).logits[0], ids[1:]).item()

    source = f"hf:{tmp_path / 'gpt2'}"
    found = tzoo.evaluate(source, {"data.test": str(data / "test.txt")})
    assert found["test/loss"] == pytest.approx(expected, rel=1e-5)
    assert found["test/perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)
    run = tuning(data, source, "causal_lm", steps=20, optimizer__lr=0.01, data__documents=None)
    assert train(run, tmp_path / "tuned").metrics["test/loss"] < expected


def test_a_model_with_lora_attached_is_saved_and_exported_merged(data, tmp_path):
    run = tiny(data, lora=True).dump() | {"model": {"type": "gpt2", "dim": 12, "heads": 2}}
    model, ids = tzoo.build(run, depth=1).eval(), torch.tensor([[5, 6, 7]])
    without = model(ids)
    for name, weight in model.named_parameters():
        if name.endswith("lora.b"):
            weight.data.normal_()
    expected = model(ids)
    assert not torch.allclose(expected, without, atol=1e-2)
    tzoo.save(model, tmp_path / "saved")
    tzoo.export(model, tmp_path / "exported")
    for each in (model, tzoo.load(tmp_path / "saved"), tzoo.load(f"hf:{tmp_path}/exported")):
        torch.testing.assert_close(each(ids), expected)
    with pytest.raises(TzooError, match="LoRA attached"):
        tzoo.quantize(model)


def test_a_model_keeps_the_length_that_it_was_trained_at(data, tmp_path):
    run = tiny(data, data__documents=None, model__position="rotary", steps=2)
    result = train(run, tmp_path / "run")
    found = tzoo.evaluate(result.folder / "model", {"data.test": str(data / "test.txt")})
    assert found["test/loss"] == pytest.approx(result.metrics["test/loss"])
    tzoo.save(tzoo.quantize(result.model), tmp_path / "small")
    assert tzoo.load(tmp_path / "small").trained_length == 18
    assert tzoo.build(tiny(data, data__length=None).dump()).trained_length == 256


@pytest.mark.parametrize(("task", "suffix"), [("classification", "jsonl"), ("causal_lm", "txt")])
def test_training_rows_are_never_scored_as_held_out(task, suffix, data, tmp_path):
    own, copy = tmp_path / f"own.{suffix}", tmp_path / f"copy.{suffix}"
    rows, other = (data / f"train.{suffix}").read_text(), data / f"val.{suffix}"
    own.write_text(rows)
    copy.write_text(rows)
    run = tiny(data, task, data__train=str(own), data__val=0.2, data__test=None, steps=1)
    result = train(run, tmp_path / "run")

    def refused(source, overrides):
        with pytest.raises(TzooError, match="has been trained on"):
            tzoo.evaluate(source, overrides)

    moved = tzoo.evaluate(result.folder, {"data.train": str(copy)})
    assert moved == pytest.approx(scores(result.metrics))
    refused(result.folder, {"data.test": 0.3})
    refused(result.folder / "model", {"data.train": str(copy), "data.val": 0.5})
    assert "val/loss" in tzoo.evaluate(result.folder, {"data.train": str(other), "data.val": 0.3})
    own.write_text(other.read_text() + rows)
    assert "val/loss" in tzoo.evaluate(result.folder)  # drawn from the rows that are new
    assert "test/loss" in tzoo.evaluate(result.folder, {"data.val": 0, "data.test": str(other)})


def test_regression_learns_targets_far_from_zero_and_keeps_their_units(tmp_path):
    years = {"a": 2000, "b": 2010, "c": 2020}
    file = tmp_path / "years.csv"
    file.write_text("text,label\n" + "".join(f"{k},{v}\n" for k, v in years.items()) * 20)
    (copy := tmp_path / "copy.csv").write_text(file.read_text())
    run = {
        "model": {
            "type": "bert_base",
            "head": {"type": "classifier", "transform": "tanh"},
            "feedforward": {"type": "mlp", "hidden": 32},
            "dim": 16,
            "depth": 1,
            "heads": 2,
            "dropout": 0,
            "init": "xavier",
        },
        "task": "regression",
        "data": {"type": "table", "train": str(file), "val": str(copy), "tokenizer": "char"},
        "train": {"steps": 100, "batch_size": 18, "optimizer": {"lr": 0.005}, "precision": "32"},
    }
    result = tzoo.train(run, tmp_path / "run", progress=False)
    assert result.metrics["val/rmse"] < 1.5
    tzoo.export(result.model, tmp_path / "exported")
    for source in (result.folder, f"hf:{tmp_path}/exported"):
        found = [each["value"] for each in tzoo.predict(source, list(years))]
        assert found == pytest.approx(list(years.values()), abs=2)
        assert tzoo.evaluate(source, {"data.test": str(file)})["test/rmse"] < 1.5
        data = {"type": "table", "train": str(file), "val": 0}
        start = tzoo.build(run | {"model": {"from": str(source)}, "data": data})
        assert tzoo.predict(start, "a")[0]["value"] == pytest.approx(found[0], abs=0.01)
    head = {"type": "classifier", "bias": False}
    unbiased = tzoo.build(run | {"model": "gpt2"}, dim=16, depth=1, heads=2, head=head)
    with pytest.raises(TzooError, match="no bias to hold the mean"):
        tzoo.export(unbiased, tmp_path / "unbiased")
    narrow = tzoo.load(result.folder, dtype="bfloat16")
    assert tzoo.predict(narrow, "b")[0]["value"] == pytest.approx(found[1], abs=0.5)
    with pytest.raises(TzooError, match="would round a regression's targets"):
        tzoo.train(run, tmp_path / "narrow", {"train.precision": "bf16-true"})
