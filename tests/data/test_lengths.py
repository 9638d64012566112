"""Nothing is cut unless it must be, and what is cut or unknown is said."""

import json

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tzoo
from tzoo.data.base import IGNORED
from tzoo.data.tagging import Tokens, token_windows
from tzoo.data.tokenizer_types import Byte
from tzoo.decoding.texts import complete
from tzoo.training.config import read_run
from tzoo.training.scoring import score
from tzoo.training.setup import prepare as prepare_run

STARTING = Byte().fit(list).reframed("start", None)
SMALL = {"dim": 32, "depth": 2, "heads": 2, "dropout": 0}


@pytest.fixture
def table(write):
    def save(rows, name="a.jsonl", columns=("text", "label")):
        return write(name, json.dumps([dict(zip(columns, row, strict=True)) for row in rows]))

    return save


@pytest.mark.parametrize(
    ("sizes", "needs", "length", "notice"),
    [
        ([10, 700], {}, 702, None),
        ([3000] * 3, {}, 3002, None),
        ([10, 700], {"max_length": 512}, 512, "has no more positions"),
        ([10] * 9 + [50_000], {}, 1024, "1 of its 10 examples are cut to 1,024 tokens"),
        ([9000] * 2, {}, 8192, "the longest has 9,002. Raise data.length"),
        ([10, 700], {"format": 1}, 256, "cut to 256"),
    ],
)
def test_the_length_follows_the_data(prepare, table, sizes, needs, length, notice):
    file = table([("x" * size, n % 2) for n, size in enumerate(sizes)])
    options = {"type": "table", "train": file, "val": 0, "tokenizer": "byte"}
    data = prepare(options, "classes", **needs)
    assert data.length == data.splits["train"].lengths.max() == length
    assert [notice in each.text for each in data.notices] == [True] * bool(notice)


def test_a_held_out_target_is_scored_whole_and_unknown_characters_are_named(prepare, table, whole):
    files = {"train": table([("a", "a" * 9)]), "val": table([("aa", "{aaaaaaa<")], "b.jsonl")}
    data = prepare({"type": "table", **files, "length": 4, "tokenizer": "char"}, "pairs")
    assert whole(data.splits["val"])["target_ids"].shape == (1, 10) and data.longest_target == 4
    cut, unknown = data.notices
    assert (cut.kind, cut.split, unknown.kind, unknown.split) == ("cut", "train", "unknown", "val")
    assert "'{' '<'. The model cannot write them" in unknown.text


@given(count=st.integers(0, 200), room=st.integers(1, 40))
def test_windows_tag_each_token_once_with_context(count, room):
    windows = token_windows(count, room)
    assert [at for w in windows for at in range(w.keep_from, w.keep_to)] == list(range(count))
    for start, end, keep_from, keep_to in windows:
        assert 0 <= start <= keep_from <= keep_to <= end <= min(count, start + room)
        assert start == 0 or keep_from - start >= room // 4
        assert end == count or end - keep_to >= room // 4


def test_every_word_of_a_long_row_is_scored_in_one_record(table):
    rows = [("ab " * 100 + "c", "O " * 100 + "B-X"), ("c ab", "B-X O")]
    data = {"type": "table", "train": table(rows), "val": table(rows, "b.jsonl"), "length": 12}
    model = {"type": "encoder", "max_length": 12, **SMALL}
    setup = prepare_run(read_run({"model": model, "task": "token_classification", "data": data}))
    both = np.arange(2)
    batch = setup.batch("val", both, both)
    records = setup.run.task.records(
        setup.build_model(), batch, setup.data.splits["val"], both, True
    )
    assert [record["labels"] for record in records] == [tags.split() for _, tags in rows]
    assert [record["count"] for record in records] == [101, 2]
    trained = np.arange(len(setup.data.splits["train"]))
    assert setup.run.task.count(setup.batch("train", trained, trained)) == 103


def test_a_word_that_the_tokenizer_erases_keeps_its_label():
    tokenizer = Byte().fit(list).reframed("cls", "sep")
    ids, labels = Tokens.of(["", "a", "", ""], [0, 1, 2, 3], tokenizer, whole=True)
    assert labels[labels != IGNORED].tolist() == [0, 1, 2, 3]
    assert ids[labels == 2] == tokenizer.unknown_id and ids[-1] == tokenizer.sep_id


