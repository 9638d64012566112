import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import tzoo
from tests.deploy.models import FAMILIES, example, registered, share, tiny
from tzoo.analysis.conformance.subjects import option_of
from tzoo.ops.int8 import Int8Weight

GENTLE = {"dim": 64, "depth": 2, "init": {"type": "normal", "std": 0.05}}
RUN = {
    "model": {"type": "decoder", "dim": 32, "depth": 1, "heads": 2},
    "task": "causal_lm",
    "data": {"type": "copy", "length": 16, "val": 16},
    "train": {"steps": 0},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_copy_is_close_to_the_model_which_stays_as_it_was(family):
    model, inputs = tiny(family, **GENTLE).train(), example(family, 3, 12)
    before = copy.deepcopy(model.state_dict())
    small = tzoo.quantize(model)
    assert 0 < share(small(**inputs), model(**inputs)) < 0.04
    assert model.training and not any(module.training for module in small.modules())
    with torch.no_grad():
        for weight in small.parameters():
            weight.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_copy_is_small_and_loads_exactly(family, tmp_path):
    model = tiny(family, dim=256, position="learned")
    small, inputs = tzoo.quantize(model), example(family, 2, 9)
    tzoo.save(model, tmp_path / "full")
    tzoo.save(small, tmp_path / "small")
    full, less = (tmp_path / name / "model.safetensors" for name in ("full", "small"))
    assert full.stat().st_size > 3.5 * less.stat().st_size
    floats = [it for it in load_file(less).values() if it.is_floating_point()]
    assert all(it.ndim == 1 or len(it) == 1 for it in floats)  # no matrix is left, nor any table
    assert torch.equal(tzoo.load(tmp_path / "small")(**inputs), small(**inputs))
    assert torch.equal(tzoo.load(tmp_path / "full", quantization="int8")(**inputs), small(**inputs))


KINDS = "attention", "projection", "modifier", "block", "position", "feedforward", "stem"
BLOCKS = [(kind, name) for kind in KINDS for name in registered(kind)]


@pytest.mark.parametrize(("kind", "name"), BLOCKS)
def test_every_block_computes_with_its_rounded_weights(kind, name, tmp_path):
    for family in ("encoder", "vit", "decoder"):
        try:
            small = tzoo.quantize(tiny(family, depth=2, **{option_of(kind): name}))
            break
        except tzoo.TzooError:
            continue
    tzoo.save(small, tmp_path / "small")
    widened, inputs = tzoo.load(tmp_path / "small", quantization=None), example(family, 2, 9)
    assert not any(isinstance(module, Int8Weight) for module in widened.modules())
    assert share(small(**inputs), widened(**inputs)) < 1e-3


def test_a_dual_encoder_is_quantized_in_both_towers(tmp_path):
    model = tzoo.build("dual_encoder", vocab_size=50, image_size=16, heads=2, **GENTLE).eval()
    inputs = example("encoder", 3, 8) | example("vit", 3, 0)
    tzoo.save(tzoo.quantize(model), tmp_path / "small")
    small = tzoo.load(tmp_path / "small")
    for tower in (small.image, small.text):
        assert isinstance(tower.head.output.weight, Int8Weight)
    assert share(small(**inputs), model(**inputs)) < 0.1


@pytest.mark.parametrize("family", ["encoder", "decoder", "seq2seq"])
def test_tied_weights_stay_one_table(family, tmp_path):
    tzoo.save(tzoo.quantize(tiny(family, layer_groups=1, depth=3)), tmp_path / "small")
    small = tzoo.load(tmp_path / "small")
    stored = load_file(tmp_path / "small/model.safetensors")
    assert [it.dtype for it in stored.values() if it.shape == (50, 16)] == [torch.int8]
    assert small.head.weights(small.output_table())[0] is small.embedding.table.weight
    assert len(list(small.blocks())) == len(small.options.stacks)


def test_the_summed_loss_is_that_of_the_logits():
    small, ids = tzoo.quantize(tiny("decoder")), torch.randint(50, (2, 9))
    expected = F.cross_entropy(small(ids).mT, ids, reduction="sum", label_smoothing=0.1)
    torch.testing.assert_close(small(ids, targets=ids, label_smoothing=0.1), expected)


def test_an_untied_output_layer_is_a_table_of_its_own():
    small = tzoo.quantize(tiny("decoder", head={"type": "lm", "tied": False}))
    assert small.head.output.weight.centres is not None
    assert small.head.output.weight is not small.embedding.table.weight


@pytest.mark.parametrize("family", ["encoder", "decoder"])
def test_an_example_does_not_depend_on_its_batch(family):
    small, inputs = tzoo.quantize(tiny(family, **GENTLE | {"depth": 6})), example(family, 5, 60)
    together, real = small(**inputs), inputs["attention_mask"].bool()
    for row, ids in enumerate(inputs["input_ids"]):
        assert share(together[row, real[row]], small(ids[real[row]][None])[0]) < 1e-4


@pytest.mark.parametrize("family", ["encoder", "decoder", "seq2seq"])
def test_linear_maps_skip_much_padding(family, tmp_path):
    tzoo.save(tzoo.quantize(tiny(family, **GENTLE | {"dim": 256})), tmp_path / "small")
    small, widened = (tzoo.load(tmp_path / "small", quantization=it) for it in ("int8", None))
    inputs, seen = example(family, 6, 90), []
    real, block = inputs["attention_mask"].bool(), next(small.blocks())
    for module in (block.attention.qkv, block.attention.output, block.feedforward):
        module.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape))
    places = real.any(1) if family == "seq2seq" else real
    assert share(small(**inputs)[places], widened(**inputs)[places]) < 1e-3
    assert seen == [(real.sum(), 256)] * 3


