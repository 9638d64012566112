from pathlib import Path

import pytest
import torch
from PIL import Image

import tzoo
from tzoo import TzooError
from tzoo.data.base import IGNORED


def outputs_in_training(it):
    batch = it.batch(it.rows)
    return batch["input_ids"], it.task.outputs(it.model, batch), batch["targets"]


@pytest.mark.parametrize("name", ["classification", "causal_classification"])
def test_texts_get_the_probabilities_that_training_saw(case, name):
    it = case(name)
    ids, logits, _ = outputs_in_training(it)
    texts = [it.data.tokenizer.decode(row) for row in ids]
    found = tzoo.predict(it.model, texts, batch_size=5)
    assert [each["input"] for each in found] == texts
    for each, expected in zip(found, logits.softmax(-1).tolist(), strict=True):
        assert each["probabilities"] == pytest.approx({"no": expected[0], "yes": expected[1]}, 1e-4)
        assert each["probabilities"][each["label"]] > 0.5


@pytest.mark.parametrize("name", ["pairs", "seq2seq_pairs"])
@pytest.mark.parametrize("limit", [8, 9, 20, 64])
def test_pairs_are_framed_typed_and_cut_as_in_training(case, tmp_path, limit, name):
    pairs = [("the cat sat", "a"), ("a", "the dog ran on"), ("the mat", "a cat ran"), ("a", "on")]
    lines = [f"{a},{b},{index % 2}" for index, (a, b) in enumerate(pairs)]
    files = {f"data.{split}": str(tmp_path / f"{split}.csv") for split in ("train", "val")}
    for file in files.values():
        Path(file).write_text("\n".join(["text,other,label", *lines]))
    it = case(name, files | {"model.position": "learned", "model.max_length": limit})
    found = tzoo.predict(it.model, pairs)
    expected = outputs_in_training(it)[1].softmax(-1)[:, 1].tolist()
    assert [each["probabilities"]["1"] for each in found] == pytest.approx(expected, 1e-4)
    assert [each["truncated"] for each in found] == [len(a + b) + 3 > limit for a, b in pairs]


def test_regression_gives_numbers(case):
    it = case("regression")
    ids, values, _ = outputs_in_training(it)
    found = tzoo.predict(it.model, [it.data.tokenizer.decode(row) for row in ids])
    assert [each["value"] for each in found] == pytest.approx(values[:, 0].tolist(), abs=1e-5)


def test_each_word_is_tagged_at_the_piece_that_training_scored(case):
    it = case("token_classification")
    ids, logits, targets = outputs_in_training(it)
    texts = [it.data.tokenizer.decode(row) for row in ids]
    found = tzoo.predict(it.model, texts)
    words = [word for each in found for word in each["words"]]
    shares, classes = logits[targets != IGNORED].softmax(-1).max(-1)
    assert [word["word"] for word in words] == " ".join(texts).split()
    assert [word["label"] for word in words] == [it.data.labels[index] for index in classes]
    assert [word["probability"] for word in words] == pytest.approx(shares.tolist(), 1e-4)
    assert tzoo.predict(it.model, [text.split() for text in texts])[0]["words"] == found[0]["words"]


@pytest.mark.parametrize(("tokenizer", "text"), [("char", "the [MASK]at"), ("bpe", "the [MASK]")])
def test_a_mask_stands_for_one_token_with_its_space_if_it_has_one(case, tokenizer, text):
    it = case("masked_lm", {"data.tokenizer": tokenizer})
    tokenizer = it.data.tokenizer
    ids = torch.tensor([tokenizer.encode("the cat")])
    place = 5 if "]at" in text else 2
    ids[0, place] = tokenizer.mask_id
    shares, best = it.model(ids)[0, place].softmax(-1).topk(3)
    [found] = tzoo.predict(it.model, text, top_k=3)
    assert [candidate["id"] for candidate in found["masks"][0]] == best.tolist()
    assert [c["probability"] for c in found["masks"][0]] == pytest.approx(shares.tolist(), 1e-4)
    ids[0, place] = best[0]
    assert found["filled"] == tokenizer.decode(ids[0])


def test_images_are_taken_as_paths_or_pictures(case, sources):
    it = case("images")
    path = Path(sources["images"][2]["train"], "dark", "0.png")
    expected = it.model(it.data.preprocess(path)[None]).softmax(-1)[0, 0].item()
    with Image.open(path) as picture:
        found = tzoo.predict(it.model, [path, str(path), picture], batch_size=2)
    assert [each["probabilities"]["dark"] for each in found] == pytest.approx([expected] * 3, 1e-4)


def test_dropout_is_off_and_the_model_is_left_as_it_was(case):
    model = case("classification", {"model.dropout": 0.5}).model.train()
    assert tzoo.predict(model, ["a cat", ""]) == tzoo.predict(model, ["a cat", ""])
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("causal_lm", ["a"], "Use `tzoo generate`"),
        ("masked_lm", ["a [MASK]", "a cat"], r"input 2: holds no \[MASK\]"),
        ("masked_lm", ["a" * 99 + "[MASK]"], "input 1: has 102 tokens, and the model takes 24"),
        ("classification", ["a", 3], "input 2: this model reads text"),
        ("classification", ["caf\udce9"], "not UTF-8"),
        ("images", ["a cat"], "a cat: cannot be read as an image"),
        ("images", [3], "input 1: this model reads images"),
    ],
)
def test_input_that_does_not_suit_the_model_is_named(case, name, inputs, message):
    limit = {} if name == "images" else {"model.position": "learned", "model.max_length": 64}
    with pytest.raises(TzooError, match=message):
        tzoo.predict(case(name, limit).model, inputs)


def test_a_text_is_cut_to_the_length_of_training(case):
    model = case("classification", {"data.length": 8, "model.position": "rotary"}).model
    fitting, long = tzoo.predict(model, ["a cat.", "a cat. the dog ran on"])
    assert (fitting["truncated"], long["truncated"]) == (False, True)
    assert long["probabilities"] == pytest.approx(fitting["probabilities"])
