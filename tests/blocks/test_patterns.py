"""Each pattern against its definition, written as plain loops."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tzoo
from tzoo.core.options import choose
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.tokens import Tokens

CPU = torch.device("cpu")


def seen(pattern, length, causal, keys=None):
    plan = AttentionPlan.of(
        choose("attention", pattern), causal, Tokens.run(length, CPU), length, keys
    )
    return [set(row.nonzero()[:, 0].tolist()) for row in plan.mask[0, 0]]


def influence(model, length, **arguments):
    """For each output, the inputs on which it depends."""
    captured = []
    model.stack.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))
    out = model(**arguments)[0]
    weights = torch.randn_like(out[0])
    gradients = (torch.autograd.grad(row @ weights, captured, retain_graph=True)[0] for row in out)
    return [set(g[0].abs().sum(-1).nonzero()[:, 0].tolist()) for g in gradients][:length]


@pytest.mark.parametrize("kernel", ["dense", "tiled"])
@pytest.mark.parametrize("family", ["encoder", "decoder"])
@pytest.mark.parametrize(("window", "length"), [(1, 3), (8, 1), (8, 7), (8, 8), (8, 9), (5, 101)])
def test_a_window_holds_exactly_the_stated_keys(kernel, family, window, length):
    attention = {"type": "sliding_window", "window": window}
    model = tzoo.build(family, vocab_size=5, dim=8, depth=1, attention=attention, kernel=kernel)
    back, ahead = (window - 1, 0) if family == "decoder" else (window // 2, window // 2)
    expected = [{j for j in range(length) if -back <= j - i <= ahead} for i in range(length)]
    assert influence(model.eval(), length, input_ids=torch.randint(5, (1, length))) == expected


def test_longformer_is_a_dilated_window_with_global_tokens():
    pattern = {"type": "longformer", "window": 4, "dilation": 3, "global_tokens": 2}
    for i, keys in enumerate(seen(pattern, 30, causal=False)):
        window = {i + 3 * step for step in range(-2, 3)} & set(range(30))
        assert keys == (set(range(30)) if i < 2 else window | {0, 1})


def test_an_example_chooses_its_own_global_tokens():
    attention = {"type": "longformer", "window": 2, "global_tokens": 0}
    model = tzoo.build("encoder", vocab_size=5, dim=8, depth=1, attention=attention)
    chosen = torch.arange(12)[None] == 7
    found = influence(model, 12, input_ids=torch.randint(5, (1, 12)), global_attention_mask=chosen)
    assert found[7] == set(range(12))
    assert found[2] == {1, 2, 3, 7}


@given(st.integers(1, 90), st.booleans(), st.integers(0, 2), st.integers(0, 4), st.integers(0, 9))
def test_bigbird_adds_exactly_so_many_distinct_random_blocks(length, causal, first, draws, seed):
    options = {"block_size": 4, "global_blocks": first, "random_blocks": draws, "seed": seed}
    for i, keys in enumerate(seen({"type": "bigbird", **options}, length, causal)):
        visible = range(i + 1 if causal else length)
        own, blocks = i // 4, {j // 4 for j in visible}
        near = {b for b in blocks if abs(b - own) <= (2 if causal else 1)}
        fixed = blocks if own < first else near | {b for b in blocks if b < first}
        found = {j // 4 for j in keys}
        assert keys == {j for j in visible if j // 4 in found}
        assert found >= fixed
        assert len(found - fixed) == min(draws, len(blocks - fixed))


def test_bigbird_draws_evenly_and_by_its_seed():
    options = {"type": "bigbird", "block_size": 1, "window_blocks": 1, "global_blocks": 0}
    rows = seen(options, 400, causal=False)
    drawn = [j for i, keys in enumerate(rows) for j in keys - {i}]
    assert np.histogram(drawn, 4, (0, 400))[0].tolist() == pytest.approx([300] * 4, rel=0.2)
    assert rows == seen(options, 400, causal=False) != seen(options | {"seed": 1}, 400, False)


@given(st.integers(1, 40), st.booleans(), st.integers(1, 3), st.integers(2, 5))
def test_lsh_is_the_union_of_windows_within_buckets(length, causal, hashes, window):
    keys = torch.randn(1, 1, length, 6, dtype=torch.float64)
    rotations = np.random.RandomState(0).standard_normal((hashes, 6, 3))
    expected = [set() for _ in range(length)]
    for rotation in rotations:
        rotated = keys[0, 0].numpy() @ rotation
        buckets = np.concatenate([rotated, -rotated], 1).argmax(1)
        for i in range(length):
            mates = np.flatnonzero(buckets == buckets[i]).tolist()
            at, (back, ahead) = mates.index(i), (window, 0) if causal else (window // 2,) * 2
            expected[i] |= set(mates[max(at - back, 0) : at + ahead + 1]) - {i}
    pattern = {"type": "lsh", "buckets": 6, "window": window, "hashes": hashes}
    assert seen(pattern, length, causal, keys) == [s or {i} for i, s in enumerate(expected)]


def test_a_neighbourhood_moves_inwards_at_the_border_and_cls_is_global():
    attention = {"type": "neighbourhood", "size": 3}
    model = tzoo.build("vit", image_size=(4, 5), patch_size=1, dim=8, depth=1, attention=attention)
    found = influence(model, 21, pixel_values=torch.randn(1, 3, 4, 5))

    def square(top, left):
        return {1 + 5 * (top + y) + left + x for y in range(3) for x in range(3)} | {0}

    assert found[0] == set(range(21))
    assert (found[1], found[1 + 7], found[20]) == (square(0, 0), square(0, 1), square(1, 2))


@pytest.mark.parametrize(("given_length", "prefix"), [(None, 3), (5, 5)])
def test_a_prefix_is_bidirectional_and_the_rest_causal(given_length, prefix):
    attention = {"type": "prefix", "length": 3}
    model = tzoo.build("decoder", vocab_size=5, dim=8, depth=1, attention=attention)
    found = influence(model, 8, input_ids=torch.randint(5, (1, 8)), prefix_lengths=given_length)
    assert found == [set(range(max(i + 1, prefix))) for i in range(8)]


def test_a_classifier_hears_the_far_end_through_a_narrow_window():
    attention = {"type": "sliding_window", "window": 2}
    model = tzoo.build("encoder", vocab_size=5, dim=8, depth=1, attention=attention, num_classes=2)
    ids = torch.zeros(2, 50, dtype=torch.long)
    ids[1, -1] = 1
    assert not torch.equal(*model(ids))
