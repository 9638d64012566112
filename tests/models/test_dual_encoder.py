"""Two towers in one space."""

import math

import pytest
import torch

import tzoo
from tzoo.analysis.cost.describe import describe
from tzoo.training.any_config import read_config

SMALL = {"dim": 16, "depth": 1, "heads": 2, "vocab_size": 11, "image_size": 8}
TOWERS = {
    "text": {"type": "llama_tiny", "dim": 24, "depth": 1, "attention": "linear"},
    "image": {"stem": {"type": "conv", "width": 8}, "head": {"pooling": "mean"}},
}


@pytest.mark.parametrize("options", [{}, TOWERS], ids=["plain", "mixed"])
def test_it_passes_every_check(options):
    report = tzoo.check("model/dual_encoder", options=options, length=20, skip=["compile", "cuda"])
    assert {"kernels", "padding", "gradients", "saving", "bf16"} <= {
        each.property for each in report.having("passed")
    }


def test_logits_are_cosines_over_the_temperature():
    model = tzoo.build("dual_encoder", **SMALL, **TOWERS, shared_dim=5, temperature=0.25)
    ids, pixels = torch.randint(11, (3, 6)), torch.randn(2, 3, 8, 8)
    cosines = torch.cosine_similarity(model.image(pixels)[:, None], model.text(ids)[None], -1)
    torch.testing.assert_close(model(ids, pixel_values=pixels), 4 * cosines)
    torch.testing.assert_close(model(pixel_values=pixels) @ model(ids).T, cosines)
    assert model(ids).shape == (3, 5)


def test_a_temperature_at_its_bound_can_leave_it():
    model = tzoo.build("dual_encoder", **SMALL)
    model.log_scale.data.fill_(math.log(300))
    model.scale.backward()
    assert model.scale.item() == pytest.approx(100) and model.log_scale.grad > 0


def test_a_tower_takes_shared_options_unless_it_has_its_own():
    options = tzoo.build("dual_encoder", **SMALL, dropout=0.2, text={"depth": 3}).options
    assert [(tower.depth, tower.dropout) for tower in options.stacks] == [(1, 0.2), (3, 0.2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": {"heads": 3}}, "text.heads: 3 heads do not divide"),
        ({"heads": 3}, "^(model.)?heads: 3 heads"),
        ({"image": {"pach_size": 2}}, "image.pach_size: .* 'patch_size'"),
        ({"text": "seq2seq"}, "text: .* encoder or decoder"),
        ({"text": "nonsense"}, "text: no model named"),
        ({"text": "vit"}, "text: .* encoder or decoder"),
        ({"image": {"head": "none"}}, "image: a tower ends in"),
        ({"num_classes": 3}, "num_classes: .* no head"),
    ],
    ids=str,
)
def test_a_fault_is_blamed_on_its_key(options, message):
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.build("dual_encoder", **SMALL | options)


def test_loading_swaps_a_tower_s_blocks_and_resizes_the_image(tmp_path):
    model, ids = tzoo.build("dual_encoder", **SMALL).eval(), torch.randint(11, (3, 6))
    tzoo.save(model, tmp_path / "model")
    changes = {"image_size": 16, "image": {"embedding_norm": True, "final_norm": False}}
    loaded = tzoo.load(tmp_path / "model", **changes)
    assert torch.equal(loaded(ids), model(ids))
    assert loaded(pixel_values=torch.randn(1, 3, 16, 16)).shape == (1, 16)


def test_describing_it_counts_both_towers():
    found = describe(read_config("dual_encoder", SMALL), 4)
    built = tzoo.build("dual_encoder", **SMALL)
    assert found.figures["parameters"] == sum(p.numel() for p in built.parameters())
    assert {child.name: child.type for child in found.layers.children} == {
        "image": "vit",
        "text": "encoder",
    }
