import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask

import tzoo
from tzoo.core import options
from tzoo.ops.attention import flex, reference, tiled, tiling
from tzoo.ops.attention.block_mask import BLOCK, block_mask
from tzoo.ops.attention.dispatch import KERNELS, choose, intercept, kernels_used
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.attention.scores import ScoreMod
from tzoo.ops.tokens import Tokens

CPU = torch.device("cpu")
PATTERNS = [
    "dense",
    {"type": "sliding_window", "window": 20},
    {"type": "longformer", "window": 6, "dilation": 3, "global_tokens": 2},
    {"type": "bigbird", "block_size": 8, "global_blocks": 1, "random_blocks": 2},
    {"type": "prefix", "length": 70},
    {"type": "lsh", "buckets": 4, "window": 6},
]
STATIC = PATTERNS[:-1]


@st.composite
def layouts(draw):
    """Two rows: plain, or packed with padding anywhere and scattered global tokens."""
    length = draw(st.sampled_from([1, 2, 63, 64, 65, 97, 200, 333]))
    if draw(st.booleans()):
        return Tokens.run(length, CPU)
    spot = st.integers(0, length)
    index = torch.arange(length)
    segments = torch.stack([1 + (index >= draw(spot)) + (index >= draw(spot)) for _ in range(2)])
    mask = torch.stack([(index < draw(spot)) | (index >= draw(spot)) for _ in range(2)])
    tokens = Tokens.of(segments, mask, segments)
    chosen = torch.stack([index == draw(spot) for _ in range(2)])[:, None]
    return tokens.with_global(chosen) if draw(st.booleans()) else tokens


def heads(length, key_heads=4, **kind):
    kind = {"dtype": torch.float64, "requires_grad": True} | kind
    return [torch.randn(2, count, length, 16, **kind) for count in (4, key_heads, key_heads)]


def relative_encoder():
    model = tzoo.build("encoder", vocab_size=2, dim=8, position="relative", init={"std": 1})
    return model.stack.position


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
@settings(max_examples=15)
@given(layouts(), st.booleans(), st.booleans(), st.booleans())
def test_every_kernel_equals_the_reference(pattern, tokens, causal, biased, grouped):
    pattern = options.choose("attention", pattern)
    q, k, v = heads(len(tokens), 2 if grouped and not pattern.reads_content else 4)
    encoder = relative_encoder().double()
    plan, upstream = AttentionPlan.of(pattern, causal, tokens, len(tokens), k), torch.randn_like(q)

    def results(name):
        out = KERNELS[name](q, k, v, plan, encoder.score_bias(CPU) if biased else None, 0.3, 0.0)
        inputs = [q, k, v, encoder.table.weight]
        return out, torch.autograd.grad(out, inputs, upstream, materialize_grads=True)

    expected = results("reference")
    for name in ("dense", "tiled"):
        torch.testing.assert_close(results(name), expected)


def soft_cap(scores, q, k, head):
    return 2 * torch.tanh(scores / 2)


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
@settings(max_examples=6)
@given(layouts(), st.booleans(), st.booleans(), st.sampled_from([8, 16, 24]))
def test_every_kernel_takes_a_score_function_and_any_value_width(
    pattern, tokens, causal, modified, width
):
    pattern, encoder = options.choose("attention", pattern), relative_encoder().double()
    q, k, _ = heads(len(tokens))
    v, upstream = torch.randn(2, 2, 4, len(tokens), width, dtype=torch.float64)
    gain = torch.rand(4, dtype=torch.float64, requires_grad=True)
    inputs = [q, k, v.requires_grad_(), encoder.table.weight, gain]
    plan = AttentionPlan.of(pattern, causal, tokens, len(tokens), k)

    def sharpened(scores, q, k, head):
        return scores * gain[head] + (q.position + 2 * k.position) % 3

    def results(name):
        change = ScoreMod([soft_cap, sharpened], [gain]) if modified else None
        out = KERNELS[name](q, k, v, plan, encoder.score_bias(CPU), 0.3, 0.0, change)
        return out, torch.autograd.grad(out, inputs, upstream, materialize_grads=True)

    expected = results("reference")
    for name in ("dense", "tiled"):
        torch.testing.assert_close(results(name), expected)


@pytest.mark.parametrize("pattern", PATTERNS[1::2], ids=str)
@settings(max_examples=5)
@given(layouts(), st.booleans())
def test_every_kernel_adds_sinks_to_the_denominator(pattern, tokens, causal):
    q, k, v = heads(len(tokens))
    sinks, upstream = torch.randn(4, dtype=torch.float64, requires_grad=True), torch.randn_like(q)
    plan = AttentionPlan.of(options.choose("attention", pattern), causal, tokens, len(tokens), k)

    def with_gradients(out):
        return out, torch.autograd.grad(out, [q, k, v, sinks], upstream, materialize_grads=True)

    exp = (q @ k.mT * 0.3).exp() * plan.mask
    expected = with_gradients(exp / (exp.sum(-1, keepdim=True) + sinks.exp()[:, None, None]) @ v)
    for name in ("reference", "dense", "tiled"):
        found = KERNELS[name](q, k, v, plan, None, 0.3, 0.0, None, sinks)
        torch.testing.assert_close(with_gradients(found), expected)


def test_the_reference_applies_a_score_function_before_the_mask():
    q, k, v = heads(9)
    capped = 2 * torch.tanh(q @ k.mT * 0.3 / 2) + torch.full((9, 9), -torch.inf).triu(1)
    found = reference.attend(q, k, v, window_plan(9), None, 0.3, 0, ScoreMod([soft_cap]))
    torch.testing.assert_close(found, capped.softmax(-1) @ v)


