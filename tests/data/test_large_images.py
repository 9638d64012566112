import io
import pickle
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.data.photos import as_folder, photo, photos, undecodable
from tzoo.core.errors import TzooError
from tzoo.data import cores, files, image_copies, image_index, image_store
from tzoo.data.pruning import usage


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "_SETTLED_AFTER", -(10**9))
    return tmp_path / "cache"


@pytest.fixture
def large(monkeypatch):
    """Any set counts as too large to decode beforehand."""
    monkeypatch.setattr(image_copies, "_FEW_IMAGES", 0)


@pytest.fixture
def decodes(monkeypatch):
    found, original = [], image_store.decoded
    monkeypatch.setattr(image_store, "decoded", lambda *a: found.append(a) or original(*a))
    return found


@pytest.fixture
def options(tmp_path):
    folder = as_folder(tmp_path / "photos", photos(30))
    return {"type": "images", "train": folder, "val": 0.2, "size": 8, "channels": 3}


def recoded(content, format="png"):
    Image.open(io.BytesIO(content)).save(stream := io.BytesIO(), format)
    return stream.getvalue()


def commented(content, text=b"a copy"):
    return content[:2] + b"\xff\xfe" + (len(text) + 2).to_bytes(2) + text + content[2:]


def test_streamed_and_cached_batches_are_the_models_own_preprocessing(
    prepare, whole, options, cache, monkeypatch
):
    cached = prepare(options, "classes")
    shutil.rmtree(cache)
    monkeypatch.setenv("TZOO_CACHE_LIMIT", "4KB")
    monkeypatch.setattr(image_copies, "_FEW_IMAGES", 0)
    streamed = prepare(options, "classes")
    assert not (cache / "pixels").exists() and streamed.splits["train"].is_slow
    assert (cached.fingerprints, cached.preprocess) == (streamed.fingerprints, streamed.preprocess)
    for name, split in streamed.splits.items():
        expected = torch.stack([cached.preprocess(split.place(n)) for n in range(len(split))])
        for each in (split, cached.splits[name], pickle.loads(pickle.dumps(split))):
            assert torch.equal(whole(each)["pixel_values"], expected)


def test_a_large_set_starts_without_being_decoded(prepare, options, large, decodes):
    preprocess = prepare(options, "classes").preprocess.changed({"size": 12})
    decodes.clear()
    split = prepare(options | {"size": 12}, "classes", preprocess=preprocess).splits["train"]
    assert not decodes
    for _ in range(2):
        split.batch(np.arange(5), np.arange(5))
    assert len(decodes) == 5


def test_a_new_photo_costs_little_more_than_itself(
    prepare, whole, options, cache, large, decodes, monkeypatch
):
    monkeypatch.setattr(image_index, "_CHUNK", 3)
    monkeypatch.setattr(cores, "usable_cpus", lambda: 1)
    options |= {"val": 0}
    whole(prepare(options, "classes").splits["train"])
    before, read, original = usage(cache / "pixels")[0], [], image_index.facts_of
    monkeypatch.setattr(image_index, "facts_of", lambda it: read.append(it) or original(it))
    (options["train"] / "1/00014a.jpg").write_bytes(photo(99))
    decodes.clear()
    split = prepare(options, "classes").splits["train"]
    whole(split)
    assert len(decodes) == 1 and usage(cache / "pixels")[0] - before == 3 * 8 * 8 + 16
    assert 0 < len(read) < 31 and not split.is_slow


