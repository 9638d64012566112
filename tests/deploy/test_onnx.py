import json
import os
import shutil
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import onnx
import onnxruntime
import pytest
import tokenizers
import torch

import tzoo
from tests.deploy.models import FAMILIES, example, registered, share, tiny
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.data.preprocess import Preprocess
from tzoo.data.tokenizer_types import Char
from tzoo.deploy import tracing


def opened(file):
    """The file as a function from named tensors to named tensors."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, settings)

    def run(**inputs):
        found = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        names = (output.name for output in session.get_outputs())
        return dict(zip(names, map(torch.from_numpy, found), strict=True))

    run.shapes = {it.name: it.shape for it in session.get_inputs()}
    return run


def assert_agrees(model, family, file, tolerance=1e-4, more=lambda inputs: {}):
    run = opened(file)
    for batch, length in [(batch, length) for batch in (1, 7) for length in (1, 33, 300)]:
        inputs = example(family, batch, length)
        inputs |= more(inputs)
        with torch.no_grad():
            expected = model(**inputs)
        (found,) = run(**inputs).values()
        assert found.isfinite().all()  # the row that is all padding, too
        if family != "vit":
            real = inputs["attention_mask"].bool()
            real = real if family != "seq2seq" and found.ndim == 3 else real.any(1)
            found, expected = found[real], expected[real]
        assert share(found, expected) < tolerance, (batch, length)


def no_past(run, batch):
    pasts = {name: shape for name, shape in run.shapes.items() if name.startswith("past")}
    return {name: torch.zeros(batch, shape[1], 0, shape[3]) for name, shape in pasts.items()}


def next_past(outputs):
    kept = {name: it for name, it in outputs.items() if name != "logits"}
    return {name.replace("present", "past_key_values"): it for name, it in kept.items()}


def assert_decodes(model, file, tolerance=1e-4):
    """A padded prompt, single tokens, then many at once, against one call without a cache."""
    run, inputs = opened(file), example("decoder", 3, 60)
    inputs["attention_mask"][1, 40:] = 1
    ids, mask = inputs.values()
    past, logits = no_past(run, 3), []
    for start, stop in [(0, 40), (40, 41), (41, 42), (42, 60)]:
        outputs = run(input_ids=ids[:, start:stop], attention_mask=mask[:, :stop], **past)
        past = next_past(outputs)
        logits.append(outputs["logits"])
    assert share(torch.cat(logits, 1)[mask.bool()], model(**inputs)[mask.bool()]) < tolerance


def test_a_classifier_takes_types_and_global_tokens_and_carries_its_tokenizer(tmp_path):
    options = {"attention": "longformer", "position": "learned", "feedforward": "moe"}
    model = tiny("encoder", head="classifier", num_classes=2, token_types=2, **options)
    model.tokenizer, model.labels = Char().fit(lambda: ["some text"]), ("nö", "yes")
    file = tzoo.export(model, tmp_path / "a/clf.onnx", inputs=["global_attention_mask"])

    def more(inputs):
        ids = inputs["input_ids"]
        return {"token_type_ids": ids % 2, "global_attention_mask": (ids < 3).long()}

    assert_agrees(model, "encoder", file, more=more)
    assert opened(file).shapes["input_ids"] == ["batch", "sequence"]
    assert sorted(it.name for it in file.parent.iterdir()) == ["clf.onnx", "clf.tokenizer.json"]
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "a/clf.tokenizer.json"))
    assert tokenizer.encode("some").ids == model.tokenizer.encode("some")
    facts = {it.key: it.value for it in onnx.load(file).metadata_props}
    assert json.loads(facts["tzoo"])["labels"] == ["nö", "yes"]
    assert b"graphs.py" not in file.read_bytes()


def test_a_decoder_with_a_cache_continues_as_one_call_does(tmp_path):
    model = tiny("decoder", attention="bigbird", kv_heads=1, norm="rms_norm", feedforward="gated")
    assert_decodes(model, tzoo.export(model, tmp_path / "model.onnx", cache=True))


def test_an_int8_decoder_is_small_and_keeps_one_table(tmp_path):
    model = tiny("decoder", vocab_size=4000, dim=128, position="alibi", init="normal")
    file = tzoo.export(model.train().bfloat16(), tmp_path / "model.onnx", int8=True)
    assert model.training and model.embedding.table.weight.dtype == torch.bfloat16
    assert 3.5 * file.stat().st_size < 4 * sum(weight.numel() for weight in model.parameters())
    assert [node.op_type for node in onnx.load(file).graph.node].count("MatMulInteger") == 5
    assert_agrees(tzoo.quantize(model.float()), "decoder", file, 1e-3)


def test_a_seq2seq_model_with_a_cache_reads_its_source_once(tmp_path):
    model = tiny("seq2seq", position="relative", encoder={"attention": "lsh"})
    step = opened(tzoo.export(model, tmp_path / "t5.onnx", cache=True))
    inputs = example("seq2seq", 3, 20)
    target, mask = inputs.pop("decoder_input_ids"), inputs["attention_mask"]
    cross, past, logits = opened(tmp_path / "t5.encoder.onnx")(**inputs), no_past(step, 3), []
    for ids in target.split([1, 7, 1, 2], 1):
        outputs = step(decoder_input_ids=ids, attention_mask=mask, **past, **cross)
        past = next_past(outputs)
        logits.append(outputs["logits"])
    assert share(torch.cat(logits, 1), model(**inputs, decoder_input_ids=target)) < 1e-4


def test_the_command_writes_a_vit_with_its_preprocessing(cli, tmp_path):
    model = tiny("vit", attention="neighbourhood", position="rotary_2d")
    model.preprocess = Preprocess(size=16, channels=3, mean=(0.5,) * 3, std=(0.25,) * 3)
    tzoo.save(model, "saved")
    result = cli("export", "saved", "--format", "onnx", "--out", "out", "--json").json
    assert result["files"] == ["out/model.onnx", "out/preprocessor_config.json"]
    assert result["difference"] < 1e-4
    assert json.loads((tmp_path / result["files"][1]).read_text())["image_std"] == [0.25] * 3
    assert_agrees(model, "vit", "out/model.onnx")  # so the trace left no fake plan behind, either


FAULTY = """
from tzoo.blocks.patterns.base import Pattern

