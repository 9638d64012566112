import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tzoo.ops import onednn
from tzoo.ops.int8 import Int8Weight

WAYS = ["operators", "widened"]


@pytest.fixture(scope="module", params=WAYS)
def way(request):
    """Each way of computing the product, as the only one that the machine offers."""
    if request.param == "operators" and not onednn.MULTIPLIES_INT8:
        pytest.skip("needs AVX-512 VNNI")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onednn, "MULTIPLIES_INT8", request.param == "operators")
        yield request.param


def formula(weight):
    matrix = weight.values.double() * weight.scales.double()[:, None]
    return matrix if weight.spreads is None else matrix * weight.spreads + weight.centres


@given(
    rows=st.integers(1, 14),
    inputs=st.sampled_from([1, 7, 63, 64, 65, 200]),
    outputs=st.sampled_from([1, 3, 4, 5, 130]),
    table=st.booleans(),
    biased=st.booleans(),
)
def test_a_product_is_that_of_the_rounded_matrix(way, rows, inputs, outputs, table, biased):
    torch.manual_seed(rows)
    weight = Int8Weight.of(torch.randn(outputs, inputs) + 1, table)
    x, bias = torch.randn(inputs, rows).T[None], torch.randn(outputs) if biased else None
    expected = F.linear(x.double(), formula(weight), bias.double() if biased else None)
    # Each input is off by at most half a step of 1 / (127 x 254) of its row's largest value.
    bound = x.abs().max() / 127 / 254 * formula(weight).abs().sum(1).max()
    assert (weight.product(x, bias) - expected).abs().max() <= bound + 1e-5


@given(
    rows=st.integers(1, 6),
    inputs=st.sampled_from([7, 32, 48, 96]),
    outputs=st.sampled_from([1, 3, 4, 5, 130]),
    table=st.booleans(),
    offset=st.sampled_from([0, 0, 1]),
)
def test_a_product_in_bfloat16_is_as_exact_as_that_type(way, rows, inputs, outputs, table, offset):
    weight = Int8Weight.of(torch.randn(outputs, inputs).bfloat16() + 1, table)
    x = torch.randn(rows * inputs + offset).bfloat16()[offset:].view(1, rows, inputs)
    bias = torch.randn(outputs).bfloat16()
    expected = F.linear(x.double(), formula(weight), bias.double())
    bound = F.linear(x.double().abs(), formula(weight).abs(), bias.double().abs()) / 64
    assert ((weight.product(x, bias) - expected).abs() <= bound).all()


def test_many_rows_on_several_threads_each_get_what_they_get_alone(way):
    weight, x = Int8Weight.of(torch.randn(70, 3000)), torch.randn(100, 3000)
    x[5] *= 1e6
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        together = weight.product(x)
    finally:
        torch.set_num_threads(before)
    alone = torch.stack([weight.product(row) for row in x])
    exact = way == "operators"
    assert ((together - alone).abs().amax(1) <= (0 if exact else 2e-4) * alone.amax(1)).all()


def test_an_outlier_leaves_the_other_channels_their_precision(way):
    matrix, x = torch.randn(50, 256), torch.randn(3, 256)
    matrix[:, 9], x[:, 9] = 0, 300  # with one plane, every other input would round to 0 or 1
    weight = Int8Weight.of(matrix)
    expected = x.double() @ formula(weight).T
    assert (weight.product(x) - expected).norm() < 0.01 * expected.norm()


def test_the_largest_sums_do_not_overflow(way):
    weight, x = Int8Weight.of(torch.ones(4, 30_000)), torch.ones(2, 30_000)
    torch.testing.assert_close(weight.product(x), torch.full((2, 4), 30_000.0), rtol=1e-4, atol=0)


@pytest.mark.parametrize("table", [False, True])
def test_zeros_stay_zeros_and_a_nan_stays_in_its_row(way, table):
    matrix, x = torch.randn(6, 20), torch.randn(3, 20)
    matrix[2], matrix[:, 4], x[0], x[1, 3] = 0, 0, 0, torch.nan
    weight = Int8Weight.of(matrix, table)
    found = weight.product(x)
    assert not found[0].any() and found[1].isnan().all() and found[2].isfinite().all()
    assert weight.product(x[:0]).shape == (0, 6)


def test_a_product_follows_weights_that_are_loaded_later(way):
    weight, other = (Int8Weight.of(torch.randn(8, 16)) for _ in range(2))
    x = torch.randn(2, 16)
    weight.product(x)
    weight.load_state_dict(other.state_dict())
    assert torch.equal(weight.product(x), other.product(x))


def test_an_input_of_another_width_is_refused():
    weight = Int8Weight.of(torch.randn(4, 8))
    for x, bias in ((torch.randn(2, 4), None), (torch.randn(2, 8), torch.randn(3))):
        with pytest.raises(RuntimeError, match=r"shapes|size"):
            weight.product(x, bias)


def test_each_channel_is_rounded_on_its_own_scale():
    matrix = torch.randn(5, 64) * 10.0 ** torch.arange(-2, 3)[:, None]
    weight = Int8Weight.of(matrix)
    assert weight.values.dtype == torch.int8
    assert ((weight[:] - matrix).abs() <= 0.501 * matrix.abs().amax(1, keepdim=True) / 127).all()


def test_a_tables_constant_column_survives_a_huge_activation():
    """GPT-2's output layer has such columns."""
    table, x = torch.randn(500, 64), torch.randn(64)
    table[:, 7], x[7] = -2 + torch.randn(500) / 200, 200
    plain, levelled = (Int8Weight.of(table, on).product(x) - table @ x for on in (False, True))
    assert levelled.std() < 0.1 < 0.5 < plain.std()


def test_gradients_pass_as_through_the_rounded_matrix():
    weight = Int8Weight.of(torch.randn(5, 9), table=True)
    x, bias = torch.randn(2, 3, 9, requires_grad=True), torch.randn(5, requires_grad=True)
    scale = torch.randn(2, 3, 5)
    ours = torch.autograd.grad(F.linear(x, weight, bias), (x, bias), scale)
    theirs = torch.autograd.grad(F.linear(x, formula(weight).float(), bias), (x, bias), scale)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.gpu
def test_a_gpu_gives_the_same_product():
    weight, x = Int8Weight.of(torch.randn(40, 64), table=True), torch.randn(3, 64)
    expected = weight.product(x)
    torch.testing.assert_close(weight.cuda().product(x.cuda()).cpu(), expected, rtol=0, atol=2e-3)
