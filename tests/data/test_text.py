import gzip
import json
import pickle
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tzoo.core.errors import TzooError
from tzoo.data import cache, corpus
from tzoo.data.batching import TrainingBatches
from tzoo.data.corpus import Stream, tokenize
from tzoo.data.frame import Frame
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import Bpe, Byte

DISTINCT = "".join(map(chr, range(0x4E00, 0x4E00 + 200)))  # a token's id tells its place


def text_of(data, split):
    return data.tokenizer.decode(data.splits[split].corpus.ids, skip_special=False)


def test_fractions_are_the_tail_and_only_training_text_fits_the_tokenizer(prepare, write):
    options = {"type": "text", "train": write("a.txt", DISTINCT), "val": 0.1, "test": 0.2}
    data = prepare(options, "text")
    assert text_of(data, "train") == DISTINCT[:140]
    assert (data.counts["val/unknown"], data.counts["test/unknown"]) == (20, 40)
    data = prepare(options | {"tokenizer": "byte"}, "text")
    assert (text_of(data, "val"), text_of(data, "test")) == (DISTINCT[140:160], DISTINCT[160:])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(size=st.integers(2, 60), length=st.integers(1, 20), stride=st.integers(0, 20))
def test_evaluation_scores_each_token_once(prepare, write, whole, size, length, stride):
    files = {"train": write("a.txt", DISTINCT), "val": write("b.txt", DISTINCT[:size])}
    options = {"type": "text", **files, "length": length, "stride": min(stride, length) or None}
    data = prepare(options, "text", shifted=True)
    batch = whole(data.splits["val"])
    ids = batch["input_ids"]
    scored = batch.get("scored", batch.get("attention_mask", ids >= 0))
    assert ids.shape[1] == length + 1
    assert data.tokenizer.decode(ids[:, 1:][scored[:, 1:]]) == DISTINCT[1:size]


def test_training_covers_the_text_evenly_at_offsets_that_vary(prepare, write):
    options = {"type": "text", "train": write("a.txt", DISTINCT), "val": 0, "length": 10}
    split = prepare(options, "text", shifted=True).splits["train"]
    batches, offsets = TrainingBatches(split, 0, len(split)), set()
    for epoch in range(20):
        places = split.batch(*batches[epoch])["input_ids"] - int(split.corpus.ids[0])
        assert (places.diff() == 1).all()
        assert (np.bincount(places[:, 1:].flatten(), minlength=200)[15:-15] == 1).all()
        offsets.add(int(places[:, 0].median()) % 10)
    assert len(offsets) > 5


def test_windows_for_an_encoder_are_framed(prepare, write, whole):
    files = {name: write(f"{name}.txt", "abcdefg") for name in ("train", "val")}
    data = prepare({"type": "text", **files, "length": 6}, "text", summarized=True)
    batch = whole(data.splits["val"])
    rows = [data.tokenizer.decode(row, skip_special=False) for row in batch["input_ids"]]
    assert rows == ["[START]abcd[END]", "[START]efg[END][PAD]"]
    assert batch["attention_mask"].sum(1).tolist() == [6, 5]


def test_documents_are_packed_into_segments(prepare, write, whole):
    files = {name: write(f"{name}.txt", "ab\n\ncde\nf\n") for name in ("train", "val")}
    options = {"type": "text", **files, "documents": "lines", "length": 7}
    data = prepare(options, "text", shifted=True)
    batch = whole(data.splits["val"])
    assert text_of(data, "val") == "[START]ab[END][START]cde[END][START]f[END]"
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 1, 2, 2, 2, 2], [1, 1, 2, 2, 2, 0, 0, 0]]
    assert data.counts["val/in_train"] == 3


