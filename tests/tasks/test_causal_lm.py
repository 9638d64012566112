import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tzoo import TzooError
from tzoo.data.base import IGNORED
from tzoo.tasks.causal_lm import CausalLm


@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    padding=st.integers(1, 3),
    prefix=st.none() | st.integers(1, 4),
    skipped=st.sets(st.integers(0, 20)),
)
def test_no_target_is_padding_unscored_in_a_prefix_or_in_another_document(
    lengths, padding, prefix, skipped
):
    places = [(number, at) for number, n in enumerate(lengths, 1) for at in range(n)]
    places += [(0, 0)] * padding
    text = {
        "input_ids": torch.arange(len(places))[None],
        "segment_ids": torch.tensor([[number for number, _ in places]]),
        "scored": torch.tensor([[index not in skipped for index in range(len(places))]]),
    }
    split, model = SimpleNamespace(batch=lambda *_: text), SimpleNamespace(prefix_length=prefix)
    batch = CausalLm().batch(None, split, None, None, model)
    assert batch["input_ids"].tolist() == [list(range(len(places) - 1))]
    assert (
        batch["targets"][0].tolist()
        == [
            index if at >= (prefix or 1) and index not in skipped else IGNORED
            for index, (_, at) in enumerate(places)
        ][1:]
    )


@pytest.mark.parametrize("name", ["causal_lm", "packed"])
def test_a_prefix_model_cannot_see_what_it_is_scored_on(case, name):
    it = case(name, {"model.attention": {"type": "prefix", "length": 4}})
    batch = it.batch([0])
    scored = (batch.pop("targets")[0, :-1] != IGNORED).nonzero()[:, 0].tolist()
    logits = it.model(**batch)
    assert scored[0] == 3
    for place in scored:
        ids = batch["input_ids"].clone()
        ids[0, place + 1] = it.data.tokenizer.mask_id
        changed = it.model(**batch | {"input_ids": ids})
        torch.testing.assert_close(changed[0, place], logits[0, place])


def test_a_prefix_that_fills_the_row_is_refused(case):
    with pytest.raises(TzooError, match="prefix of 25 tokens leaves nothing"):
        case("causal_lm", {"model.attention": {"type": "prefix", "length": 25}})


@pytest.mark.parametrize("stride", [None, 5])
@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_bits_per_byte_divides_by_the_bytes_of_the_text(case, tmp_path, tokenizer, stride):
    text = "a 猫 sat früh on the mat 🙂\n" * 5
    files = {f"data.{split}": str(tmp_path / f"{split}.txt") for split in ("train", "val")}
    for split in ("train", "val"):
        (tmp_path / f"{split}.txt").write_text(text, encoding="utf-8")
    it = case("causal_lm", files | {"data.tokenizer": tokenizer, "data.stride": stride})
    records = it.records(it.rows)
    assert sum(record["count"] for record in records) == len(it.data.tokenizer.encode(text)) - 1
    bits = sum(record["loss"] for record in records) / math.log(2)
    expected = bits / len(text[1:].encode())  # nothing predicts the first token
    assert it.task.summarize(records)["bits_per_byte"] == pytest.approx(expected)
