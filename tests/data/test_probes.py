import numpy as np
import pytest
import torch

from tzoo.core.errors import TzooError
from tzoo.data.probes import FIRST


def words(data, ids):
    return data.tokenizer.decode(ids).split()


@pytest.mark.parametrize("length", [16, 17, 1000])
def test_recall_scores_the_value_that_followed_each_key(prepare, whole, length):
    data = prepare({"type": "recall", "pairs": 4, "length": length, "val": 9}, "text", shifted=True)
    batch = whole(data.splits["val"])
    assert batch["input_ids"].shape == (9, length + 1)
    for ids, scored in zip(batch["input_ids"], batch["scored"], strict=True):
        row, places = words(data, ids), np.flatnonzero(scored)
        stored = dict(zip(row[0:8:2], row[1:8:2], strict=True))
        assert len(places) == 4 and places.min() > 8
        assert {row[at - 1]: row[at] for at in places} == stored


@pytest.mark.parametrize("length", [2, 3, 64])
def test_copy_scores_only_the_repeat(prepare, whole, length):
    options = {"type": "copy", "length": length, "val": 5}
    data = prepare(options, "text", shifted=True)
    batch = whole(data.splits["val"])
    assert batch["input_ids"].shape == (5, length + 1)
    for ids, scored in zip(batch["input_ids"], batch["scored"], strict=True):
        *_, first, second = data.tokenizer.decode(ids).split("|")
        assert first.split() == second.split() == words(data, ids[scored]) != []
    data = prepare(options, "pairs")
    batch = whole(data.splits["val"])
    assert torch.equal(batch["input_ids"], batch["target_ids"])
    assert (
        data.tokenizer.encode(data.splits["val"].references([2])[0])
        == batch["input_ids"][2].tolist()
    )


@pytest.mark.parametrize(
    ("probe", "length"),
    [
        ("multi_query_recall", 16),
        ("multi_query_recall", 99),
        ("noisy_recall", 32),
        ("noisy_recall", 99),
    ],
)
def test_every_value_of_a_key_that_returns_is_scored_and_no_other(prepare, whole, probe, length):
    data = prepare({"type": probe, "pairs": 4, "length": length, "val": 9}, "text", shifted=True)
    batch = whole(data.splits["val"])
    assert batch["input_ids"].shape == (9, length + 1)
    for ids, scored in zip(batch["input_ids"], batch["scored"], strict=True):
        row, stored, returns = words(data, ids), {}, []
        for at in (at for at, word in enumerate(row) if word[0] == "k"):
            returns += [at + 1] * (row[at] in stored)
            assert row[at + 1][0] == "v" and stored.setdefault(row[at], row[at + 1]) == row[at + 1]
        assert np.flatnonzero(scored).tolist() == returns != [] and len(stored) <= 4
        noise = sum(word[0] == "n" for word in row)
        assert noise == pytest.approx(length / 2 * (probe == "noisy_recall"), abs=2)


@pytest.mark.parametrize("length", [8, 50])
def test_selective_copy_scores_the_symbols_without_their_blanks(prepare, whole, length):
    options = {"type": "selective_copy", "tokens": 4, "length": length, "val": 9}
    data = prepare(options, "text", shifted=True)
    batch = whole(data.splits["val"])
    for ids, scored in zip(batch["input_ids"], batch["scored"], strict=True):
        first, second = data.tokenizer.decode(ids).split("|")
        assert first.replace(".", "").split() == second.split() == words(data, ids[scored])
        assert len(ids) == length + 1 and scored.sum() == 4


@pytest.mark.parametrize(
    ("items", "moves", "vocabulary", "states"),
    [(2, "any", 2, 2), (5, "any", 120, 120), (4, "swaps", 7, 24), (3, "rotations", 3, 3)],
)
@pytest.mark.parametrize("form", ["tags", "classes"])
def test_a_state_is_the_product_of_the_permutation_matrices_so_far(
    prepare, whole, items, moves, vocabulary, states, form
):
    options = {"type": "state_tracking", "items": items, "moves": moves, "length": 12, "val": 5}
    data = prepare(options, form)
    batch = whole(data.splits["val"])
    assert (data.tokenizer.vocab_size - FIRST, len(data.labels)) == (vocabulary, states)
    assert batch["input_ids"].shape == (5, 12)
    for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
        product, wanted = np.eye(items, dtype=int), []
        for word in words(data, ids):
            product = np.eye(items, dtype=int)[list(map(int, word))] @ product
            wanted.append("".join(map(str, product.argmax(1))))
        assert [data.labels[it] for it in labels.flatten()] == wanted[-labels.numel() :]


def evaluate(expression):
    operators = {"[MAX": np.max, "[MIN": np.min, "[MED": np.median, "[SM": lambda v: sum(v) % 10}
    stack = [[]]
    for word in expression:
        if word in operators:
            stack.append([word])
        elif word == "]":
            operator, *values = stack.pop()
            stack[-1].append(int(operators[operator](values)))
        else:
            stack[-1].append(int(word))
    [[value]] = stack
    return value


@pytest.mark.parametrize("length", [6, 7, 50, 500])
def test_nested_labels_are_the_values_of_their_expressions(prepare, whole, length):
    data = prepare({"type": "nested", "length": length, "val": 100}, "classes")
    batch = whole(data.splits["val"])
    assert batch["input_ids"].shape == (100, length)
    assert batch["labels"].tolist() == [evaluate(words(data, ids)) for ids in batch["input_ids"]]
    assert batch["labels"].bincount().max() < 30


def test_examples_are_fixed_and_differ_between_splits(prepare, whole):
    data = prepare({"type": "copy", "train": 20, "val": 20}, "pairs")
    train, val = (whole(split)["input_ids"] for split in data.splits.values())
    assert torch.equal(val, whole(data.splits["val"], seed=7)["input_ids"])
    assert len(torch.cat([train, val]).unique(dim=0)) == 40


def test_a_trained_model_is_probed_at_another_length_but_not_another_vocabulary(prepare):
    needs = {"shifted": True, "tokenizer": prepare("recall", "text", shifted=True).tokenizer}
    assert prepare({"type": "recall", "length": 4096}, "text", **needs).length == 4096
    with pytest.raises(TzooError, match="its own vocabulary"):
        prepare({"type": "recall", "symbols": 9}, "text", **needs)


@pytest.mark.parametrize(
    ("options", "shifted", "message"),
    [
        ({"length": 31}, True, "at least 32"),
        ({"symbols": 4}, True, "only 4"),
        ({}, False, "causal"),
    ],
)
def test_a_probe_that_cannot_be_made_is_refused(prepare, options, shifted, message):
    with pytest.raises(TzooError, match=message):
        prepare({"type": "recall", **options}, "text", shifted=shifted)
