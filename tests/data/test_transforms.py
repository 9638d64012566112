"""Per-picture transforms: torchvision's, and a user's own."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torchvision.transforms import v2

import tzoo
from tzoo import TzooError
from tzoo.core.options import choose, parse
from tzoo.core.sources import source_digests
from tzoo.data.augment import Augment
from tzoo.data.preprocess import Preprocess, planes

PREPROCESS = Preprocess(size=16)
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8))


def transformed(transforms, seed=0, image=PHOTO):
    return parse(Augment, {"transforms": transforms}).picture(image, PREPROCESS, seed)


def test_the_built_in_transforms_are_torchvisions():
    references = {
        "random_resized_crop": v2.RandomResizedCrop(16),
        "rand_augment": v2.Compose([v2.Resize((16, 16)), v2.RandAugment()]),
    }
    for (name, reference), seed in product(references.items(), range(0, 2**32, 2**27)):
        torch.manual_seed(seed)
        np.testing.assert_array_equal(transformed(name, seed), planes(reference(PHOTO)))


def test_no_crop_of_a_picture_at_its_least_side_is_enlarged():
    side = choose("transform", "random_resized_crop").least_side(Preprocess(size=224))
    crop, image = v2.RandomResizedCrop(224), torch.empty(1, side, side)
    torch.manual_seed(0)
    boxes = [crop.make_params([image]) for _ in range(500)]
    assert 224 <= min(min(box["width"], box["height"]) for box in boxes) < 260


def speckle(image, count=5):
    image = image.copy()
    for _ in range(count):
        place = random.randrange(image.width), int(np.random.randint(image.height))
        image.putpixel(place, (int(torch.randint(256, ())), 0, 0))
    return image


def test_a_picture_follows_its_seed_alone_and_no_generator_moves():
    tzoo.register("transform", "speckle", speckle)
    change = partial(transformed, ["random_resized_crop", "speckle", "rand_augment"])
    states = random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()
    in_turn = [change(seed).tobytes() for seed in range(24)]
    with ThreadPoolExecutor(4) as threads:
        side_by_side = [each.tobytes() for each in threads.map(change, range(23, -1, -1))]
    assert side_by_side[::-1] == in_turn and len(set(in_turn)) == 24
    assert random.getstate() == states[0] and torch.get_rng_state().equal(states[2])
    np.testing.assert_array_equal(np.random.get_state()[1], states[1])


def blur(image, radius=1):
    return image.filter(ImageFilter.BoxBlur(radius))


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        (blur, {"radius": 3}, lambda: blur(PHOTO, 3)),
        (partial(blur, radius=2), {}, lambda: blur(PHOTO, 2)),
        (lambda image: image.convert("L"), {}, lambda: PHOTO.convert("L")),
        (v2.Compose([v2.RandomVerticalFlip(1)]), {}, lambda: PHOTO.transpose(1)),
        (v2.RandomSolarize, {"threshold": 99, "p": 1}, lambda: v2.functional.solarize(PHOTO, 99)),
        (v2.CenterCrop, {}, lambda: PHOTO.crop((22, 12, 38, 28))),  # its `size` is the model's
    ],
)
def test_a_function_an_object_or_a_class_can_be_registered(target, options, expected):
    tzoo.register("transform", "own", target)
    found = transformed([{"type": "own", **options}])
    np.testing.assert_array_equal(found, PREPROCESS.pixels(expected()))


def test_a_changed_setting_of_a_pipeline_counts_as_changed_code():
    def digests(degrees=10, how=v2.InterpolationMode.NEAREST, hue=0.1):
        jitter = v2.RandomApply(torch.nn.ModuleList([v2.ColorJitter(hue=hue)]))
        tzoo.register("transform", "own", v2.Compose([v2.RandomRotation(degrees, how), jitter]))
        return source_digests(choose("transform", "own"))

    first = digests()
    assert digests() == first
    for change in ({"degrees": 20}, {"how": v2.InterpolationMode.BILINEAR}, {"hue": 0.2}):
        assert digests(**change) != first


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (v2.PILToTensor(), "'own' returns a Tensor. Make it return a PIL image"),
        (lambda image: image.shape, "'own' raised AttributeError.*PIL image of 60 x 40"),
    ],
)
def test_a_faulty_transform_is_named(target, message):
    tzoo.register("transform", "own", target)
    with pytest.raises(TzooError, match=message):
        transformed("own")


def test_an_object_that_cannot_be_hashed_is_registered_by_its_class():
    @dataclass
    class Blur:
        radius: int = 1

        def __call__(self, image):
            return blur(image, self.radius)

    with pytest.raises(TzooError, match="Register its class, Blur"):
        tzoo.register("transform", "own", Blur(2))


def test_transforms_replace_the_usual_shift_and_keep_the_flip():
    def augment(given):
        return choose("data", {"type": "cifar10", "augment": given}).augment

    assert (augment(["rand_augment"]).shift, augment("rand_augment").flip) == (0, True)
    assert augment({"transforms": "rand_augment", "shift": 0.1}).shift == 0.1
    with pytest.raises(TzooError, match=r"write task\.mixup"):
        augment({"mixup": 0.8})


def test_a_crop_is_taken_from_the_full_size_picture_in_training_only(prepare, whole, tmp_path):
    stripes = np.tile(np.uint8([0, 255]).repeat(2), (64, 16))  # grey once shrunk to 8 pixels
    for index in range(4):
        stripes[0, 0] = index
        Image.fromarray(stripes).save(tmp_path / f"{index}.png")
    crop = {"type": "random_resized_crop", "scale": [1 / 64, 1 / 64], "ratio": [1, 1]}
    source = {"type": "images", "train": str(tmp_path), "val": 0.25, "size": 8, "augment": [crop]}
    data = prepare(source, "images")
    train, val = (whole(data.splits[name])["pixel_values"] for name in ("train", "val"))
    contrast = [(each.amax() - each.amin()) * data.preprocess.std[0] for each in (train, val)]
    assert contrast[0] > 0.99 and contrast[1] < 0.2


def test_a_fraction_of_the_training_images_keeps_every_class(prepare, whole, tmp_path):
    for index, name in enumerate(["common"] * 40 + ["half"] * 20 + ["rare"] * 2):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("L", (4, 4), index).save(tmp_path / name / f"{index}.png")
    source = {"type": "images", "train": str(tmp_path)}
    full, part = (prepare(source | {"train_fraction": it}, "classes") for it in (1, 0.25))
    assert whole(part.splits["train"])["labels"].bincount().tolist() in ([8, 5, 1], [9, 4, 1])
    assert part.fingerprints["val"] == full.fingerprints["val"]
    with pytest.raises(TzooError, match=r"train_fraction: .* at least 3 are needed"):
        prepare(source | {"train_fraction": 0.02}, "classes")
