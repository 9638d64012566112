"""Whole runs on images that are decoded as they are read."""

import shutil

import pytest
import torch

from tests.data.photos import as_folder, as_parquet, photo, photos, undecodable
from tests.training.processes import on_ranks
from tests.training.runs import After, assert_same_run, tiny, train, train_until, weights
from tzoo.data import image_copies, image_store

CROPS = {"data__augment": "random_resized_crop", "data__val": 0.2, "data__test": None}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(image_copies, "_FEW_IMAGES", 0)
    return tmp_path / "cache"


def trained(run, out):
    train(run, out)


def test_a_run_resumes_exactly_on_workers_with_no_room_in_the_cache(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(image_store, "_WINDOW", 1)
    file = str(as_parquet(tmp_path / "a.parquet", photos(40)))
    train(tiny(tmp_path, "images", data__train=file, **CROPS), tmp_path / "unbroken")
    shutil.rmtree(cache)
    monkeypatch.setenv("TZOO_CACHE_LIMIT", "1KB")
    run = tiny(tmp_path, "images", data__train=file, workers=2, **CROPS)
    train_until(3, run, tmp_path / "resumed")
    train(run, tmp_path / "resumed", After(5, lambda _: shutil.rmtree(cache / "unpacked", True)))
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.slow
def test_two_devices_learn_what_one_does(tmp_path):
    file = str(as_parquet(tmp_path / "a.parquet", photos(40)))
    train(tiny(tmp_path, "images", data__train=file, **CROPS), tmp_path / "one")
    on_ranks(2, trained, tiny(tmp_path, "images", data__train=file, **CROPS), tmp_path / "two")
    torch.testing.assert_close(
        weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-4, rtol=0
    )


def test_the_result_names_an_image_that_a_worker_could_not_decode(tmp_path, monkeypatch):
    monkeypatch.setattr("tzoo.data.pictures._STATISTICS_FROM", 1)  # so that training meets it first
    folder = as_folder(tmp_path / "train", [*photos(20), (undecodable(photo(50)), 1)])
    run = tiny(tmp_path, "images", data__val=0, data__test=None, workers=1, model__channels=3)
    result = train(run, tmp_path / "out")
    assert result.metrics["train/steps"] == 8
    assert any(str(folder / "1/00020.jpg") in str(notice) for notice in result.notices)
