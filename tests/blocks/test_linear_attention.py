import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import tzoo
from tzoo.blocks.cache import Cache
from tzoo.ops.tokens import Tokens


def build(family="decoder", **options):
    options = {"attention": "linear", "init": "xavier", **options}
    return tzoo.build(family, vocab_size=11, dim=16, depth=1, heads=4, **options)


def by_the_formula(layer, x, tokens, causal, rotary):
    """Equation 19 of RoFormer, over all pairs, with rotations as complex numbers."""
    q, k, v = (
        part.unflatten(-1, (-1, 4)).transpose(1, 2).repeat_interleave(16 // part.shape[-1], 1)
        for part in layer.qkv(x).split(layer.qkv.sections, -1)
    )
    q, k = F.elu(q) + 1, F.elu(k) + 1
    angle = tokens.position[..., None] * torch.tensor([1, 0.01]).double() * rotary
    turned_q, turned_k = (torch.complex(*y.chunk(2, -1)) * (1j * angle).exp() for y in (q, k))
    sees = tokens.segment[..., None] == tokens.segment[..., None, :]
    sees = sees.tril() if causal else sees
    above = ((turned_q @ turned_k.conj().mT).real * sees) @ v
    below = (q @ k.mT * sees).sum(-1, keepdim=True) + 1e-6
    return layer.output((above / below).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("family", ["decoder", "encoder"])
@given(
    runs=st.lists(st.tuples(st.integers(1, 150), st.booleans()), min_size=1, max_size=5),
    rotary=st.booleans(),
    kv_heads=st.sampled_from([1, 2, 4]),
)
def test_chunks_equal_the_formula_under_any_padding_and_packing(family, runs, rotary, kv_heads):
    model = build(family, position="rotary" if rotary else "none", kv_heads=kv_heads).double()
    row = torch.cat([torch.full((n,), (i + 1) * real) for i, (n, real) in enumerate(runs)])
    segments = torch.stack([row, row.flip(0)])
    tokens = Tokens.of(segments, None, None if segments.eq(1).all() else segments)
    x = torch.randn(2, len(row), 16, dtype=torch.float64, requires_grad=True)
    layer, real = model.stack.blocks[0].attention, (segments > 0)[..., None]
    ours = layer(x, model.stack.plan(x, tokens)[0]) * real
    wanted = by_the_formula(layer, x, tokens, family == "decoder", rotary) * real
    torch.testing.assert_close(ours, wanted, atol=1e-5, rtol=1e-5)
    gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, wanted)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_the_state_has_a_fixed_size_and_follows_reordered_rows():
    model, cache, ids = build().eval(), Cache(), torch.randint(11, (2, 200))
    model(ids[:, :3], cache=cache)
    size = cache.nbytes
    model(ids[:, 3:199], cache=cache)
    assert 0 < size == cache.nbytes
    rows = torch.tensor([1, 1, 0])
    cache.select(rows)
    torch.testing.assert_close(model(ids[rows, 199:], cache=cache), model(ids[rows])[:, 199:])


@torch.no_grad()
def test_the_state_keeps_counting_in_bfloat16():
    model, cache = build(position="none").bfloat16().eval(), Cache()
    ids = torch.ones(1, 4096, dtype=torch.long)
    model(ids, cache=cache)
    before = cache.states[0, "linear"][1]
    model(ids[:, :1], cache=cache)
    torch.testing.assert_close(cache.states[0, "linear"][1], before * 4097 / 4096)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"position": "alibi"}, "position bias"),
        ({"position": "relative"}, "position bias"),
        ({"attention_dropout": 0.1}, "no weights to drop"),
        ({"attention_scale": 1.0}, "a scale cancels"),
        ({"kernel": "tiled"}, "kernel: auto"),
    ],
)
def test_options_of_a_softmax_are_refused(options, reason):
    with pytest.raises(tzoo.TzooError, match=reason):
        build(**options)


def test_global_tokens_are_refused_but_a_cls_token_is_not():
    model, ids = build("encoder", num_classes=2), torch.ones(1, 4, dtype=torch.long)
    assert model(ids, torch.tensor([[0, 1, 1, 1]])).shape == (1, 2)
    with pytest.raises(tzoo.TzooError, match="global_attention_mask"):
        model(ids, global_attention_mask=torch.tensor([[0, 0, 1, 0]]))