FACTS = {
    "Capital of France?\n": "Paris",
    "Capital of Italy?": " Rome",
    "Capital of Spain?": "Madrid",
}


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (("ask", "say"), {"text": "ask", "label": "say"}),
        (("ask", "say"), {"text": ["ask", "say"]}),
        (("text", "label"), {}),
    ],
)
def test_only_the_answer_after_its_prompt_is_scored(prepare, table, whole, names, options):
    options = options | {"type": "table", "train": table(FACTS.items(), columns=names), "val": 0}
    batch = whole(prepare(options, "text", shifted=True, tokenizer=STARTING).splits["train"])
    for row, (prompt, answer) in enumerate(FACTS.items()):
        ids, scored = (
            batch[key][row][batch["attention_mask"][row]] for key in ("input_ids", "scored")
        )
        assert ids[~scored].tolist() == STARTING.encode(prompt)
        assert STARTING.decode(ids[scored], False) == f"{answer}[END]"


def test_a_long_prompt_loses_its_start_and_its_answer_stays(prepare, table, whole):
    files = {
        n: table([("abcdefgh", "XYZ"), ("abcd", "UVWXYZ")], f"{n}.json") for n in ("train", "val")
    }
    data = prepare(
        {"type": "table", **files, "length": 8}, "text", shifted=True, tokenizer=STARTING
    )
    train, val = (
        [STARTING.decode(ids, False) for ids in whole(split)["input_ids"]]
        for split in data.splits.values()
    )
    assert train == ["[START]efghXYZ[END]", "[START]abcdUVWX"]
    assert val[1] == "[START]abcdUVWXYZ[END]" and data.counts["train/truncated"] == 2


def test_a_decoder_writes_the_answer_to_its_prompt_and_ends(table, tmp_path):
    data = {"type": "table", "train": table(FACTS.items()), "val": 0, "tokenizer": "char"}
    train = {"steps": 150, "batch_size": 3, "optimizer": {"lr": 0.01}}
    run = {"model": {"type": "decoder", **SMALL}, "task": "causal_lm", "data": data, "train": train}
    assert complete(tzoo.train(run, tmp_path, progress=False).model, [*FACTS]) == [*FACTS.values()]
    with pytest.raises(tzoo.TzooError, match="no column named 'absent'"):
        prepare_run(read_run(run, {"data.label": "absent"}))
    assert "train/documents" in prepare_run(read_run(run, {"data.label": None})).data.counts


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(size=st.integers(2, 26), length=st.integers(2, 12), stride=st.integers(0, 12))
def test_running_text_follows_the_start_token_in_every_row(
    prepare, write, whole, size, length, stride
):
    text = "abcdefghijklmnopqrstuvwxyz"[:size]
    options = {
        "test": write("a.txt", text),
        "length": length,
        "stride": min(stride, length) or None,
    }
    data = prepare({"type": "text", **options}, "text", shifted=True, tokenizer=STARTING)
    batch = whole(data.splits["test"])
    ids = batch["input_ids"]
    scored = batch.get("scored", batch.get("attention_mask", ids >= 0))
    assert ids.shape[1] == length + 1 and (ids[:, 0] == STARTING.start_id).all()
    assert STARTING.decode(ids[:, 1:][scored[:, 1:]], False) == text


def test_the_loss_of_running_text_is_that_of_its_encoding(write, tmp_path):
    lines = {"train": write("a.txt", "the cat\nsat\n"), "val": 0, "documents": "lines"}
    run = {"model": {"type": "decoder", **SMALL}, "task": "causal_lm"}
    model = tzoo.build(run | {"data": {"type": "text", **lines}}).eval()
    tzoo.save(model, tmp_path / "model")
    run |= {"model": {"from": str(tmp_path / "model")}, "train": {"steps": 0}}
    setup = prepare_run(
        read_run(run | {"data": {"type": "text", "test": write("b.txt", "the hat")}})
    )
    ids = torch.tensor([model.tokenizer.encode("the hat")])
    expected = torch.nn.functional.cross_entropy(model(ids)[0, :-1], ids[0, 1:]).item()
    assert score(model, setup, "test").values["loss"] == pytest.approx(expected, rel=1e-5)