def test_every_way_to_store_documents_gives_the_same_data(prepare, write, tmp_path):
    import pyarrow.parquet

    texts = ["one\ntwo", "三 four", "five", "six"]
    pyarrow.parquet.write_table(pyarrow.table({"Text": texts}), tmp_path / "a.parquet")
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    for index, text in enumerate(texts):
        write(f"shards [1]/{index // 2}/{index}.txt", text)
    write("shards [1]/.DS_Store", b"\0\xff")
    ways = [
        {"train": tmp_path / "a.parquet"},
        {"train": write("a.jsonl.gz", gzip.compress(lines.encode()))},
        {"train": write("a.csv", "text\n" + "".join(f'"{text}"\n' for text in texts))},
        {"train": write("a.txt", "\n \n".join(texts)), "documents": "paragraphs"},
        {"train": tmp_path / "shards [1]", "documents": "files"},
        {"train": tmp_path / "shards [1]/**/*.txt", "documents": "files"},
        {"train": [{"text": text} for text in texts]},
    ]
    for way in ways:
        data = prepare({"type": "text", "tokenizer": "byte", "val": 0.25, **way}, "text")
        assert text_of(data, "train") == "one\ntwo[END]三 four[END]five[END]"
        assert text_of(data, "val") == "six[END]"


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("\ufeffcafé\r\nnoir\r\n".encode(), "utf8"),
        ("café\nnoir\n".encode("utf-16"), "utf-16"),
        ("café\rnoir\r".encode("cp1252"), "cp1252"),
    ],
)
def test_how_a_text_was_saved_does_not_change_it(prepare, write, content, encoding):
    options = {"type": "text", "val": 0}
    clean = prepare(options | {"train": write("a.txt", "café\nnoir\n")}, "text")
    saved = prepare(options | {"train": write("b.txt", content), "encoding": encoding}, "text")
    assert text_of(saved, "train") == "café\nnoir\n"
    assert saved.fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\ncafé".encode("cp1252"), r"a\.txt:2: not UTF-8.*data\.encoding"),
        ("a.txt", "plain".encode("utf-16-le"), r"a\.txt:1: holds NUL.*data\.encoding"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], r"a\.txt\.gz: cannot be read"),
        ("a.parquet", b"text", r"a\.parquet: cannot be read as Parquet"),
        ("a.txt", b"", "fewer than two tokens"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(prepare, write, name, content, message):
    with pytest.raises(TzooError, match=message):
        prepare({"type": "text", "train": write(name, content)}, "text")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": "inptu.txt"}, "no such file. Did you mean 'input.txt'"),
        ({"train": "*.md"}, "no files found"),
        ({"train": None, "val": 0.2}, "train: this key is required"),
        ({"train": None, "val": "input.txt"}, "fitted on training text"),
        ({"val": 0.5, "test": 0.5}, "nothing to train on"),
        ({"length": 65}, "max_length, 64"),
        ({"stride": 65}, "data.stride"),
        ({"encoding": "klingon"}, "no encoding named"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(prepare, write, monkeypatch, change, message):
    monkeypatch.chdir(write("input.txt", DISTINCT).parent)
    with pytest.raises(TzooError, match=message):
        prepare(
            {"type": "text", "train": "input.txt"} | change, "text", shifted=True, max_length=64
        )


def test_a_trained_tokenizer_evaluates_without_training_text(prepare, write):
    tokenizer = Byte().fit(list)
    data = prepare({"type": "text", "val": write("a.txt", "abc")}, "text", tokenizer=tokenizer)
    assert list(data.splits) == ["val"] and text_of(data, "val") == "abc"
    assert data.tokenizer is tokenizer


def test_long_lines_that_leak_into_validation_are_counted(prepare, write):
    train = write("a.txt", f"{'a' * 50}\nshort\n{'b' * 50}")
    val = write("b.txt", f"{'b' * 50}\nshort\n{'c' * 50}\n")
    assert prepare({"type": "text", "train": train, "val": val}, "text").counts["val/in_train"] == 1


@pytest.mark.parametrize("documents", [False, True])
def test_tokenizing_in_pieces_equals_tokenizing_whole(monkeypatch, documents):
    monkeypatch.setattr(corpus, "_PIECE", 32)
    monkeypatch.setattr(corpus, "_GROUP", 100)
    words = random.Random(0).choices(["the ", "cat's", " ", "\n", "\n\n", "你好", "12 "], k=3000)
    texts = ["".join(words[start : start + 300]) for start in range(0, 3000, 300)]
    tokenizer = Bpe().fit(lambda: texts)
    stored = tokenize(Stream.of(texts, documents), tokenizer, Frame((1,), (), (2, 2)))
    expected = [[1, *tokenizer.encode(t), 2, 2] for t in (texts if documents else ["".join(texts)])]
    assert [stored[index].tolist() for index in range(len(stored.offsets) - 1)] == expected
    assert len(pickle.dumps(stored)) < 500


def test_the_cache_is_keyed_by_content_and_tokenizer(prepare, write, monkeypatch):
    options = {"type": "text", "train": write("a.txt", "one text"), "val": 0}
    first = prepare(options, "text")
    with monkeypatch.context() as patch:
        patch.delattr(Tokenizer, "encode_many")
        patch.delattr("tzoo.data.text.read_chunks")
        moved = prepare(options | {"train": write("b.txt", "one text")}, "text")
    assert text_of(moved, "train") == "one text"
    assert text_of(prepare(options | {"tokenizer": "byte"}, "text"), "train") == "one text"
    write("a.txt", "two text")
    changed = prepare(options, "text")
    assert text_of(changed, "train") == "two text" and changed.fingerprint != first.fingerprint


def test_one_of_several_ranks_builds_and_all_see_the_whole(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        (folder / "done").write_text("whole")

    def start(_):
        return (cache.cached("test", str(tmp_path), build) / "done").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(start, range(4))) == ["whole"] * 4
    assert len(builds) == 1


def test_a_killed_build_leaves_nothing_behind():
    killed = "import os, tzoo.data.cache as c; c.cached('killed', 1, lambda _: os._exit(9))"
    assert subprocess.run([sys.executable, "-c", killed]).returncode == 9
    folder = cache.cached("killed", 1, lambda folder: (folder / "done").touch())
    assert (folder / "done").exists() and not list(folder.parent.glob(".*"))


def test_an_unwritable_cache_says_what_to_do(prepare, write, monkeypatch):
    options = {"type": "text", "train": write("a.txt", "some text"), "val": 0}
    monkeypatch.setenv("TZOO_CACHE", str(options["train"]))
    with pytest.raises(TzooError, match="TZOO_CACHE"):
        prepare(options, "text")
