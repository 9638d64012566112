"""Images with captions, from a table or from class names."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tzoo.core.errors import TzooError
from tzoo.core.options import choose


@pytest.fixture
def picture(tmp_path):
    def save(name, grey):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), grey).save(path)
        return name

    return save


def texts(data, batch):
    return [data.tokenizer.decode(ids) for ids in batch["input_ids"]]


@pytest.mark.parametrize("fraction", [1, 0.5])
def test_each_caption_meets_its_image_and_an_image_stays_in_one_split(
    fraction, prepare, whole, write, picture
):
    rows = [
        f"{picture(f'{n}.png', 20 * n)};{word} {n}" for word in ("grey", "猫,") for n in range(10)
    ]
    table = write("captions.csv", "\ufeffImage;Caption\r\n" + "\r\n".join(rows))
    source = {"type": "captions", "train": table, "val": 0.3, "train_fraction": fraction}
    data = prepare(source, "captions")
    numbers = {}
    for name, split in data.splits.items():
        batch, wanted = whole(split), data.preprocess
        numbers[name] = [int(text.split()[1]) for text in texts(data, batch)]
        greys = (batch["pixel_values"][:, 0, 0, 0] * wanted.std[0] + wanted.mean[0]) * 255
        assert greys.round().tolist() == [20 * n for n in numbers[name]]
        assert len(batch["image_ids"].unique()) * 2 == len(batch["caption_ids"].unique())
    assert len(numbers["val"]) == 6 and not {*numbers["val"]} & {*numbers["train"]}


def test_a_cell_may_list_captions_and_equal_captions_share_an_id(prepare, whole, write, picture):
    rows = [
        {"image": picture("a.png", 0), "caption": ["dark", "a square"]},
        {"image": picture("b.png", 255), "caption": "a square"},
    ]
    table = write("captions.jsonl", "\n".join(map(json.dumps, rows)))
    data = prepare({"type": "captions", "train": table, "val": 0}, "captions")
    batch = whole(data.splits["train"])
    assert texts(data, batch) == ["dark", "a square", "a square"]
    assert (batch["image_ids"].tolist(), batch["caption_ids"].tolist()) == ([0, 0, 1], [0, 1, 1])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a.png,", r"csv:2: 'caption' is empty"),
        ("lost.png,a cat", r"csv:2: no image at 'lost.png'"),
        ("", "holds no rows"),
    ],
)
def test_a_bad_row_is_named(prepare, write, picture, row, message):
    picture("a.png", 0)
    with pytest.raises(TzooError, match=message):
        prepare({"type": "captions", "train": write("a.csv", f"image,caption\n{row}")}, "captions")


def test_class_names_are_worded_by_the_templates_in_training_and_else_by_the_prompt(
    prepare, whole, picture, tmp_path
):
    for index, name in enumerate(["train/Ankle_boot", "train/Bag", "test/Bag", "test/Unseen"]):
        picture(f"{name}/1.png", index)
    pictures = {"type": "images", "train": tmp_path / "train", "test": tmp_path / "test", "val": 0}
    wordings = {"templates": ["a {}", "{} {0}"], "prompt": "my {}"}
    data = prepare({"type": "class_captions", "pictures": pictures} | wordings, "captions")
    batch = data.splits["train"].batch(np.array([0, 0, 1]), np.array([4, 7, 2]))
    assert texts(data, batch) == ["a ankle boot", "ankle boot {0}", "a bag"]
    assert torch.equal(*batch["pixel_values"][:2])
    assert texts(data, whole(data.splits["test"], seed=1)) == ["my bag", "my unseen"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"prompt": "a photo"}, "prompt: .* no place"), ({"pictures": "sst2"}, "pictures: holds no")],
)
def test_class_captions_need_images_and_a_gap(options, message):
    with pytest.raises(TzooError, match=message):
        choose("data", {"type": "class_captions", "pictures": "mnist"} | options)
