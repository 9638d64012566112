"""The native kernels against torch's own operators."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from tzoo.ops import int8, int8_planes, native, onednn
from tzoo.ops.cpu_graphs import record
from tzoo.ops.int8 import Int8Weight, scaled_linear

if not native.available():
    pytest.skip("torch has no GNU OpenMP here", allow_module_level=True)

from tzoo.ops.native import int8_product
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


def int8_operands(count, width, outputs):
    values = torch.randint(-127, 128, (outputs, width), dtype=torch.int8)
    return torch.randn(count, width), values, torch.rand(outputs) + 0.1, torch.randn(outputs)


@settings(deadline=None, max_examples=60)
@given(
    st.integers(1, 70),
    st.sampled_from([32, 96, 768, 8192]),
    st.integers(1, 50),
    st.sampled_from([0, 1e-20, 1, 1e30]),
    st.booleans(),
)
def test_the_integer_product_is_within_its_rounding(count, width, outputs, size, has_bias):
    x, values, scales, bias = int8_operands(count, width, outputs)
    x, bias, weight = size * x, size * bias, values.double() * scales[:, None]
    expected = F.linear(x.double(), weight, bias.double() if has_bias else None)
    half_steps = x.double().abs().amax(1, keepdim=True) / int8_planes.LARGEST_INPUT / 2
    for module in (int8_product, int8_planes)[: 1 + onednn.MULTIPLIES_INT8]:
        found = module.product(x, values, scales, bias if has_bias else None)
        assert ((found - expected).abs() <= 1.1 * half_steps * weight.abs().sum(1)).all()


def test_the_largest_integers_do_not_overflow_in_the_widest_row():
    width = int8._WIDEST_FOR_KERNEL
    values = torch.tensor([[127], [-128]], dtype=torch.int8).repeat(1, width)
    found = int8_product.product(torch.ones(1, width), values, torch.ones(2), None)
    torch.testing.assert_close(found, torch.tensor([[127.0, -128]]) * width)


def test_a_row_of_the_integer_product_has_the_same_bits_in_any_batch():
    x, *weights = int8_operands(91, 3072, 22)
    together = int8_product.product(x.view(7, 13, -1), *weights).flatten(0, 1)
    torch.set_num_threads(1)
    assert torch.equal(together, torch.stack([int8_product.product(it, *weights) for it in x]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_row(value):
    x, *weights = int8_operands(3, 64, 5)
    x[1, 7] = value
    assert int8_product.product(x, *weights).isfinite().sum(1).tolist() == [5, 0, 5]


@pytest.mark.parametrize("width", [512, 520, 8224])
@pytest.mark.parametrize("table", [False, True])
@each_type
def test_a_large_int8_weight_of_any_width_multiplies(width, table, dtype):
    weight = Int8Weight.of(torch.randn(515, width).to(dtype), table)
    x, bias = torch.randn(width, 9).to(dtype).T[None], torch.randn(1030).to(dtype)[::2]
    expected = F.linear(x.double(), weight[:].double(), bias.double())
    limit = (1e-4 if dtype == torch.float32 else 2e-2) * float(expected.abs().max())
    torch.testing.assert_close(weight.product(x, bias), expected.to(dtype), atol=limit, rtol=0)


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
    torch.testing.assert_close(traced(x), weight.product(x), atol=2e-3, rtol=0)


def test_torchs_transforms_see_all_of_a_large_int8_product():
    with torch.inference_mode(False), torch.no_grad():
        weight, x = Int8Weight.of(torch.randn(512, 512)), torch.randn(6, 512)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(weight.product(forward_ad.make_dual(x, x))).tangent
        for found in (
            tangent,
            torch.func.functionalize(weight.product)(x),
            torch.vmap(weight.product)(x),
            weight.product(torch._neg_view(-x)),
        ):
            torch.testing.assert_close(found, F.linear(x, weight[:]), atol=1e-2, rtol=0)


def test_without_numbas_compiler_torch_does_the_work(tmp_path):
    program = (
        "import torch, tzoo\n"
        "model = tzoo.quantize(tzoo.build('decoder', vocab_size=99, dim=512, depth=1))\n"
        "with torch.no_grad(): assert model(torch.tensor([[3]])).isfinite().all()"
    )
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)
