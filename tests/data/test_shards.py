import io
import shutil
import tarfile

import numpy as np
import pytest
import torch

from tests.data.photos import (
    CLASSES,
    as_folder,
    as_parquet,
    as_tar,
    photo,
    photos,
    with_webdataset,
)
from tzoo.core.errors import TzooError
from tzoo.data import files, image_store, shards
from tzoo.data.batching import TrainingBatches

EXAMPLES = [*photos(23), (photo(22), 2)]
FORMS = {
    "a.parquet": as_parquet,
    "zstd.parquet": lambda *given: as_parquet(*given, compression="zstd"),
    "plain.parquet": lambda *given: as_parquet(*given, compression="none", use_dictionary=False),
    "dictionary.parquet": lambda *given: as_parquet(*given, compression="none"),
    "a.tar": as_tar,
    "a.tar.gz": as_tar,
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TZOO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("name", FORMS)
def test_shards_give_what_a_folder_gives(prepare, whole, tmp_path, cache, name):
    for number in range(2):
        FORMS[name](tmp_path / f"{number:02}-{name}", EXAMPLES[12 * number : 12 * (number + 1)])
    folder = prepare({"type": "images", "train": as_folder(tmp_path / "f", EXAMPLES)}, "classes")
    expected = {split: whole(each) for split, each in folder.splits.items()}
    shutil.rmtree(cache)
    data = prepare({"type": "images", "train": tmp_path / f"{{00..01}}-{name}"}, "classes")
    assert (data.fingerprints, data.preprocess) == (folder.fingerprints, folder.preprocess)
    torch.testing.assert_close({split: whole(it) for split, it in data.splits.items()}, expected)
    is_compressed = name in ("a.parquet", "zstd.parquet", "a.tar.gz")
    assert (cache / "unpacked").exists() == is_compressed


def test_samples_are_those_that_webdataset_reads(prepare, tmp_path):
    from webdataset import WebDataset

    samples = [
        {"png": photo(n, format="png"), "json": {"kind": CLASSES[n % 3]}, "npy": np.arange(n)}
        for n in range(6)
    ]
    file = with_webdataset(tmp_path / "a.tar", samples)
    theirs = list(WebDataset(str(file), shardshuffle=False).decode("pil").to_tuple("png", "json"))
    for label in ("kind", "json.kind"):
        data = prepare({"type": "images", "train": file, "label": label, "val": 0}, "classes")
        split = data.splits["train"]
        ours = [(split.picture(n).tobytes(), data.labels[split.labels[n]]) for n in range(6)]
        assert ours == [(image.tobytes(), about["kind"]) for image, about in theirs]
    assert split.place(2) == f"{file}, sample set.v1/00002"
    assert len(prepare({"type": "images", "train": file, "val": 0}, "images").splits["train"]) == 6


def test_a_folder_of_shards_gives_captions(prepare, whole, tmp_path):
    (folder := tmp_path / "set").mkdir()
    (folder / "0_stats.json").write_text("{}")
    with_webdataset(folder / "0.tar", [{"jpg": photo(n // 2), "txt": f"é {n}"} for n in range(6)])
    data = prepare({"type": "captions", "train": folder, "val": 0}, "captions")
    assert data.splits["train"].pairing.captions == [f"é {n}" for n in range(6)]
    assert whole(data.splits["train"])["image_ids"].tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("options", "needs", "labels"),
    [
        ({}, {}, CLASSES),
        ({"label_names": {"shark": "ray"}}, {}, ("tench", "goldfish", "ray")),
        ({"label_names": {"0": "0"}}, {}, ("0", "1", "2")),
        ({}, {"labels": ("0", "1", "2")}, ("0", "1", "2")),
        ({}, {"format": 1}, ("0", "1", "2")),
    ],
)
def test_classes_take_the_names_that_parquet_records(prepare, tmp_path, options, needs, labels):
    file = as_parquet(tmp_path / "a.parquet", EXAMPLES, CLASSES)
    data = prepare({"type": "images", "train": file, "val": 0, **options}, "classes", **needs)
    assert data.labels == labels
    assert data.splits["train"].labels.tolist() == [label for _, label in EXAMPLES]


@pytest.mark.slow
def test_parquet_is_read_as_datasets_writes_it(prepare, tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=[*CLASSES])}
    rows = [{"image": {"bytes": it}, "label": label} for it, label in [*EXAMPLES, (photo(70), -1)]]
    theirs = datasets.Dataset.from_list(rows, datasets.Features(features))
    theirs.to_parquet(file := tmp_path / "a.parquet", batch_size=5)
    data = prepare({"type": "images", "train": file, "val": 0}, "classes")
    split = data.splits["train"]
    assert data.labels == CLASSES and "1 of its 25 rows have no label" in data.notices[0].text
    for row in range(len(split)):
        assert split.picture(row).tobytes() == theirs[row]["image"].tobytes()
        assert split.labels[row] == theirs[row]["label"]


def test_compressed_row_groups_are_shuffled_in_a_window_and_read_once(
    prepare, tmp_path, cache, monkeypatch
):
    examples = photos(120)
    file = as_parquet(tmp_path / "a.parquet", examples)
    monkeypatch.setattr(image_store, "_WINDOW", sum(len(it) for it, _ in examples) // 5)
    split = prepare({"type": "images", "train": file, "val": 0}, "classes").splits["train"]
    batches = TrainingBatches(split, 0, 12)
    first, second = (
        np.array([batches[step][0] for step in range(start, start + 10)]) for start in (0, 10)
    )
    assert sorted(first.flat) == list(range(120)) and (first != second).mean() > 0.9
    steps = [np.flatnonzero((first // 4 == group).any(1)) for group in range(30)]
    assert all(np.diff([*own, own[0] + 10]).max() >= 6 for own in steps)  # idle most of the epoch
    assert min(len(set(rows // 4)) for rows in first) >= 5
    shutil.rmtree(cache / "unpacked")
    read, original = [], shards.ParquetShard.samples
    monkeypatch.setattr(shards.ParquetShard, "samples", lambda *a: read.append(a) or original(*a))
    for row in first.flat:
        assert split.picture(row).size == (24, 16)
    assert len(read) == 30


def archive(file, members):
    with tarfile.open(file, "w") as stream:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            stream.addfile(member, io.BytesIO(content))
    return file


GOOD = {"./a.JPG": photo(0), "./._a.JPG": b"x", "./a.cls": b"\xef\xbb\xbf0\r\n", "./README": b"x"}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"b.jpg": b"junk", "b.cls": b"1"}, r"a\.tar, sample b: cannot be read as an image"),
        ({"b.jpg": photo(1)}, r"sample b: no column named 'label'"),
        ({"cats/b.jpg": photo(1)}, r"Unpack an archive of class folders"),
        ({"b.cls": b"1"}, r"sample b: has no image"),
        ({"./a.jpg": photo(1)}, r"holds \./a\.jpg twice"),
        ({f"b.{n}.jpg": photo(n) for n in range(9)}, r"2\.jpg and more\. .* the first dot"),
        ({"b.jpg": photo(1), "b.seg.png": photo(2)}, r"jpg and seg\.png\. Set data\.image"),
        ({"b.jpg": photo(1), "b.json": b"{"}, r"b\.json: is not JSON"),
    ],
)
def test_a_faulty_sample_is_named(prepare, tmp_path, members, message):
    file = archive(tmp_path / "a.tar", GOOD | members)
    with pytest.raises(TzooError, match=message):
        prepare({"type": "images", "train": file, "val": 0}, "classes")


@pytest.mark.parametrize("kept", [0, 600, 1536, 1600, 2560])
def test_an_archive_that_is_cut_short_is_refused(prepare, tmp_path, kept):
    members = {"a.jpg": photo(0), "a.cls": b"0", "b.jpg": photo(1), "b.cls": b"1"}
    file = archive(tmp_path / "a.tar", members)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(TzooError, match=r"a\.tar: cannot be read as a tar archive"):
        prepare({"type": "images", "train": file, "val": 0}, "classes")


def test_braces_name_files_that_must_all_exist(write, tmp_path):
    names = ["a-08.tar", "a-09.tar", "a-10.tar", "b-10.tar", "{x,y}.tar"]
    paths = [write(name, "") for name in names]
    assert files.expand(tmp_path / "a-{08..10}.tar") == paths[:3]
    assert files.expand(tmp_path / "{b,a}-1*") == [paths[3], paths[2]]
    assert files.expand(paths[4]) == paths[4:]
    with pytest.raises(TzooError, match=r"a-11\.tar: no such file"):
        files.expand(tmp_path / "a-{08..11}.tar")


def test_a_preview_beside_shards_is_not_taken_for_the_set(prepare, write, tmp_path):
    write("set/assets/preview.jpg", photo(99))
    as_tar(tmp_path / "set/a.tar", EXAMPLES)
    options = {"type": "images", "train": tmp_path / "set", "val": 0}
    assert len(prepare(options, "images").splits["train"]) == len(EXAMPLES)
    as_folder(tmp_path / "set", photos(30))
    assert len(prepare(options, "images").splits["train"]) == 31


def test_a_folder_of_several_splits_is_not_trained_on_whole(prepare, write, tmp_path):
    (tmp_path / "set").mkdir()
    as_parquet(tmp_path / "set/train-00000-of-00001.parquet", EXAMPLES[::2])
    test = as_parquet(tmp_path / "set/test-00000-of-00001.parquet", EXAMPLES[1::2])
    for number, name in enumerate(["flat/train", "flat/test", "vehicles/train", "vehicles/bus"]):
        write(f"{name}/a.jpg", photo(number))
    options = {"type": "images", "val": 0}
    for name in ("set", "flat"):
        with pytest.raises(TzooError, match="holds the splits test, train"):
            prepare(options | {"train": tmp_path / name}, "classes")
    data = prepare(options | {"train": tmp_path / "set", "test": test}, "classes")
    assert len(data.splits["train"]) == 12
    assert prepare(options | {"train": tmp_path / "vehicles"}, "classes").labels == ("bus", "train")


def test_a_file_servers_thumbnails_are_no_examples(prepare, write, tmp_path):
    folder = as_folder(tmp_path / "set", photos(6))
    for name in ("@eaDir/a.jpg", "0/@eaDir/00000.jpg", "#recycle", "$RECYCLE.BIN"):
        write(f"set/{name}/SYNOFILE_THUMB_M.jpg", photo(0, (12, 8)))
    data = prepare({"type": "images", "train": folder, "val": 0}, "classes")
    assert (data.labels, len(data.splits["train"])) == (("0", "1", "2"), 6)
