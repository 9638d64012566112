"""The native kernels against torch's own operators."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from tzoo.ops import int8_planes, native
from tzoo.ops.cpu_graphs import record
from tzoo.ops.int8 import Int8Weight, scaled_linear

if not native.available():
    pytest.skip("torch has no GNU OpenMP here", allow_module_level=True)

from tzoo.ops.native import planes
from tzoo.ops.native.lowering import Lowering

each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def three_threads():
    """An odd number, so that the shares are uneven."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    with torch.inference_mode():
        yield
    torch.set_num_threads(before)


class Counting:
    count = 0
    joined = staticmethod(Lowering.joined)

    def of(self, *call):
        lowered = Lowering.of(*call)
        self.count += lowered is not None
        return lowered


def assert_replays(function, *inputs, lowered=1):
    """At the recording, and again with new values, it gives what torch gives in float64."""
    lowering = Counting()
    twins = [it.clone() for it in inputs]
    found, replay = record(lambda: function(*inputs), lowering)
    assert lowering.count == lowered
    tolerance = 2e-2 if torch.bfloat16 in {it.dtype for it in (found, *inputs)} else 1e-5
    for _ in range(2):
        expected = function(*(it.double() if it.is_floating_point() else it for it in twins))
        limit = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(
            found.double(), expected.double(), atol=limit, rtol=0, equal_nan=True
        )
        twins = [(it.normal_() if it.is_floating_point() else it).clone() for it in inputs]
        found = replay()


def rotated(x, cos, sin):
    first, second = x.transpose(0, 1).chunk(2, -1)
    return (x.transpose(0, 1) * cos).addcmul_(torch.cat([second, first], -1), sin)


CALLS = {
    "add": (torch.add, 1, [(2, 3, 37), (3, 37)]),
    "scalars": (lambda x: x * 0.3 + 2, 2, [(5, 7)]),
    "by_row": (torch.mul, 1, [(4, 33), (4, 1)]),
    "relu": (F.relu, 1, [(70,)]),
    "silu": (lambda x: F.silu(x * 30), 2, [(1, 301)]),
    "gelu": (lambda x: F.gelu(x, approximate="tanh"), 1, [(1, 301)]),
    "rotation": (rotated, 3, [(3, 2, 10), (10,), (2, 1, 10)]),
    "rms_norm": (lambda x, w: torch.rms_norm(x, (19,), w, 1e-6), 1, [(2, 3, 19), (19,)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (19,), w, b), 1, [(3, 19), (19,), (19,)]),
    "no_bias": (lambda x, w: F.layer_norm(x, (19,), w, eps=0.5), 1, [(3, 19), (19,)]),
    "linear": (F.linear, 1, [(1, 1, 131), (517, 131), (517,)]),
    "fewer_outputs_than_threads": (F.linear, 1, [(40_000,), (2, 40_000)]),
    "between_calls_of_torch": (lambda x: (x.sin() + x).cos() * x.sin(), 2, [(3, 5)]),
    "strides": (lambda x: (x.sin().transpose(0, 1) * 2).transpose(0, 1).view(-1), 1, [(2, 3, 4)]),
    # These are left to torch.
    "several_rows": (F.linear, 0, [(2, 5), (3, 5)]),
    "transposed_weight": (lambda x, w: F.linear(x, w.T), 0, [(1, 5), (5, 3)]),
    "strided": (lambda x: x[:, ::2] + 1, 0, [(3, 8)]),
    "larger_second_operand": (torch.add, 0, [(4,), (3, 4)]),
    "alpha": (lambda x: torch.add(x, x, alpha=2), 0, [(4,)]),
    "exact_gelu": (F.gelu, 0, [(9,)]),
    "norm_of_two_axes": (lambda x, w: F.layer_norm(x, (3, 4), w), 0, [(3, 4), (3, 4)]),
    "cat_of_rows": (lambda x: torch.cat([x, x]), 0, [(3, 4)]),
    "overlap": (lambda x: x.addcmul_(x, x), 0, [(4,)]),
}


@each_type
@pytest.mark.parametrize("name", CALLS)
def test_a_lowered_replay_equals_torch(name, dtype):
    function, lowered, shapes = CALLS[name]
    assert_replays(function, *(torch.randn(it).to(dtype) for it in shapes), lowered=lowered)


@each_type
def test_an_int8_product(dtype):
    values = torch.randint(-127, 128, (301, 130), dtype=torch.int8)
    x, bias, scales = (torch.randn(size).to(dtype) for size in (130, 301, 301))
    assert_replays(lambda x, b, s: scaled_linear(x, values, b, s), x, bias, scales)


