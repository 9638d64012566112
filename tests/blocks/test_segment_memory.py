"""Segment memory against Transformer-XL's own recurrence, one segment at a time."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import tzoo
from tests.training.runs import assert_same_run, tiny, train, train_until, write_data
from tzoo.training.config import read_run
from tzoo.training.scoring import score
from tzoo.training.setup import prepare


def options(segment, memory, **more):
    attention = {"type": "segment_memory", "segment": segment, "memory": memory}
    sizes = {"type": "decoder", "dim": 8, "depth": 2, "heads": 2, "init": {"std": 0.4}}
    return sizes | {"attention": attention, "position": "alibi"} | more


def build(segment, memory, **more):
    return tzoo.build(options(segment, memory, vocab_size=11, **more)).double().eval()


def recurrence(model, ids, segment, memory):
    """Each layer keeps its latest inputs, without gradient, for the segments that follow."""
    blocks, outputs = model.stack.blocks, []
    kept = [torch.zeros(len(ids), 0, 8).double()] * len(blocks)
    for x in model.embedding.table(ids).split(segment, 1):
        for layer, block in enumerate(blocks):
            seen = torch.cat([kept[layer], block.attention_norm(x)], 1)
            kept[layer] = seen[:, max(seen.shape[1] - memory, 0) :].detach()
            q, k, v = block.attention.qkv(seen).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
            index, new = torch.arange(seen.shape[1]), x.shape[1]
            distance = index[-new:, None] - index
            bias = -distance * torch.tensor([2.0**-4, 2.0**-8]).double()[:, None, None]
            bias = bias.masked_fill(distance < 0, -torch.inf)
            heads = F.scaled_dot_product_attention(q[:, :, -new:], k, v, bias)
            x = x + block.attention.output(heads.transpose(1, 2).flatten(2))
            x = x + block.feedforward(block.feedforward_norm(x), None)
        outputs.append(model.stack.norm(x) @ model.output_table().T)
    return torch.cat(outputs, 1)


def with_gradients(model, logits):
    return logits, torch.autograd.grad(logits.sin().sum(), list(model.parameters()))


@given(
    st.integers(1, 6),
    st.integers(0, 13),
    st.integers(1, 23),
    st.sampled_from(["dense", "tiled", "recorded"]),
)
def test_outputs_and_gradients_are_those_of_the_recurrence(segment, memory, length, kernel):
    model = build(segment, memory, kernel=kernel.replace("recorded", "auto"))
    ids = torch.randint(11, (2, length))
    with tzoo.record(model, "weights") if kernel == "recorded" else nullcontext():
        found = with_gradients(model, model(ids))
    torch.testing.assert_close(
        found, with_gradients(model, recurrence(model, ids, segment, memory))
    )


def test_each_document_begins_with_an_empty_memory():
    model, ids = build(4, 6), torch.randint(11, (1, 25))
    packed = model(ids, segment_ids=1 + (torch.arange(25)[None] >= 10))
    apart = torch.cat([recurrence(model, part, 4, 6) for part in ids.split([10, 15], 1)], 1)
    torch.testing.assert_close(with_gradients(model, packed), with_gradients(model, apart))


def test_generation_carries_the_memory():
    model = build(4, 6)
    written = tzoo.generate(model, torch.randint(11, (2, 3)), max_new_tokens=40)
    assert torch.equal(written[:, 3:], recurrence(model, written, 4, 6).argmax(-1)[:, 2:-1])


def test_evaluation_carries_the_memory_from_window_to_window(tmp_path):
    text = "".join("abcdefg"[n] for n in torch.randint(7, (101,)))
    (file := tmp_path / "text.txt").write_text(text)
    (copy := tmp_path / "copy.txt").write_text(text)
    data = {"type": "text", "train": file, "val": copy, "length": 8}
    setup = prepare(read_run({"model": options(4, 6), "task": "causal_lm", "data": data}))
    model, ids = setup.build_model(), torch.tensor([setup.data.tokenizer.encode(text)])
    found = score(model, setup, "val", "64-true").values["loss"]
    unbroken = F.cross_entropy(recurrence(model, ids[:, :-1], 4, 6)[0], ids[0, 1:])
    assert found == pytest.approx(unbroken.item(), rel=1e-6)


def test_a_stopped_run_resumes_exactly(tmp_path):
    memory = {"type": "segment_memory", "segment": 3, "memory": 4}
    run = tiny(write_data(tmp_path), model__attention=memory, model__dropout=0.1, steps=5)
    train(run, tmp_path / "unbroken")
    train_until(2, run, tmp_path / "resumed")
    train(run, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_held_out_recall_is_asked_beyond_the_distance_and_training_anywhere():
    data = {"type": "recall", "length": 24, "pairs": 2, "distance": 9}
    setup = prepare(read_run({"model": options(4, 6), "task": "causal_lm", "data": data}))
    rows = torch.arange(99).numpy()
    asked = {name: setup.batch(name, rows, rows)["targets"] >= 0 for name in ("train", "val")}
    last_value = 3
    assert asked["val"].nonzero()[:, 1].min() - last_value > 9
    assert asked["train"].nonzero()[:, 1].min() - last_value == 1