class ByValue(Pattern):
    def allows(self, q, k, causal):
        return (q.position - k.position).abs() <= int(k.position.max()) // 2

class ByLength(Pattern):
    def allows(self, q, k, causal):
        return (q.position - k.position).abs() <= (3 if k.position.shape[-1] > 5000 else 9)

class ByParity(Pattern):
    def allows(self, q, k, causal):
        return (q.position - k.position).abs() <= (3 if k.position.shape[-1] % 2 else 9)
"""


@pytest.mark.parametrize(
    ("name", "cause"),
    [("ByValue", ""), ("ByLength", "sizes from 2 to 5000"), ("ByParity", "length 300 it is off")],
)
def test_a_block_that_branches_is_named_and_nothing_is_written(name, cause, tmp_path):
    (tmp_path / f"faulty{name}.py").write_text(FAULTY)
    entry = {"target": f"faulty{name}:{name}", "summary": "Branches."}
    (tmp_path / "blocks.yaml").write_text(json.dumps({"attention": {"branching": entry}}))
    tzoo.add_registry(tmp_path / "blocks.yaml")
    (file := tmp_path / "out/model.onnx").parent.mkdir()
    earlier = onnx.ModelProto(metadata_props=[{"key": "tzoo", "value": '{"format": 1}'}])
    onnx.save(earlier, file)
    with pytest.raises(tzoo.TzooError, match=f"^attention 'branching' cannot be .*{cause}"):
        tzoo.export(tiny("encoder", attention="branching", position="none"), file)
    assert list(file.parent.iterdir()) == [file] and onnx.load(file) == earlier


@pytest.mark.parametrize(
    ("family", "blocks", "path", "options", "message"),
    [
        ("encoder", {}, "a.onnx", {"cache": True}, "only a model that writes text"),
        ("decoder", {"attention": "linear"}, "a.onnx", {"cache": True}, "attention 'linear'"),
        ("encoder", {"hops": 1}, "a.onnx", {}, "hops cannot be exported"),
        ("decoder", {}, "folder", {"int8": True}, "int8: only ONNX"),
        ("decoder", {}, "a.onnx", {"format": "hf"}, "'hf' is a folder"),
        ("decoder", {}, "a", {"format": "onxx"}, "Did you mean 'onnx'"),
        ("decoder", {}, "a.onnx", {"inputs": ["prefix_length"]}, "Did you mean 'prefix_lengths'"),
        ("decoder", {}, "a.onnx", {"inputs": "prefix_lengths"}, "does not read prefix_lengths"),
        ("decoder", {}, "model.onnx", {}, "tokenizer.json: exists, and is not part of an"),
        ("decoder", {}, "tokenizer.json/a.onnx", {}, "cannot write"),
    ],
)
def test_a_wrong_request_is_refused_before_any_tracing(
    family, blocks, path, options, message, tmp_path, monkeypatch
):
    monkeypatch.delattr(tracing, "trace")
    (theirs := tmp_path / "tokenizer.json").write_text("another model's")
    model = tiny(family, **blocks)
    model.tokenizer = Char().fit(lambda: ["some text"])
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.export(model, tmp_path / path, **options)
    assert list(tmp_path.iterdir()) == [theirs] and theirs.read_text() == "another model's"


@pytest.mark.slow
def test_a_text_of_any_length_goes_through_the_exported_tokenizer_as_through_predict(tmp_path):
    model = tiny("encoder", head="classifier", num_classes=2, position="learned", max_length=40)
    model.tokenizer = Char().fit(lambda: ["some text [END]"]).reframed("cls", "sep")
    model.trained_length, texts = 32, ["some text " * 80, " me [END]\n", ("some " * 9, "text " * 8)]
    earlier = os.umask(0o022)
    try:
        file = tzoo.export(model, tmp_path / "a.onnx")
    finally:
        os.umask(earlier)
    assert {it.stat().st_mode & 0o777 for it in tmp_path.iterdir()} == {0o644}
    rows = tokenizers.Tokenizer.from_file(str(tmp_path / "a.tokenizer.json")).encode_batch(texts)
    ids, mask = torch.tensor([[row.ids, row.attention_mask] for row in rows]).unbind(1)
    found = opened(file)(input_ids=ids, attention_mask=mask)["logits"].softmax(-1)[:, 0]
    expected = [each["probabilities"]["0"] for each in tzoo.predict(model, texts)]
    assert found.tolist() == pytest.approx(expected, abs=1e-5)

    beside = tmp_path / "a.tokenizer.json"
    written = beside.read_bytes()
    beside.write_text("the user's own")
    with pytest.raises(tzoo.TzooError, match=r"a\.tokenizer\.json: exists, and is not"):
        tzoo.export(model, file)
    beside.write_bytes(written)

    # The next export replaces this one, and leaves no tokenizer of another model behind.
    shutil.copy(file, tmp_path / "copy.onnx")
    model.tokenizer = None
    tzoo.export(model, tmp_path / "copy.onnx")
    assert len(list(tmp_path.iterdir())) == 3
    tzoo.export(model, file)
    assert sorted(it.name for it in tmp_path.iterdir()) == ["a.onnx", "copy.onnx"]


@pytest.mark.parametrize("name", ["a.onnx", "a.encoder.onnx"])
@pytest.mark.parametrize("content", [b"notes", onnx.ModelProto(ir_version=9).SerializeToString()])
def test_another_programs_file_is_not_replaced(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tzoo.TzooError, match=f"{name}: exists, and is not"):
        tzoo.export(tiny("seq2seq"), tmp_path / "a.onnx", cache=True)
    assert [it.read_bytes() for it in tmp_path.iterdir()] == [content]


@pytest.mark.parametrize(
    ("blocks", "named"),
    [
        ({"modifiers": ["conv"]}, "modifier 'conv'"),
        ({"modifiers": ["canon", "sinks"]}, "^modifier 'canon'"),
        ({"attention": "cacheless"}, "'cacheless'"),
        ({"attention": "gated_delta"}, "^attention 'gated_delta'"),
        ({"attention": "mamba2"}, "^attention 'mamba2'"),
    ],
)
def test_a_part_with_a_state_of_its_own_is_refused_a_cache(blocks, named, tmp_path):
    tzoo.add_registry(Path(__file__).parents[1] / "blocks/outside/registry.yaml")
    with pytest.raises(tzoo.TzooError, match=f"{named} keeps a state"):
        tzoo.export(tiny("decoder", **blocks), tmp_path / "a.onnx", cache=True)


def fitting(family, attention, turn):
    """The model with this pattern and the first position from the `turn`-th on that suits both."""
    positions = registered("position")
    for position in (positions * 2)[turn % len(positions) :]:
        with suppress(tzoo.TzooError):
            return tiny(family, attention=attention, position=position)
    pytest.skip(f"{attention} has no meaning in this family")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("attention", registered("attention"))
def test_every_pattern_agrees_at_other_shapes(attention, family, tmp_path):
    turn = registered("attention").index(attention) + 2 * FAMILIES.index(family)
    model = fitting(family, attention, turn)
    assert_agrees(model, family, tzoo.export(model, tmp_path / "model.onnx"))


@pytest.mark.slow
@pytest.mark.parametrize("position", registered("position"))
def test_every_position_agrees_at_other_shapes(position, tmp_path):
    family = "vit" if registry.entries("position")[position].load().needs_grid else "decoder"
    model = tiny(family, position=position)
    assert_agrees(model, family, tzoo.export(model, tmp_path / "model.onnx"))


def with_all_parts(family, block, but=None, **options):
    """With noise on the weights, since many of these parts start as if they were absent."""
    names = (name for name in registered("modifier") if name not in ("softcap", but))
    modifiers = [{"type": "softcap", "cap": 1}, *names]
    model = tiny(family, depth=2, block=block, modifiers=modifiers, projection="latent", **options)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("block", "family"), list(zip(registered("block"), cycle(FAMILIES))))
def test_every_block_agrees_with_all_modifiers_and_latent_attention(block, family, tmp_path):
    model = with_all_parts(family, block)
    assert_agrees(model, family, tzoo.export(model, tmp_path / "model.onnx"))


@pytest.mark.slow
def test_those_parts_and_capped_logits_continue_from_a_cache_in_int8(tmp_path):
    head = {"type": "lm", "cap": 2}
    small = tzoo.quantize(with_all_parts("decoder", "hyper_connections", but="canon", head=head))
    assert_decodes(small, tzoo.export(small, tmp_path / "model.onnx", cache=True), 2e-2)


@pytest.mark.slow
def test_an_exported_latent_cache_is_compressed(tmp_path):
    model = tiny("decoder", projection={"type": "latent", "rank": 3, "rotary_dim": 2})
    assert_decodes(model, file := tzoo.export(model, tmp_path / "model.onnx", cache=True))
    assert [it.shape[1::2] for it in no_past(opened(file), 1).values()] == [(1, 3), (1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["attention", "cls_mean"])
def test_registers_and_poolings_agree(pooling, tmp_path):
    model = tiny("vit", registers=2, head={"type": "classifier", "pooling": pooling})
    assert_agrees(model, "vit", tzoo.export(model, tmp_path / "model.onnx"))


PATTERNS = [it for it in registered("attention") if choose("attention", it).attention_mask]


@pytest.mark.slow
@pytest.mark.parametrize("attention", PATTERNS)
def test_every_pattern_continues_from_a_cache(attention, tmp_path):
    model = fitting("decoder", attention, registered("attention").index(attention))
    assert_decodes(model, tzoo.export(model, tmp_path / "model.onnx", cache=True))


@pytest.mark.slow
@pytest.mark.parametrize("stem", registered("stem"))
def test_every_stem_agrees_in_int8(stem, tmp_path):
    small = tzoo.quantize(tiny("vit", stem=stem))
    assert_agrees(small, "vit", tzoo.export(small, tmp_path / "model.onnx"), 1e-3)


@pytest.mark.slow
def test_the_prefix_and_the_targets_padding_can_be_inputs(tmp_path):
    model = tiny("seq2seq", attention="prefix")
    file = tzoo.export(
        model, tmp_path / "a.onnx", inputs=["prefix_lengths", "decoder_attention_mask"]
    )

    def more(inputs):
        ids = inputs["decoder_input_ids"]
        mask = torch.ones_like(ids)
        mask[0, 1:3] = 0
        return {"prefix_lengths": ids[:, 0], "decoder_attention_mask": mask}

    assert_agrees(model, "seq2seq", file, more=more)