@each_type
@pytest.mark.parametrize("keys", [1, 13, 700])
@pytest.mark.parametrize("masked", [None, -torch.inf, torch.finfo().min / 2])
def test_attention(dtype, keys, masked):
    q, k = torch.randn(2, 3, 2, 12).to(dtype), torch.randn(2, keys, 3, 12).to(dtype).transpose(1, 2)
    term = masked and torch.randn(1, 3, 1, keys).index_fill(3, torch.arange(keys)[1::3], masked)

    def attend(q, k, v):
        own = term.double() if masked and q.dtype == torch.float64 else term
        return F.scaled_dot_product_attention(q, k, v, own, 0.0, scale=0.7)

    assert_replays(attend, q, k, torch.randn(2, 3, keys, 5).to(dtype))


def test_a_cache_is_written_where_its_index_then_points():
    cache, index, new = torch.zeros(1, 2, 6, 3), torch.tensor([0, 5]), torch.randn(1, 2, 2, 3)
    expected, lowering = cache.index_copy(2, index, new), Counting()
    _, replay = record(lambda: cache.index_copy_(2, index, new), lowering)
    index[0] = 3
    assert lowering.count == 1
    assert torch.equal(replay(), expected.index_copy(2, index, new))


def test_a_kernel_sees_a_change_to_what_it_read_before():
    def changes(x):
        y = x.sin()
        before = y + 1
        y[0].neg_()
        return before * (y + 1)

    assert_replays(changes, torch.randn(2, 3), lowered=3)


def test_each_replay_has_a_result_of_its_own():
    x = torch.ones(3)
    first, replay = record(lambda: x + 1, Lowering)
    x.zero_()
    assert (replay().tolist(), first.tolist()) == ([1] * 3, [2] * 3)


EXTREMES = [0, 1e-40, 87, -87, 89, -89, 3e38, -3e38, torch.inf, torch.nan, 1.00390625, 1.01171875]


def test_extreme_values_keep_their_meaning():
    x = torch.tensor(EXTREMES)
    for function in (F.silu, F.relu, lambda x: x.to(torch.bfloat16)):
        found, _ = record(lambda: function(x), Lowering)  # noqa: B023
        torch.testing.assert_close(found, function(x), atol=1e-30, rtol=1e-6, equal_nan=True)


@settings(deadline=None, max_examples=25)
@given(st.integers(1, 40), st.integers(1, 700), st.sampled_from([0, 1e-35, 1, 1e30]), st.booleans())
def test_the_planes_of_int8_have_the_same_bits_as_torchs(count, width, size, has_bias):
    rows, sums = size * torch.randn(count, width), torch.randn(2 * count, width)
    bias = torch.randn(width) if has_bias else None
    (found, steps), expected = planes.split(rows), int8_planes.split(rows)
    assert torch.equal(found, expected[0])
    assert torch.equal(steps, expected[1])
    assert torch.equal(planes.join(sums.clone(), steps, bias), int8_planes.join(sums, steps, bias))


def test_nan_in_a_row_of_int8_spoils_its_step():
    assert planes.split(torch.tensor([[1, torch.nan, 2], [1, 2, 3]]))[1].isnan().sum() == 1


def test_a_small_model_never_loads_numba():
    program = (
        "import sys, torch, tzoo\n"
        "model = tzoo.quantize(tzoo.build('decoder', vocab_size=99, dim=64, depth=2))\n"
        "tzoo.generate(model, torch.tensor([[3]]), max_new_tokens=60)\n"
        "sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_kernels_result_that_is_reshaped_in_place_has_no_replay():
    x = torch.randn(3, 3)
    found, replay = record(lambda: (x * 2).transpose_(0, 1).sin(), Lowering)
    assert torch.equal(found, (x * 2).T.sin())
    assert replay is None


def test_a_tracer_sees_all_of_a_large_int8_product():
    weight, x = Int8Weight.of(torch.randn(512, 512)), torch.randn(3, 512)
    traced = make_fx(lambda x: weight.product(x))(torch.randn(3, 512))
    assert torch.equal(traced(x), weight.product(x))


def test_without_numbas_compiler_torch_does_the_work(tmp_path):
    program = (
        "import torch, tzoo\n"
        "model = tzoo.quantize(tzoo.build('decoder', vocab_size=99, dim=512, depth=1))\n"
        "with torch.no_grad(): assert model(torch.tensor([[3]])).isfinite().all()"
    )
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)
