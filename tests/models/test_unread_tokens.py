"""Work on tokens that no output depends on is left out. Nothing else may change."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tzoo
from tzoo.blocks import skipping
from tzoo.blocks.feedforward import mlp
from tzoo.blocks.feedforward.mlp import MlpModule
from tzoo.blocks.heads import ClassReadout
from tzoo.core import registry

IDS = torch.arange(48).view(3, 16) % 11
MASK = torch.arange(16) < torch.tensor([[16], [5], [9]])
SCORED = IDS.where(MASK & (IDS % 3 == 0), -100)
HEADS = [{"type": "classifier", "pooling": "mean"}, "classifier", "lm"]
TEXT_PATTERNS = sorted(registry.entries("attention").keys() - {"neighbourhood", "shifted_window"})
# Small enough that each pattern hides keys in rows of 16 tokens.
SIZES = {
    "sliding_window": {"window": 3},
    "longformer": {"window": 2, "dilation": 2, "global_projections": True},
    "bigbird": {"block_size": 2, "global_blocks": 1, "random_blocks": 1},
    "lsh": {"buckets": 4, "window": 2},
    "prefix": {"length": 4},
    "segment_memory": {"segment": 3, "memory": 2},
    "top_k": {"k": 3},
}


def build(family="encoder", **options):
    sizes = {"dim": 16, "depth": 2, "heads": 2, "vocab_size": 11, "init": "xavier"}
    return tzoo.build({"type": family, **sizes, **options}).double()


def skip_everything(monkeypatch):
    monkeypatch.setattr(skipping, "_WORTH_SKIPPING", 1)
    monkeypatch.setattr(skipping, "_COPY_COST", 0)


def outcome(model, call):
    with FlopCounterMode(display=False) as counter:
        value = call()
    gradients = torch.autograd.grad(value.sin().sum(), [*model.parameters()], allow_unused=True)
    return (value, gradients), counter.get_total_flops()


def assert_same_for_less(model, call, monkeypatch):
    expected, whole = outcome(model, call)
    skip_everything(monkeypatch)
    found, spared = outcome(model, call)
    torch.testing.assert_close(found, expected)
    assert spared < whole


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("head", HEADS, ids=str)
@pytest.mark.parametrize("family", ["encoder", "decoder"])
def test_every_head_gets_the_same_result(family, head, side, monkeypatch):
    model = build(family, head=head, num_classes=None if head == "lm" else 3)
    ids, mask, scored = (x.flip(1) if side == "left" else x for x in (IDS, MASK, SCORED))
    targets = scored if head == "lm" else None
    assert_same_for_less(model, lambda: model(ids, mask, targets=targets), monkeypatch)


@pytest.mark.parametrize("attention", TEXT_PATTERNS)
def test_every_mixer_gets_the_same_result(attention, monkeypatch):
    causal = attention in ("prefix", "segment_memory")
    sized = {"type": attention, **SIZES.get(attention, {})}
    model = build("decoder" if causal else "encoder", head="lm", attention=sized)
    if model.options.attention[0].attention_mask:
        with tzoo.record(model, "0.attention.weights") as values:
            model(IDS)
        seen = values["stack.0.attention.weights"] != 0
        dense = torch.ones_like(seen).tril() if causal else torch.ones_like(seen)
        assert seen.equal(dense) == (attention == "dense")
    assert_same_for_less(model, lambda: model(IDS, MASK, targets=SCORED), monkeypatch)


def test_a_vit_gets_the_same_result(monkeypatch):
    options = {"dim": 16, "depth": 2, "image_size": 8, "num_classes": 3, "layer_groups": 1}
    model, pixels = tzoo.build({"type": "vit", **options}), torch.randn(2, 3, 8, 8)
    assert_same_for_less(model, lambda: model(pixels), monkeypatch)


def test_a_target_on_padding_is_still_scored(monkeypatch):
    model = build(head="lm")
    expected = model(IDS, MASK, targets=IDS)
    skip_everything(monkeypatch)
    torch.testing.assert_close(model(IDS, MASK, targets=IDS), expected)


@pytest.mark.parametrize("place", ["blocks.1", "blocks.1.feedforward.up", "norm"])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_sees_every_token(register, place, monkeypatch):
    model, seen = build(num_classes=3), []
    module = model.stack.get_submodule(place)
    getattr(module, register)(lambda _, inputs, *output: seen.append((inputs[0], output)))
    model(IDS, MASK)
    skip_everything(monkeypatch)
    model(IDS, MASK)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("tokenwise", [False, True])
def test_a_users_feedforward_gets_every_token_unless_it_treats_each_alone(tokenwise, monkeypatch):
    class Mixing(MlpModule):
        def forward(self, x, context):
            return super().forward(x + x.roll(1, 1), context)

    class Alone(MlpModule):
        tokenwise = True

    monkeypatch.setattr(mlp, "MlpModule", Alone if tokenwise else Mixing)
    model = build(num_classes=3)
    expected, whole = outcome(model, lambda: model(IDS))
    skip_everything(monkeypatch)
    found, spent = outcome(model, lambda: model(IDS))
    torch.testing.assert_close(found, expected)
    assert (spent < whole) == tokenwise


def test_a_head_with_its_own_pooling_gets_every_token(monkeypatch):
    class Largest(ClassReadout):
        def pool(self, hidden, tokens):
            return hidden.amax(1)

    model = build(num_classes=3)
    model.head.__class__ = Largest
    expected = model(IDS)
    skip_everything(monkeypatch)
    torch.testing.assert_close(model(IDS), expected)
