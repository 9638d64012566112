import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tzoo.ops.normalize import normalize
from tzoo.ops.recurrence import fla
from tzoo.ops.recurrence.carry import carry
from tzoo.ops.recurrence.chunked import chunked
from tzoo.ops.recurrence.definition import Recurrence
from tzoo.ops.recurrence.dispatch import recur
from tzoo.ops.short_conv import causal_conv
from tzoo.ops.tokens import Tokens

quick = settings(max_examples=20, deadline=None, derandomize=True)


def plain(q, k, v, log_decay, strength, delta, starts, state):
    """The papers' formulas: S = decay * (I - beta k k') S + beta k v'."""
    q, k = (it.repeat_interleave(v.shape[2] // it.shape[2], 2) for it in (q, k))
    outputs = []
    for t in range(v.shape[1]):
        key, beta = k[:, t, :, :, None], strength[:, t, :, None, None]
        state = state * log_decay[:, t, :, None, None].exp()
        if starts is not None:
            state = state * ~starts[:, t, None, None, None]
        if delta:
            state = (torch.eye(key.shape[2]).to(key) - beta * key @ key.mT) @ state
        state = state + beta * key * v[:, t, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(2))
    return torch.stack(outputs, 1), state


def draw(length, delta, groups=2, sharers=2, resets=0.03, rate=0.1, widths=(5, 3), device="cpu"):
    heads, like = groups * sharers, {"dtype": torch.float64, "device": device}
    q, k = F.normalize(torch.randn(2, 2, length, groups, widths[0], **like), dim=-1)
    log_decay, strength = torch.rand(2, 2, length, heads, **like)
    starts = torch.rand(2, length, device=device) < resets if resets else None
    v = torch.randn(2, length, heads, widths[1], **like)
    inputs = Recurrence(q, k, v, -rate * log_decay, strength, delta, starts)
    return inputs, torch.randn(2, heads, *widths, **like)


def narrowed(inputs, dtype):
    return Recurrence(
        *(it.to(dtype) for it in inputs[:3]), *(it.float() for it in inputs[3:5]), *inputs[5:]
    )


def with_gradients(compute, inputs, state):
    leaves = [it.detach().requires_grad_() for it in (*inputs[:5], state)]
    results = compute(Recurrence(*leaves[:5], *inputs[5:]), leaves[5])
    weights = [torch.arange(it.numel(), device=it.device).view(it.shape).sin() for it in results]
    loss = sum((it * weight).sum() for it, weight in zip(results, weights, strict=True))
    return [*results, *torch.autograd.grad(loss, leaves)]


def by_formula(inputs, state):
    return plain(*inputs, state)


def expect_near(got, wanted, tolerance):
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@quick
@given(
    st.sampled_from([1, 2, 63, 64, 65, 150]),
    st.booleans(),
    st.integers(1, 2),
    st.integers(1, 3),
    st.sampled_from([0, 0.02, 0.5]),
    st.sampled_from([0, 0.1, 200]),
)
def test_chunks_equal_the_recurrence_in_outputs_states_and_gradients(
    length, delta, groups, sharers, resets, rate
):
    torch.manual_seed(length)
    inputs = draw(length, delta, groups, sharers, resets, rate)
    torch.testing.assert_close(with_gradients(recur, *inputs), with_gradients(by_formula, *inputs))


@pytest.mark.parametrize("delta", [False, True])
def test_bfloat16_does_not_drift_over_many_chunks_without_decay(delta):
    inputs, state = draw(4096, delta, groups=1, sharers=1, resets=0, rate=0, widths=(16, 16))
    got = recur(narrowed(inputs, torch.bfloat16), state.float())
    wanted = recur(inputs, state)
    expect_near([got[0][:, -64:], got[1]], [wanted[0][:, -64:], wanted[1]], 0.02)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_carry_has_first_and_second_derivatives(rows):
    shapes = (3, 2, rows, 3 if rows > 1 else 2), (3, 2, 3, 2), (2, 3, 2)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(carry, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(carry, inputs, fast_mode=True)


def test_normalize_equals_its_formula_to_the_second_derivative():
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    wanted = 2 * x / (x.square().sum(-1, keepdim=True) + 0.3).sqrt()
    torch.testing.assert_close(normalize(x, 0.3, 2), wanted)
    assert torch.autograd.gradcheck(normalize, (x, 0.3, 2))
    assert torch.autograd.gradgradcheck(normalize, (x, 0.3, 2))


@quick
@given(st.lists(st.integers(0, 2), min_size=1, max_size=12), st.integers(1, 5), st.booleans())
def test_the_convolution_treats_each_document_as_torch_treats_it_alone(ids, size, plain_row):
    segments = torch.tensor([ids, ids[::-1]])
    tokens = Tokens.of(segments) if plain_row else Tokens.of(segments, segment_ids=segments)
    shapes = (2, len(ids), 3), (3, size), (3,)
    x, weight, bias = leaves = [torch.randn(it).double().requires_grad_() for it in shapes]
    documents = tokens.segment[:, 0].expand(2, -1)
    wanted = 0 * (x + weight.sum() + bias)
    for row in range(2):
        for document in documents[row].unique().tolist():
            if document:
                inside = documents[row] == document
                line = F.pad(x[row, inside].T, (size - 1, 0))
                wanted[row, inside] = F.conv1d(line, weight[:, None], bias, groups=3).T
    got = causal_conv(x, weight, bias, tokens)[0] * (documents > 0)[..., None]
    results = [(y, torch.autograd.grad(y.sin().sum(), leaves)) for y in (got, wanted)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("delta", [False, True])
def test_flash_linear_attention_is_called_as_its_manual_says(monkeypatch, delta):
    def kernel(q, k, v, g, beta=None, *, scale, initial_state, output_final_state):
        assert q.shape[:3] == k.shape[:3] == v.shape[:3] == g.shape and output_final_state
        strength = torch.ones_like(g) if beta is None else beta
        return plain(q * scale, k, v, g, strength, beta is not None, None, initial_state)

    for package, name in (("gated_delta_rule",) * 2, ("simple_gla",) * 2):
        module = SimpleNamespace(**{f"chunk_{name}": kernel})
        monkeypatch.setitem(sys.modules, f"fla.ops.{package}", module)
    inputs = draw(20, delta, resets=0.2)
    torch.testing.assert_close(fla.scan(*inputs), by_formula(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("delta", [False, True])
def test_the_kernels_of_flash_linear_attention_equal_plain_torch(delta):
    pytest.importorskip("fla.ops")
    inputs, state = draw(333, delta, widths=(64, 128), device="cuda")
    narrow = narrowed(inputs, torch.bfloat16)
    assert fla.takes(narrow)
    got = with_gradients(recur, narrow, state.float())
    expect_near(got, with_gradients(chunked, inputs, state), 0.03)
