"""First values follow from the seed, a weight's name and its role."""

import pytest
import torch
from torch import nn

import tzoo
from tzoo.blocks.initialization import Normal
from tzoo.blocks.initialization.authored import with_authors_marked
from tzoo.blocks.roles import roles


def weights(family="decoder", seed=0, **options):
    torch.manual_seed(seed)
    return tzoo.build(family, **{"vocab_size": 9, "dim": 16, "depth": 2} | options).state_dict()


def test_the_depth_of_each_side_scales_its_branches():
    sides = {"encoder": {"depth": 12}, "decoder": {"depth": 12}}
    torch.testing.assert_close(weights("seq2seq", depth=12), weights("seq2seq", **sides))
    uneven = weights("seq2seq", dim=64, encoder={"depth": 8})
    for side, branches in (("encoder", 16), ("decoder", 4)):
        found = uneven[f"{side}.blocks.0.feedforward.down.weight"].std()
        assert found.item() == pytest.approx(0.02 / branches**0.5, rel=0.05)


@pytest.mark.parametrize(
    "change",
    [{"attention": "lsh"}, {"position": "learned"}, {"feedforward": "moe"}, {"qk_norm": True}],
    ids=str,
)
def test_variants_share_the_weights_that_they_have_in_common(change):
    plain, variant = weights(), weights(**change)
    common = [name for name, it in plain.items() if variant.get(name, it[:0]).shape == it.shape]
    assert len(common) > 10 and all(plain[name].equal(variant[name]) for name in common)


def test_other_seeds_layers_and_builds_get_other_values():
    name = "stack.blocks.{}.attention.qkv.weight".format
    first = weights()
    again = tzoo.build("decoder", vocab_size=9, dim=16, depth=2).state_dict()
    for other in (weights(seed=1)[name(0)], first[name(1)], again[name(0)]):
        assert not first[name(0)].equal(other)


def test_every_parameter_has_a_role():
    found = roles(tzoo.build("vit", image_size=8, dim=8, depth=1, num_classes=2))
    assert {name: role for name, role in found.items() if role != "other"} == {
        "stem.projection.weight": "embedding",
        "cls.weight": "embedding",
        "stack.position.table.weight": "embedding",
        "stack.blocks.0.attention.output.weight": "hidden",
        "stack.blocks.0.attention.qkv.weight": "hidden",
        "stack.blocks.0.feedforward.up.weight": "hidden",
        "stack.blocks.0.feedforward.down.weight": "hidden",
        "head.output.weight": "output",
    }


def test_a_plain_linear_map_is_filled_unless_its_author_says_otherwise():
    def make():
        names = "plain", "own", "zero", "gate"
        model = nn.ModuleDict({name: nn.Linear(64, 64) for name in names})
        model.roles = {"own.*": "other"}
        model.zero.weight.data.zero_()
        nn.init.uniform_(model.gate.bias, 2, 3)
        return model

    model = with_authors_marked(make)
    own = model.own.weight.clone()
    Normal(std=1).apply(model, {})
    assert model.plain.weight.std().item() == pytest.approx(1, rel=0.05)
    assert not model.plain.bias.any() and not model.zero.weight.any()
    assert model.own.weight.equal(own) and model.gate.bias.min() >= 2
