"""The pattern that chooses by score, against its definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tzoo
from tzoo.ops.attention import selection


def pair(family, k, **options):
    """A model with top_k, and a dense one with the same weights."""
    sizes = {"vocab_size": 50, "dim": 8, "depth": 1, "heads": 2, "init": "xavier", **options}
    model = tzoo.build(family, attention={"type": "top_k", "k": k}, **sizes).double()
    dense = tzoo.build(family, **sizes).double()
    dense.load_state_dict(model.state_dict())
    return model, dense


def strongest(scores, k):
    kept = torch.full_like(scores, -torch.inf)
    for row, out in zip(scores.flatten(0, 2), kept.flatten(0, 2), strict=True):
        for key in sorted(range(len(row)), key=lambda key: -row[key])[:k]:
            out[key] = row[key]
    return kept


@given(
    st.sampled_from(["encoder", "decoder"]),
    st.sampled_from(["dense", "tiled", "reference"]),
    st.sampled_from(["rotary", "alibi"]),
    st.integers(1, 6),
    st.integers(1, 12),
)
def test_each_head_keeps_its_strongest_allowed_keys(family, kernel, position, k, length):
    model, dense = pair(family, k, kernel=kernel, position=position, kv_heads=1)
    ids = torch.randperm(50)[: 2 * length].view(2, -1)
    mask = torch.arange(length) >= torch.tensor([[0], [length // 2]])
    with tzoo.intervene(dense, {"scores": lambda scores: strongest(scores.detach(), k)}):
        torch.testing.assert_close(model(ids, mask)[mask], dense(ids, mask)[mask])


def test_a_cls_token_stays_global():
    model, _ = pair("encoder", 2, num_classes=2)
    with tzoo.record(model, "weights") as values:
        model(torch.arange(12)[None])
    seen = values["stack.0.attention.weights"][0] > 0
    assert seen[:, 0].all() and seen[:, :, 0].all()
    assert set(seen[:, 1:].sum(-1).flatten().tolist()) <= {2, 3}


@pytest.mark.parametrize("family", ["encoder", "decoder"])
def test_a_long_input_is_chosen_from_in_parts(family, monkeypatch):
    model, ids = pair(family, 3)[0], torch.randperm(50).view(2, 25)
    whole = model(ids)
    monkeypatch.setattr(selection, "_SCORES_AT_ONCE", 700)
    assert model(ids).equal(whole)
