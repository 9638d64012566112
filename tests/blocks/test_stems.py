import pytest
import torch
import torchvision
from torch import nn

import tzoo
from tzoo.core.options import choose
from tzoo.models import storage


def build(stem, **options):
    return tzoo.build("vit", stem=stem, image_size=16, dim=8, depth=1, heads=2, **options)


@pytest.fixture(scope="module")
def resnet():
    trained = torchvision.models.resnet18()
    trained(torch.randn(4, 3, 32, 32) * 3 + 1)  # moves the running statistics
    return trained.eval()


@pytest.fixture
def pretrained(resnet, tmp_path):
    torch.save(resnet.state_dict(), tmp_path / "resnet.pth")
    return {"type": "backbone", "pretrained": tmp_path / "resnet.pth"}


@pytest.mark.parametrize(
    ("stem", "size"),
    [
        ("conv", 1),
        ("conv", 4),
        ("conv", 7),
        ("conv", 12),
        ({"type": "conv", "depth": 3}, 4),
        ("backbone", 4),
        ("backbone", 16),
    ],
)
def test_each_patch_gets_a_vector_that_does_not_depend_on_the_batch(stem, size):
    module, pixels = choose("stem", stem).build(1, size, 8), torch.randn(3, 1, 2 * size, 3 * size)
    assert module.training and module(pixels).shape == (3, 6, 8)
    torch.testing.assert_close(module(pixels)[:1], module(pixels[:1]), atol=1e-4, rtol=1e-4)


def test_patches_are_a_strided_convolution():
    module, pixels = choose("stem", "patch").build(3, 4, 8), torch.randn(2, 3, 8, 12)
    weight, bias = module.projection.weight.view(8, 3, 4, 4), module.projection.bias
    wanted = nn.functional.conv2d(pixels, weight, bias, stride=4).flatten(2).mT
    torch.testing.assert_close(module(pixels), wanted)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_pretrained_backbone_equals_torchvision_even_in_training(resnet, pretrained, channels):
    model, pixels = (
        build(pretrained, patch_size=8, channels=channels),
        torch.randn(2, channels, 16, 16),
    )
    wanted = nn.Sequential(*list(resnet.children())[:6])(pixels.expand(-1, 3, -1, -1))
    torch.testing.assert_close(model.train().stem.features(pixels), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("overrides", [{}, {"num_classes": 5}])
def test_a_saved_model_needs_the_pretrained_weights_no_more(pretrained, tmp_path, overrides):
    model, pixels = build(pretrained, num_classes=2), torch.randn(2, 3, 16, 16)
    storage.save(model, tmp_path / "model")
    pretrained["pretrained"].unlink()
    loaded = storage.load(tmp_path / "model", **overrides)
    torch.testing.assert_close(loaded.stem(pixels), model.stem(pixels))


def test_weights_of_another_network_are_refused(pretrained):
    with pytest.raises(tzoo.TzooError, match=r"stem.pretrained: .* resnet34"):
        build(pretrained | {"name": "resnet34"})


@pytest.mark.parametrize(
    ("stem", "options", "reason"),
    [
        ({}, {"patch_size": 2}, "4, 8, 16 or 32"),
        ({"pretrained": True}, {"channels": 2}, "1 or 3 channels"),
        ({"pretrained": True, "norm": "group"}, {}, "frozen_batch"),
    ],
)
def test_a_backbone_refuses_what_it_cannot_do(stem, options, reason):
    with pytest.raises(tzoo.TzooError, match=reason):
        build({"type": "backbone", **stem}, **options)
