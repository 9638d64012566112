"""Sizes that follow from others, and sizes that are refused."""

import pytest
import torch

import tzoo
from tzoo.core.options import choose
from tzoo.models import storage
from tzoo.models.migration import from_format_1


@pytest.mark.parametrize(
    ("image", "patch"), [(28, 4), (30, 5), (32, 4), (64, 4), (96, 8), (224, 16), ([224, 320], 16)]
)
@pytest.mark.parametrize("family", ["vit", "vit_tiny", "dual_encoder"])
def test_the_patch_follows_the_image(family, image, patch):
    options = choose("model", family).changed({"image_size": image})
    assert options.patch_size == patch
    assert choose("model", options.dump()) == options
    assert options.changed({"image_size": 80 * patch}).patch_size == patch


def test_the_patch_suits_the_stem_and_an_image_without_one_is_refused():
    assert choose("model", {"type": "vit", "image_size": 200, "stem": "backbone"}).patch_size == 8
    with pytest.raises(tzoo.TzooError, match="multiple of 16"):
        choose("model", {"type": "vit", "image_size": 227})


@pytest.mark.parametrize(
    ("stored", "patch"),
    [
        ("vit_tiny", 4),
        ("vit_base", 16),
        ({"type": "vit", "patch_size": 8}, 8),
        ({"type": "dual_encoder", "image": {}}, 4),
        ({"type": "dual_encoder", "image": "vit_base"}, 16),
    ],
)
def test_format_1_keeps_the_patch_that_it_had(stored, patch):
    assert choose("model", from_format_1(stored)).changed({"image_size": 224}).patch_size == patch


@pytest.mark.parametrize(
    "key",
    [
        *("dim", "depth", "heads", "head_dim", "vocab_size", "max_length", "num_classes"),
        *("embedding_dim", "token_types", "feedforward.hidden", "attention.window"),
    ],
)
def test_an_absurd_size_is_refused(key):
    options = choose("model", {"type": "encoder", "attention": "sliding_window"})
    with pytest.raises(tzoo.TzooError, match=f"{key}: expected less than"):
        options.changed({key: 10**12})


def test_a_regression_resolves_its_targets():
    model = tzoo.build("encoder", vocab_size=9, dim=8, depth=1, num_classes=1, init="xavier")
    ids = torch.arange(9)[:, None]
    standard = model(ids).double()
    model.target_scale = 1700000029.5, 17.3
    torch.testing.assert_close(model(ids) - 1700000029.5, standard * 17.3, atol=1e-5, rtol=0)
    model.target_scale = 3.0, 2.0
    assert model(ids).dtype == torch.float32


def test_a_new_output_layer_can_be_asked_for_at_the_same_class_count(tmp_path):
    head = {"type": "classifier", "transform": "tanh"}
    model = tzoo.build("encoder", vocab_size=9, dim=8, depth=1, num_classes=2, head=head)
    model.labels = "no", "yes"
    trained = storage.read(storage.save(model, tmp_path / "model"))
    loaded = trained.load({}, new_output=True)
    assert loaded.changes.keys() == {"head.output.weight", "head.output.bias"}
    assert not loaded.head.output.weight.equal(model.head.output.weight)
    assert loaded.head.transform.weight.equal(model.head.transform.weight)
    assert loaded.labels is trained.outline({}, new_output=True).labels is None
