import pytest
import torch

import tzoo
from tzoo.analysis.cost import tracing
from tzoo.analysis.cost.describe import describe
from tzoo.core import registry
from tzoo.training.any_config import read_config

SMALL = {"dim": 16, "depth": 4, "heads": 2}
MODELS = [
    {"type": "decoder", "vocab_size": 50, "feedforward": "gated", "kv_heads": 1},
    {"type": "decoder", "vocab_size": 50, "feedforward": ["mlp", "moe"], "attention": "linear"},
    {"type": "encoder", "vocab_size": 50, "layer_groups": 1, "embedding_dim": 8},
    {"type": "encoder", "vocab_size": 50, "num_classes": 3, "attention": "lsh"},
    {"type": "seq2seq", "vocab_size": 50, "target_vocab_size": 60, "position": "relative"},
    {"type": "vit", "image_size": 8, "num_classes": 3, "stem": "conv"},
]


def rows(model, length=None):
    layers = describe(read_config(model, {}), length).layers
    return [layer for _, layer in layers.lines()]


@pytest.mark.parametrize("options", MODELS)
def test_the_tree_has_the_shape_and_size_of_the_real_model(options):
    found = describe(read_config(options, SMALL), None if options["type"] == "vit" else 12)
    model = tzoo.build(options, **SMALL)
    inputs = {
        name: torch.zeros(shape, dtype=torch.long if name.endswith("ids") else torch.float)
        for name, shape in found.inputs.items()
    }
    assert found.layers.shape == list(model(**inputs).shape)
    size = sum(parameter.numel() for parameter in model.parameters())
    assert found.figures["parameters"] == size == sum(c.parameters for c in found.layers.children)


def test_layers_that_are_alike_are_drawn_once_in_the_order_that_they_run():
    windows = [{"type": "sliding_window", "window": size} for size in (2, 2, 4)]
    model = SMALL | {"type": "decoder", "vocab_size": 9, "attention": [*windows, "dense"]}
    blocks = [layer for layer in rows(model, 12) if layer.type == "standard"]
    assert [block.name for block in blocks] == ["0, 1 (each)", "2", "3"]
    assert [layer.name for layer in blocks[0].children][:2] == ["attention_norm", "attention"]
    assert blocks[2].children[1].type == "dense"
    assert blocks[2].children[1].children[0].shape == [1, 12, 48]
    post = rows(SMALL | {"type": "decoder", "vocab_size": 9, "norm_position": "post"}, 12)
    [block] = [layer for layer in post if layer.type == "standard"]
    assert (block.name, block.children[0].name) == ("0-3 (each)", "attention")


def test_a_model_far_too_big_to_train_here_is_described():
    assert rows({"type": "gpt2", "depth": 400}, 8)[0].parameters == 39_385_344 + 400 * 7_087_872


def test_sizes_that_data_would_give_are_assumed_and_named():
    assert describe(read_config("vit", SMALL)).assumed == {"image_size": 32}
    assert describe(read_config("encoder", SMALL), 4).assumed == {"vocab_size": 8192}
    assert not describe(read_config("encoder", SMALL | {"vocab_size": 9}), 4).assumed


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.entries("model"))
def test_every_preset_can_be_described(name):
    assert describe(read_config(name, {})).figures["flops_per_token"] > 0


@pytest.mark.parametrize(
    ("attention", "seen"), [("dense", 500_000.5), ({"type": "sliding_window", "window": 64}, 64)]
)
def test_a_million_tokens_are_described_in_little_memory(attention, seen):
    model = {"type": "decoder", "vocab_size": 50_000, "attention": attention}
    with torch.profiler.profile(profile_memory=True) as profile:
        found = describe(read_config(model, {}), 10**6)
    assert max(event.cpu_memory_usage for event in profile.events()) < 10**8
    forward = 4 * (24 * 256**2 + 4 * 256 * seen) + 2 * 256 * 50_000
    assert found.figures["flops_per_token"] == pytest.approx(3 * forward, rel=1e-3)
    assert found.layers.shape == [1, 10**6, 50_000]


@pytest.mark.parametrize(("limit", "value"), [("LONG", 100), ("_MANY_VALUES", 10_000)])
def test_activations_that_take_no_room_are_counted_as_real_ones(monkeypatch, limit, value):
    model = read_config({"type": "encoder", "vocab_size": 9, "feedforward": ["mlp", "moe"]}, SMALL)
    real = describe(model, 300).figures
    monkeypatch.setattr(tracing, limit, value)
    assert describe(model, 300).figures == pytest.approx(real, rel=0.03)


def test_a_recurrence_over_a_million_tokens_is_counted_without_its_loop():
    tzoo.register("attention", "gru", torch.nn.GRU)
    model = read_config({"type": "encoder", "vocab_size": 9, "attention": "gru"}, SMALL)
    flops = describe(model, 10**6).figures["flops_per_token"]
    assert flops == pytest.approx(3 * 4 * (12 + 16) * 16**2)


def test_a_length_past_the_limit_is_refused():
    with pytest.raises(tzoo.TzooError, match="expected 1 to 4,194,304"):
        describe(read_config("decoder", {}), 10**20)
