"""Layer-wise rate decay."""

import pytest
import torch

import tzoo
from tzoo import TzooError
from tzoo.core.options import choose

SIZES = {"dim": 8, "depth": 2, "heads": 2}
VIT = {"type": "vit", **SIZES, "image_size": 8, "patch_size": 4}
TEXT = {**SIZES, "vocab_size": 11, "position": "learned"}


def rates(model, optimizer):
    groups = choose("optimizer", optimizer).build(model).param_groups
    found = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    assert groups[0]["lr"] == max(found.values())  # which is the rate that is logged
    return {name: found[parameter] for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
@pytest.mark.parametrize(
    ("options", "below"),
    [
        (
            VIT | {"num_classes": 3, "registers": 1},
            {"head": 0, "stack.norm": 0, "stack.blocks.1": 1, "stack.blocks.0": 2, "": 3},
        ),
        (
            VIT | {"head": "pixels"},
            {"head": 0, "stack.norm": 0, "stack.blocks.1": 1, "stack.blocks.0": 2, "": 3},
        ),
        (
            {"type": "decoder", **TEXT, "layer_groups": 1},
            {"head": 0, "stack.norm": 0, "stack.blocks.0": 1, "": 2},
        ),
        (
            {"type": "seq2seq", **TEXT},
            {"head": 0, "decoder.norm": 0, "decoder.blocks.1": 1, "decoder.blocks.0": 2}
            | {"decoder.position": 3, "encoder.norm": 2, "encoder.blocks.1": 3}
            | {"encoder.blocks.0": 4, "": 5},
        ),
        (
            {"type": "dual_encoder", **SIZES, "image_size": 8, "vocab_size": 11},
            {"log_scale": 0, "image.head": 0, "text.head": 0}
            | {f"{tower}.stack.norm": 0 for tower in ("image", "text")}
            | {f"{tower}.stack.blocks.{n}": 2 - n for tower in ("image", "text") for n in (0, 1)}
            | {"": 3},
        ),
    ],
    ids=["vit", "pixels", "shared", "seq2seq", "dual_encoder"],
)
def test_each_layer_down_multiplies_the_rate(options, below, optimizer):
    model = tzoo.build(options)
    plain, decayed = (rates(model, {"type": optimizer, "layer_decay": it}) for it in (1, 0.5))
    for name, rate in decayed.items():
        layers = next(n for start, n in below.items() if name.startswith(start))
        assert rate == plain[name] * 0.5**layers, name


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_update_shrinks_as_its_rate_does(optimizer):
    def first_update(decay):
        torch.manual_seed(0)
        model = tzoo.build(VIT | {"num_classes": 3}).double()
        before = {name: it.clone() for name, it in model.state_dict().items()}
        options = {"type": optimizer, "weight_decay": 0.1, "layer_decay": decay}
        step = choose("optimizer", options).build(model).step
        model(torch.randn(2, 3, 8, 8).double()).square().sum().backward()
        step()
        return {name: it - before[name] for name, it in model.state_dict().items()}

    plain, decayed = first_update(1), first_update(0.5)
    for layer, share in enumerate([0.25, 0.5]):
        name = f"stack.blocks.{layer}.feedforward.up.weight"
        assert plain[name].abs().max() > 1e-4
        torch.testing.assert_close(decayed[name], share * plain[name])


def test_muon_has_one_layer_decay():
    with pytest.raises(TzooError, match=r"adamw\.layer_decay: Muon's own"):
        choose("optimizer", {"type": "muon", "adamw": {"layer_decay": 0.5}})