def test_calls_can_be_noted_and_sent_to_another_kernel():
    model, ids = tzoo.build("decoder", vocab_size=5, dim=8, depth=1), torch.ones(1, 4).long()
    with kernels_used(training=True) as trained, kernels_used(training=False) as evaluated:
        model(ids)
        with torch.no_grad(), intercept(lambda call, run: run(call._replace(kernel="tiled"))):
            model(ids)
    torch.no_grad()(model)(ids)
    assert (trained, evaluated) == (["dense"], ["tiled"])


def window_plan(length, window=20):
    pattern = options.choose("attention", {"type": "sliding_window", "window": window})
    return AttentionPlan.of(pattern, True, Tokens.run(length, CPU), length)


def test_the_reference_equals_torch_under_a_mask_made_by_hand():
    q, k, v = heads(50, 2)
    band = torch.ones(50, 50, dtype=torch.bool).tril().triu(-19)
    expected = F.scaled_dot_product_attention(q, k, v, band, enable_gqa=True)
    torch.testing.assert_close(reference.attend(q, k, v, window_plan(50), None, 0.25, 0), expected)


@pytest.mark.parametrize("kept_scores", [0, 2**26], ids=["recomputed", "kept"])
def test_tiled_dropout_has_the_gradient_of_its_own_masks(kept_scores, monkeypatch):
    monkeypatch.setattr(tiled, "KEPT_SCORES", kept_scores)
    plan = window_plan(150)

    def attend(*inputs):
        torch.manual_seed(1)
        return tiled.attend(*inputs, plan, None, 0.3, 0.4)

    assert torch.autograd.gradcheck(attend, heads(150), fast_mode=True)


def test_tiled_dropout_drops_weights_at_its_rate_and_rescales_the_rest():
    q, k, v = heads(4000)
    out = tiled.attend(q, k, v, window_plan(4000, window=1), None, 1.0, 0.25)
    dropped = (out == 0).all(-1)
    assert dropped.double().mean().item() == pytest.approx(0.25, abs=0.01)
    torch.testing.assert_close(out[~dropped], v[~dropped] / 0.75)


@pytest.mark.parametrize("pattern", PATTERNS[1:4], ids=str)
def test_sparse_work_grows_linearly(pattern):
    pattern = options.choose("attention", pattern)
    plans = (AttentionPlan.of(pattern, False, Tokens.run(n, CPU), n) for n in (2048, 16384))
    short, long = (tiling.cut(plan, torch.float32, 4).pairs for plan in plans)
    assert long < 10 * short


def test_a_long_sparse_input_never_gets_a_full_mask():
    q = heads(2048, dtype=torch.float32)[0]
    assert choose("auto", q, q, window_plan(2048), None, 0.0) == "tiled"
    assert choose("auto", q.detach(), q, window_plan(2048), None, 0.0) == "tiled"


def test_a_kernel_that_cannot_run_is_refused_not_replaced():
    model = tzoo.build("decoder", vocab_size=5, kernel="flex", depth=1)
    with pytest.raises(tzoo.TzooError, match="backward pass needs CUDA"):
        model(torch.zeros(1, 4, dtype=torch.long))


@pytest.mark.parametrize("pattern", STATIC, ids=str)
@settings(max_examples=8)
@given(layouts(), st.booleans())
def test_each_row_lists_the_blocks_that_torch_finds_from_every_pair(pattern, tokens, causal):
    plan = AttentionPlan.of(options.choose("attention", pattern), causal, tokens, len(tokens))
    allowed, found = plan.mask.expand(2, 1, -1, -1), block_mask(plan)
    expected = create_block_mask(lambda b, h, q, k: allowed[b, h, q, k], *allowed.shape, CPU, BLOCK)
    for kind in ("kv", "full_kv", "q", "full_q"):
        for name in (f"{kind}_num_blocks", f"{kind}_indices"):
            assert (getattr(found, name) == getattr(expected, name)).all(), name


@pytest.mark.parametrize(
    ("pattern", "device"),
    [
        # Each pattern is compiled anew, so the default run takes the window alone.
        (STATIC[1], "cpu"),
        *(pytest.param(it, "cpu", marks=pytest.mark.slow) for it in STATIC if it != STATIC[1]),
        *(pytest.param(it, "cuda", marks=pytest.mark.gpu) for it in STATIC),
    ],
    ids=str,
)
def test_flex_equals_the_reference(pattern, device):
    """On a CPU FlexAttention has only a forward pass."""
    trains, device = device == "cuda", torch.device(device)
    mask = torch.arange(400, device=device) >= torch.tensor([[0], [37]], device=device)
    plan = AttentionPlan.of(
        options.choose("attention", pattern), True, Tokens.of(mask.long(), mask), 400
    )
    inputs = heads(400, 2, dtype=torch.float32, device=device, requires_grad=trains)
    encoder = relative_encoder().to(device).requires_grad_(trains)

    def results(kernel):
        out = kernel.attend(
            *inputs, plan, encoder.score_bias(device), 0.3, 0.0, ScoreMod([soft_cap])
        )
        return out, trains and torch.autograd.grad(
            out.square().sum(), [*inputs, encoder.table.weight]
        )

    torch.testing.assert_close(results(flex), results(reference), atol=2e-3, rtol=2e-3)
