import io
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from tzoo.core.errors import TzooError
from tzoo.data.augment import Augment
from tzoo.data.preprocess import Preprocess

LEVELS = np.kron([[0, 85], [170, 255]], np.ones((8, 8))).astype(np.uint8)
GREY = Image.fromarray(LEVELS)


def saved(image, format="png", **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(GREY.rotate(90), exif=exif)


def flat(level, size=(8, 8)):
    return saved(Image.new("L", size, level))


ODDITIES = {
    "grey": saved(GREY),
    "larger": saved(GREY.resize((64, 32), Image.Resampling.NEAREST)),
    "palette": saved(GREY.convert("RGB").quantize(4), "gif"),
    "transparent": saved(
        Image.merge("RGBA", [GREY.point(lambda _: 0)] * 3 + [Image.fromarray(~LEVELS)])
    ),
    "cmyk": saved(GREY.convert("CMYK"), "jpeg", quality=100),
    "16-bit": saved(Image.fromarray(LEVELS.astype(np.uint16) * 257)),
    "float": saved(Image.fromarray(LEVELS.astype(np.float32) / 255), "tiff"),
    "exif": turned(),
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ODDITIES)
def test_an_image_looks_the_same_however_it_was_saved(write, name, channels):
    preprocess = Preprocess(size=16, channels=channels, resampling="nearest")
    expected = torch.tensor(LEVELS / 127.5 - 1).float().expand(channels, -1, -1)
    torch.testing.assert_close(preprocess(write("a", ODDITIES[name])), expected, atol=0.02, rtol=0)


def test_floats_that_would_all_be_clipped_to_white_are_refused(write):
    file = write("a.tif", saved(Image.fromarray(LEVELS.astype(np.float32)), "tiff"))
    with pytest.raises(TzooError, match=r"a\.tif: .* between 0 and 1\)"):
        Preprocess(size=16)(file)


def test_resizing_and_cropping_match_torchvision():
    from torchvision import transforms as tv

    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
    )
    statistics = {"mean": (0.4, 0.5, 0.6), "std": (0.1, 0.2, 0.3)}
    theirs = tv.Compose(
        [tv.Resize(20), tv.CenterCrop(16), tv.ToTensor(), tv.Normalize(**statistics)]
    )
    ours = Preprocess(size=16, resize=20, keep_aspect=True, **statistics)
    torch.testing.assert_close(ours(image), theirs(image))


@pytest.fixture
def folders(write, tmp_path):
    write("train/dark/a.PNG", flat(0))
    write("train/dark/more/b.png", flat(0, (20, 8)))
    write("train/亮/c.Png", flat(102))
    write("train/亮/d.png", flat(102, (8, 9)))
    write("val/亮/copy.png", flat(102))
    write("val/亮/white.png", flat(255))
    for junk in ("dark/._a.png", "dark/Thumbs.db", "__MACOSX/dark/a.png", "README.txt"):
        write(f"train/{junk}", "junk")
    return {"type": "images", "train": tmp_path / "train", "val": tmp_path / "val"}


def test_a_folder_gives_classes_and_statistics_from_training_alone(prepare, folders, whole):
    data = prepare(folders, "classes")
    assert data.labels == ("dark", "亮")
    assert data.preprocess == Preprocess(size=8, channels=1, mean=(0.2,), std=(0.2,))
    batch = whole(data.splits["val"])
    assert batch["labels"].tolist() == [1, 1]
    assert batch["pixel_values"][:, 0, 0, 0].tolist() == pytest.approx([1, 4])
    counted = {"train/examples": 4, "train/ignored_files": 1, "val/in_train": 1}
    assert counted.items() <= data.counts.items()


def test_the_model_settles_the_shape(prepare, folders, whole):
    data = prepare(folders, "classes", image_size=12, channels=3)
    assert whole(data.splits["train"])["pixel_values"].shape == (4, 3, 12, 12)
    assert data.fingerprints == prepare(folders, "classes").fingerprints
    with pytest.raises(TzooError, match=r"data.size: is 8, but the model takes 12"):
        prepare(folders | {"size": 8}, "classes", image_size=12)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train/dark/cut.png", saved(GREY)[:-40], r"cut\.png: cannot be read as an image"),
        ("train/dark/empty.jpg", b"", r"empty\.jpg: cannot be read as an image"),
        ("train/loose.png", flat(1), r"loose\.png: has no class"),
        ("train/test/dark/a.png", flat(1), "'test' looks like a split"),
        ("val/new/a.png", flat(1), r"a\.png: the training data has no label 'new'"),
    ],
)
def test_a_faulty_image_is_named(prepare, folders, write, name, content, message):
    write(name, content)
    with pytest.raises(TzooError, match=message):
        prepare(folders, "classes")


def test_a_table_lists_images_with_numbers(prepare, folders, write, whole):
    table = write("ages.csv", "image,label\ntrain/dark/a.PNG,1.5\nval\\亮\\copy.png,7\n")
    options = {"type": "images", "train": table, "val": 0}
    assert whole(prepare(options, "numbers").splits["train"])["labels"].tolist() == [1.5, 7]
    write("ages.csv", "image,label\ngone.png,1\n")
    with pytest.raises(TzooError, match=r"ages\.csv:2: no image at 'gone\.png'"):
        prepare(options, "numbers")