@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
@pytest.mark.parametrize("beams", [1, 3])
def test_it_generates_what_its_rounded_weights_do(family, beams, tmp_path):
    small, inputs = tzoo.quantize(tiny(family)), example("decoder", 3, 6)
    tzoo.save(small, tmp_path / "small")
    widened = tzoo.load(tmp_path / "small", quantization=None)
    options = {"max_new_tokens": 6, "num_beams": beams, "pad_token_id": 0}
    options |= {"decoder_start_token_id": 1} if family == "seq2seq" else {}
    ours, theirs = (tzoo.generate(model, **inputs, **options) for model in (small, widened))
    assert torch.equal(ours, theirs)


def test_blocks_can_be_swapped_and_the_type_changed_on_loading(tmp_path):
    model, ids = tiny("decoder", **GENTLE), torch.randint(50, (2, 20))
    tzoo.save(model, tmp_path / "full")
    tzoo.save(tzoo.quantize(model), tmp_path / "small")
    window = {"attention": {"type": "sliding_window", "window": 2}}
    small = tzoo.load(tmp_path / "small", **window)
    assert small.options.quantization == "int8" and small.embedding.table.weight.values.numel()
    assert share(small(ids), tzoo.load(tmp_path / "full", **window)(ids)) < 0.04
    assert share(small(ids), model(ids)) > 0.1
    narrow = tzoo.load(tmp_path / "small", dtype=torch.bfloat16)(ids)
    assert narrow.dtype == torch.bfloat16 and share(narrow.float(), model(ids)) < 0.1


@pytest.mark.slow
def test_a_compiled_copy_gives_the_same():
    small, ids = tzoo.quantize(tiny("decoder")), torch.randint(50, (2, 9))
    with torch.no_grad():
        assert share(torch.compile(small, backend="eager")(ids), small(ids)) < 1e-3


def test_the_command_writes_a_model_that_evaluates(cli, tmp_path):
    full = tzoo.train(RUN, tmp_path / "run", progress=False).metrics["val/loss"]
    sizes = cli("quantize", "run", "--out", "small", "--json").json
    assert sizes["float32_bytes"] > 3 * sizes["int8_bytes"]
    loss = tzoo.evaluate("small", {"data": RUN["data"]})["val/loss"]
    assert loss != full and loss == pytest.approx(full, rel=0.01)
    assert "int8 already" in cli("quantize", "small", "--out", "again", code=2).error
    assert "belongs to the run" in cli("quantize", "run", "--out", "run/model", code=2).error


def test_the_command_replaces_an_int8_model_and_no_float_one(cli, tmp_path):
    for name in ("a", "b"):
        tzoo.save(tiny("decoder"), name)
    before = (tmp_path / "b/model.safetensors").read_bytes()
    assert "no part of an int8 model" in cli("quantize", "a", "--out", "b", code=2).error
    assert "no part of an int8 model" in cli("quantize", "b", "--out", "b", code=2).error
    assert (tmp_path / "b/model.safetensors").read_bytes() == before
    for name in ("a", "b"):
        cli("quantize", name, "--out", "small")


def test_what_cannot_be_done_is_refused(tmp_path):
    model = tiny("decoder")
    tzoo.save(tzoo.quantize(model), tmp_path / "small")
    with pytest.raises(tzoo.TzooError, match="transformers reads no int8"):
        tzoo.export(tzoo.load(tmp_path / "small"), tmp_path / "hf")
    for start in ({"from": str(tmp_path / "small")}, RUN["model"] | {"quantization": "int8"}):
        with pytest.raises(tzoo.TzooError, match=r"model\.quantization: .* cannot be trained"):
            tzoo.train(RUN | {"model": start, "train": {"steps": 1}}, tmp_path / "run")
    with pytest.raises(tzoo.TzooError, match="not a Linear"):
        tzoo.quantize(torch.nn.Linear(2, 2))
    model.stack.blocks[0].attention.qkv.weight.data[0, 0] = torch.inf
    with pytest.raises(tzoo.TzooError, match=r"attention\.qkv\.weight: is not finite"):
        tzoo.quantize(model)


@pytest.mark.slow
def test_gpt2_keeps_its_perplexity(public_data):
    changes = {"data": {"type": "shakespeare", "val": 0.01, "length": 1024}}
    full, small = (
        tzoo.evaluate("hf:openai-community/gpt2", changes | {"model.quantization": kind})
        for kind in (None, "int8")
    )
    assert small["val/perplexity"] == pytest.approx(full["val/perplexity"], rel=0.03)
