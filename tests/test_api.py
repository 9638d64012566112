import pytest
import torch

import tzoo
from tzoo import TzooError

OPTIONS = {"vocab_size": 20, "dim": 16, "depth": 1, "heads": 2}
MODEL = "{type: decoder, vocab_size: 20, dim: 16, depth: 3, heads: 2}"


@pytest.mark.parametrize("text", [MODEL, f"model: {MODEL}"])
def test_build_takes_a_name_a_mapping_or_a_file(tmp_path, text):
    file = tmp_path / "model.yaml"
    file.write_text(text)
    expected = tzoo.build("decoder", **OPTIONS).options
    assert tzoo.build({"type": "decoder", **OPTIONS}).options == expected
    assert tzoo.build(file, depth=1).options == tzoo.build(str(file), depth=1).options == expected


def test_options_change_a_preset():
    options = tzoo.build("gpt2", **OPTIONS, **{"feedforward.hidden": 8}).options
    assert (options.dim, options.feedforward[0].hidden, options.length_limit) == (16, 8, 1024)


def test_a_run_is_built_with_the_sizes_and_tokenizer_of_its_data():
    run = {"model": "decoder", "task": "causal_lm", "data": {"type": "copy", "symbols": 7}}
    model = tzoo.build(run, dim=16, depth=1)
    assert (model.options.dim, model.options.vocab_size) == (16, model.tokenizer.vocab_size)


def test_build_starts_from_a_saved_model(tmp_path):
    model, ids = tzoo.build("decoder", **OPTIONS), torch.arange(5)[None]
    tzoo.save(model, tmp_path / "saved")
    again = tzoo.build({"from": tmp_path / "saved"})
    assert again.training
    torch.testing.assert_close(again(ids), model(ids))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("decodr", {}, "Did you mean 'decoder'"),
        ("decoder", {"dims": 8}, "no option named 'dims'. Did you mean 'dim'"),
        ("decoder", {}, "vocab_size"),
        ("quickstart", {}, "this is an experiment"),
        ({"dim": 8}, {}, "a mapping with 'type'"),
        (3, {}, "expected a name, a path or a mapping"),
    ],
)
def test_build_names_what_is_wrong(source, options, message):
    with pytest.raises(TzooError, match=message):
        tzoo.build(source, **options)


def test_a_fault_in_a_file_is_placed(tmp_path):
    (tmp_path / "model.yaml").write_text("type: decoder\nattention: sliding_windw\n")
    with pytest.raises(TzooError, match=r"model\.yaml:2: attention: .* 'sliding_window'"):
        tzoo.build(tmp_path / "model.yaml")


def test_a_compiled_model_is_taken_wherever_a_model_is(tmp_path):
    sizes = {"dim": 16, "depth": 1, "heads": 2}
    run = {"model": {"type": "encoder", **sizes}, "task": "classification", "data": "nested"}
    model = tzoo.build(run).eval()

    def no_tracing(graph, inputs):
        raise AssertionError("each new length would be traced")

    compiled, text = torch.compile(model, backend=no_tracing), "[MAX 2 4 ]"
    assert tzoo.predict(compiled, text) == tzoo.predict(model, text)
    assert tzoo.inspect(compiled, text).heads == tzoo.inspect(model, text).heads
    assert tzoo.quantize(compiled).options.quantization
    tzoo.save(compiled, tmp_path / "saved")
    assert tzoo.load(tmp_path / "saved").options == model.options

    decoder, ids = tzoo.build("decoder", position="learned", **OPTIONS), torch.arange(5)[None]
    compiled = torch.compile(decoder, backend=no_tracing)
    assert tzoo.generate(compiled, ids).equal(tzoo.generate(decoder, ids))
    assert (tzoo.export(compiled, tmp_path / "exported") / "config.json").exists()


@pytest.mark.parametrize("name", ["save", "export", "generate", "predict", "inspect"])
def test_what_is_no_model_is_named(name, tmp_path):
    with pytest.raises(TzooError, match="not a Linear"):
        getattr(tzoo, name)(torch.nn.Linear(1, 1), tmp_path / "out")


def test_a_tilde_is_the_home_folder_for_a_run_as_it_is_for_a_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    data = {"type": "copy", "length": 8, "val": 4}
    run = {"model": "decoder", "task": "causal_lm", "data": data, "train": {"steps": 0}}
    result = tzoo.train(run, "~/run", {"model.dim": 16, "model.depth": 1})
    assert tzoo.load("~/run").options == result.model.options
    assert tzoo.evaluate("~/run")["val/loss"] == pytest.approx(result.metrics["val/loss"])
    (tmp_path / "home" / "registry.yaml").write_text("model: {mine: {options: {type: decoder}}}")
    tzoo.add_registry("~/registry.yaml")
    assert tzoo.build("mine", **OPTIONS)
    assert not (tmp_path / "~").exists()