@pytest.mark.parametrize("name", ["pixels", "slots", "."])
def test_damage_to_the_cache_during_a_run_changes_no_batch(prepare, whole, options, cache, name):
    split = prepare(options, "classes").splits["train"]
    expected = whole(split)["pixel_values"]
    [path] = (each / name for each in cache.glob("pixels/*/"))
    shutil.rmtree(path) if path.is_dir() else path.write_bytes(b"\1" * (path.stat().st_size // 3))
    for each in (split, split, prepare(options, "classes").splits["train"]):
        assert torch.equal(whole(each)["pixel_values"], expected)


def test_workers_find_what_one_process_finds(prepare, options, cache, monkeypatch):
    alone = prepare(options, "classes")
    shutil.rmtree(cache)
    monkeypatch.setattr(image_index, "_CHUNK", 4)
    monkeypatch.setattr(cores, "usable_cpus", lambda: 2)
    state = torch.get_rng_state()
    together = prepare(options, "classes")
    assert together.fingerprints == alone.fingerprints
    assert together.learnt.fingerprint == alone.learnt.fingerprint
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("copy", [bytes, commented, recoded])
def test_a_large_sets_draw_keeps_copies_together(prepare, tmp_path, large, copy):
    examples = photos(12)
    folder = as_folder(tmp_path / "twice", examples + [(copy(it), n) for it, n in examples])
    data = prepare({"type": "images", "train": folder, "val": 0.3}, "classes")
    train, val = (
        {split.picture(row).tobytes() for row in range(len(split))}
        for split in data.splits.values()
    )
    assert len(val) >= 3 and len(train | val) == 12 and not train & val


@pytest.mark.parametrize(
    ("first", "second"), [("small", "large"), ("large", "small"), ("png", "large")]
)
def test_a_model_knows_its_training_images_in_sets_of_any_size(
    prepare, tmp_path, monkeypatch, first, second
):
    def prepared(kind, examples, **needs):
        monkeypatch.setattr(image_copies, "_FEW_IMAGES", 0 if kind == "large" else 100)
        examples = [(recoded(it) if kind == "png" else it, label) for it, label in examples]
        folder = as_folder(tmp_path / kind, examples)
        return prepare({"type": "images", "train": folder, "val": 0.2}, "classes", **needs)

    earlier = prepared(first, photos(30)[::2])
    later = prepared(second, photos(30)[::-1], history=earlier.learnt)
    trained, val = (
        {split.picture(row).tobytes() for row in range(len(split))}
        for split in (earlier.splits["train"], later.splits["val"])
    )
    assert len(val) == 6 and not trained & val


def test_all_files_that_are_cut_short_are_named_before_training(prepare, options, large):
    for name in "ab":
        (options["train"] / f"1/{name}.jpg").write_bytes(photo(50, (64, 64))[:-200])
    with pytest.raises(TzooError, match=r"a\.jpg: cannot be read as an .* 1 more: .*b\.jpg$"):
        prepare(options, "classes")


def test_a_jpeg_that_fails_only_when_decoded_does_not_end_the_run(
    prepare, whole, options, large, caplog
):
    (options["train"] / "1/bad.jpg").write_bytes(undecodable(photo(50)))
    options |= {"val": 0}
    split = prepare(options, "classes").splits["train"]
    assert torch.equal(whole(split)["pixel_values"], whole(split)["pixel_values"])
    [warning] = caplog.messages
    assert "bad.jpg: cannot be read as an image" in warning
    [notice] = split.notices("train")
    assert "1 of its images cannot be decoded" in notice.text and "bad.jpg" in notice.text


def test_a_file_that_changes_during_a_run_is_not_trained_on(prepare, whole, options, monkeypatch):
    monkeypatch.setenv("TZOO_CACHE_LIMIT", "4KB")
    data = prepare(options | {"val": 0}, "classes")
    (options["train"] / "0/00001.jpg").write_bytes(photo(99))
    with pytest.raises(TzooError, match=r"00001\.jpg: has changed since this run began"):
        whole(data.splits["train"])
    assert prepare(options | {"val": 0}, "classes").fingerprint != data.fingerprint


def test_a_crop_is_taken_from_a_picture_that_is_shrunk_no_further_than_it_allows(
    prepare, whole, tmp_path, decodes
):
    folder = as_folder(tmp_path / "big", [(photo(n, (400, 320)), n) for n in range(2)])
    options = {"type": "images", "train": folder, "val": 0, "size": 16}
    split = prepare(options | {"augment": "random_resized_crop"}, "classes").splits["train"]
    assert not torch.equal(whole(split, 1)["pixel_values"], whole(split, 2)["pixel_values"])
    assert split.store.picture(0, decodes[-1][2]).size == (100, 80)  # 16 / sqrt(0.08 * 3 / 4) is 66


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from(["L", "RGB", "CMYK"]),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.booleans(),
    st.integers(1, 8),
    st.floats(0, 1),
)
def test_a_jpegs_header_is_read_as_pillow_reads_it(mode, size, progressive, orientation, kept):
    exif, image = Image.Exif(), Image.open(io.BytesIO(photo(0, size))).convert(mode)
    exif[0x0112] = orientation
    image.save(plain := io.BytesIO(), "jpeg", progressive=progressive)
    image.save(tagged := io.BytesIO(), "jpeg", progressive=progressive, exif=exif)
    content = tagged.getvalue()
    contents = (plain.getvalue(), content, content[: int(kept * (len(content) - 3))], photo(1))
    first, second, cut, other = np.array([*map(image_index.facts_of, contents)], image_index.FACTS)
    assert [second["short"], second["long"]] == sorted(size) and second["grey"] == (mode == "L")
    assert second["coded"] and first["key"] == second["key"] != other["key"] and not cut["coded"]