def test_augmentation_gives_every_shift_and_mirror_of_the_image():
    image = np.arange(1, 129, dtype=np.uint8).reshape(2, 8, 8)
    margin = np.pad(image, [(0, 0), (1, 1), (1, 1)])
    crops = [margin[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)]
    expected = {each.tobytes() for crop in crops for each in (crop, crop[..., ::-1])}
    changed = Augment(shift=0.125, flip=True)(
        torch.tensor(np.stack([image] * 300)), np.arange(300)
    ).numpy()
    assert {each.tobytes() for each in changed} == expected


def test_an_augmented_image_depends_on_its_own_seed_alone():
    images, seeds = torch.full((400, 1, 8, 8), 9).byte(), np.arange(400) << 40
    augment = Augment(shift=0.25, flip=True, erase=0.5)
    np.testing.assert_array_equal(augment(images, seeds)[5:9], augment(images[5:9], seeds[5:9]))
    erased = (Augment(erase=0.5)(images, seeds) == 0).sum((1, 2, 3))
    assert erased.max() == 16 and 0.4 < (erased > 0).float().mean() < 0.6


@pytest.fixture
def tiny_mnist(write, tmp_path, monkeypatch):
    monkeypatch.setenv("TZOO_DATA", str(tmp_path))
    for name, count in (("train", 100), ("t10k", 10)):
        labels = (np.arange(count) % 10).astype(np.uint8)
        pixels = (labels * 20 + 9).repeat(784).reshape(count, 784)
        if name == "train":
            pixels[:, 400] = np.arange(count)  # no two are alike
        images = struct.pack(">4i", 2051, count, 28, 28) + pixels.tobytes()
        write(f"MNIST/raw/{name}-images-idx3-ubyte", images)
        write(
            f"MNIST/raw/{name}-labels-idx1-ubyte",
            struct.pack(">2i", 2049, count) + labels.tobytes(),
        )


def test_a_named_set_is_augmented_in_training_only(prepare, whole, tiny_mnist):
    data = prepare("mnist", "classes")
    train, val, test = data.splits.values()
    assert data.labels == tuple("0123456789") and (len(train), len(test)) == (90, 10)
    assert sorted(whole(val)["labels"].tolist()) == list(range(10))
    assert not torch.equal(whole(train, 1)["pixel_values"], whole(train, 2)["pixel_values"])
    plain = prepare({"type": "mnist", "augment": False}, "classes").splits["train"]
    for split in (val, plain):
        assert torch.equal(whole(split, 1)["pixel_values"], whole(split, 2)["pixel_values"])


def test_a_named_set_takes_a_trained_models_preprocessing(prepare, whole, tiny_mnist):
    preprocess = Preprocess(size=32)
    batch = whole(prepare("mnist", "classes", preprocess=preprocess).splits["test"])
    torch.testing.assert_close(batch["pixel_values"][3], preprocess(Image.new("L", (28, 28), 69)))


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_colour_sets_put_channels_first(prepare, whole, monkeypatch, name):
    pixels = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    loaded = SimpleNamespace(data=pixels, targets=[1, 0, 1, 0], classes=["ship", "cat"])
    monkeypatch.setattr(f"torchvision.datasets.{name.upper()}", lambda *_, **__: loaded)
    data = prepare(name, "classes")
    batch = whole(data.splits["test"])
    torch.testing.assert_close(
        batch["pixel_values"][2], data.preprocess(Image.fromarray(pixels[2]))
    )
    assert data.labels == ("ship", "cat") and batch["labels"].tolist() == loaded.targets


@pytest.mark.parametrize(("side", "format", "size"), [(101, 2, 96), (101, 1, 101), (50, 2, 50)])
def test_their_own_size_is_one_that_patches_divide(prepare, write, side, format, size):
    files = [write(f"photos/{level}/a.png", flat(level, (side, side))) for level in (0, 9)]
    options = {"type": "images", "train": files[0].parents[1], "val": 0}
    assert prepare(options, "classes", format=format).preprocess.size == size


def test_bytes_that_are_transformed_later_equal_the_plain_batch(prepare, tiny_mnist):
    split = prepare({"type": "mnist", "augment": {"flip": True, "erase": 0.5}}, "classes")
    split, rows, seeds = split.splits["train"], np.arange(9), np.arange(9) + 5
    raw, transform = split.as_bytes()
    pixels = raw.batch(rows, seeds)["pixel_values"]
    assert pixels.dtype == torch.uint8
    assert torch.equal(transform(seeds, pixels), split.batch(rows, seeds)["pixel_values"])


def test_images_held_out_from_a_model_are_no_overlap_when_it_is_scored(prepare, write, tmp_path):
    for level in range(20):
        for folder in ("train", "again"):
            write(f"{folder}/{level % 2}/{level}.png", flat(level))
    options = {"type": "images", "train": tmp_path / "train", "val": 0.2}
    history = prepare(options, "classes").learnt
    options["val"] = tmp_path / "again"
    for trains, overlap in {False: 16, True: 20}.items():
        data = prepare(options, "classes", history=history, trains=trains)
        assert data.counts["val/in_train"] == overlap
