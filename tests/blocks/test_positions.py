import math

import pytest
import torch

import tzoo
from tzoo.ops.tokens import Tokens

CPU = torch.device("cpu")


def encoder(position, family="decoder", **options):
    options = {"vocab_size": 5, "dim": 16, "depth": 1, "heads": 2} | options
    return tzoo.build(family, position=position, **options).stack.position


def biases(position, length):
    tokens = Tokens.run(length, CPU)
    return position.score_bias(CPU)(tokens.as_queries(), tokens.as_keys())


@pytest.mark.parametrize("dim", [6, 7])
def test_sinusoids_follow_the_formula_at_any_length(dim):
    offsets = encoder("sinusoidal", dim=dim, heads=1)(
        torch.zeros(1, 5001, dim), Tokens.run(5001, CPU)
    )
    for at in (0, 3, 5000):
        angles = (at / 10_000 ** (2 * (i // 2) / dim) for i in range(dim))
        expected = [(math.cos if i % 2 else math.sin)(angle) for i, angle in enumerate(angles)]
        assert offsets[0, at].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_rotary_multiplies_pairs_of_channels_by_a_complex_phase(fraction):
    x, pairs = torch.randn(1, 2, 40, 8), int(4 * fraction)
    rotate = encoder({"type": "rotary", "fraction": fraction}).rotation(
        Tokens.run(40, CPU), x.dtype
    )
    angles = torch.arange(40.0)[:, None] * 10_000 ** -(torch.arange(pairs) / pairs)
    turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.exp(1j * angles)
    expected = torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)
    torch.testing.assert_close(rotate(x), expected)


def test_two_dimensional_rotary_scores_depend_only_on_the_offset():
    position = tzoo.build("vit", image_size=8, dim=8, heads=1, position="rotary_2d").stack.position
    rows, columns = (torch.tensor([[axis]]) for axis in ([0, 1, 5, 6, 2], [0, 2, 3, 5, 1]))
    tokens = Tokens.run(5, CPU).marked(row=rows, column=columns)
    q, k = torch.randn(2, 1, 1, 1, 8).expand(-1, -1, -1, 5, -1)
    rotate = position.rotation(tokens, q.dtype)
    scores = (rotate(q) @ rotate(k).mT)[0, 0].numpy()
    assert scores[0, 1] == pytest.approx(scores[2, 3], abs=1e-5)  # one down and two right
    assert scores[0, 1] != pytest.approx(scores[0, 4], abs=1e-3)  # two down and one right


@pytest.mark.parametrize("heads", [1, 4, 6, 12])
def test_alibi_slopes_equal_those_of_bloom(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    slopes = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    found = biases(encoder("alibi", heads=heads, head_dim=4), 8)[0, :, 7, 2]
    torch.testing.assert_close(found, -5 * slopes)


@pytest.mark.parametrize("family", ["encoder", "decoder"])
def test_relative_buckets_equal_those_of_t5(family):
    from transformers.models.t5.modeling_t5 import T5Attention

    position, at = encoder("relative", family), torch.arange(300)
    buckets = T5Attention._relative_position_bucket(at - at[:, None], family == "encoder")
    assert torch.equal(biases(position, 300)[0], position.table(buckets).permute(2, 0, 1))


@pytest.mark.parametrize("name", ["sinusoidal", "rotary"])
def test_positions_past_256_stay_distinct_in_bf16(name):
    position, tokens = encoder(name).bfloat16(), Tokens.run(2000, CPU)
    x = torch.ones(1, 2000, 16, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        rotate = position.rotation(tokens, x.dtype) or torch.clone
        placed = rotate(position(x, tokens)[:, None, :, :8])
    assert len(placed[0, 0].float().unique(dim=0)) == 2000
