import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tzoo.ops import cross_entropy
from tzoo.ops.compiling import Compiler


def problem(rows, classes, width=8, dtype=torch.float64):
    shapes = (rows, width), (classes, width), (classes,)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return inputs, torch.randint(classes, (rows,))


def with_gradients(loss, inputs):
    return loss, torch.autograd.grad(0.5 * loss, inputs)


def plain(inputs, targets, smoothing=0.0):
    loss = F.cross_entropy(F.linear(*inputs), targets, reduction="sum", label_smoothing=smoothing)
    return with_gradients(loss, inputs)


@given(st.sampled_from([0, 1, 5, 513]), st.sampled_from([1, 7, 8193]), st.sampled_from([0, 0.1]))
def test_loss_and_gradients_equal_torch(rows, classes, smoothing):
    inputs, targets = problem(rows, classes)
    found = with_gradients(cross_entropy.summed_loss(*inputs, targets, smoothing), inputs)
    torch.testing.assert_close(found, plain(inputs, targets, smoothing))


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-5), (True, 3e-2)])
def test_narrower_types_stay_close(autocast, tolerance):
    inputs, targets = problem(600, 8200, 16, torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss, gradients = with_gradients(cross_entropy.summed_loss(*inputs, targets, 0.1), inputs)
    expected, exact = plain([x.double() for x in inputs], targets, 0.1)
    for found, wanted in zip([loss, *gradients], [expected, *exact], strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize(("target", "loss", "gradient"), [(0, 0, -3.35e-4), (2, 208, -1)])
def test_bf16_keeps_the_gradient_of_a_sure_answer_and_the_loss_of_a_hopeless_one(
    target, loss, gradient
):
    logits = torch.tensor([[8.0, 0, -200]], dtype=torch.bfloat16, requires_grad=True)
    found = cross_entropy.summed_loss(logits, torch.eye(3), None, torch.tensor([target]), 0)
    found.backward()
    assert found.item() == pytest.approx(loss, abs=1e-3, rel=2e-5)  # exp(8) is rounded
    assert logits.grad[0, target].item() == pytest.approx(gradient, rel=0.01)


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("z_loss", [0, 0.3])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)]
)
def test_a_cap_and_z_loss_follow_their_formulas(cap, z_loss, smoothing, dtype, tolerance):
    inputs, targets = problem(30, 37, dtype=dtype)
    wide = [x.double() for x in inputs]
    logits = cap * (F.linear(*wide) / cap).tanh() if cap else F.linear(*wide)
    plain = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    _, exact = with_gradients(plain + z_loss * logits.logsumexp(1).square().sum(), wide)
    loss = cross_entropy.summed_loss(*inputs, targets, smoothing, cap=cap, z_loss=z_loss)
    for found, wanted in zip(
        [loss, *with_gradients(loss, inputs)[1]], [plain, *exact], strict=True
    ):
        assert (found - wanted).norm() < tolerance * wanted.norm()


def test_bf16_keeps_a_small_z_loss():
    """It scales the probabilities by 1.002, which bfloat16 would round to 1."""
    features, weight = torch.ones(256, 1), torch.linspace(5, 6, 64)[:, None]
    features = (features + torch.rand(256, 1)).requires_grad_()
    targets = torch.randint(64, (256,))

    def pull(z_loss, dtype):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = cross_entropy.summed_loss(features, weight, None, targets, 0, z_loss=z_loss)
        return torch.autograd.grad(loss, features)[0].sum()

    narrow, wide = (pull(1e-4, it) - pull(0, it) for it in (torch.bfloat16, torch.float32))
    assert narrow.item() == pytest.approx(wide.item(), rel=0.3)


def test_scores_give_each_loss_and_prediction():
    inputs, targets = problem(700, 8200)
    logits = F.linear(*inputs)
    expected = F.cross_entropy(logits, targets, reduction="none"), logits.argmax(-1)
    torch.testing.assert_close(cross_entropy.scores(*inputs, targets), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("offset", [-200, -48, 0, 44, 120])
@pytest.mark.parametrize("first_row", [0, 550])
def test_logits_far_from_zero_change_nothing(dtype, offset, first_row):
    """As GPT-2's are. From `first_row` on, so that a later chunk may be the first to have them."""
    classes = 8200
    whole = torch.randint(-3, 4, (600, 3)).float(), torch.randint(-1, 2, (classes, 3)).float()
    features = F.pad(whole[0], (0, 1))
    features[first_row:, -1] = offset  # small whole numbers, which every type holds exactly
    inputs = [features, F.pad(whole[1], (0, 1), value=1), torch.zeros(classes)]
    inputs, targets = [x.requires_grad_() for x in inputs], torch.randint(classes, (600,))
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss, gradients = with_gradients(cross_entropy.summed_loss(*inputs, targets, 0), inputs)
    expected, exact = plain([x.double() for x in inputs], targets)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)
    for found, wanted in zip(gradients, exact, strict=True):
        assert (found - wanted).norm() < 2e-2 * wanted.norm()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-5), (True, 3e-2)])
def test_the_compiled_loss_equals_torch(backend, autocast, tolerance):
    inputs, targets = problem(600, 8200, 16, torch.float32)
    torch.compiler.reset()
    with (
        torch.compiler.set_stance("default", force_backend=backend),
        torch.autocast("cpu", torch.bfloat16, enabled=autocast),
    ):
        loss = cross_entropy.summed_loss(*inputs, targets, 0.1, Compiler("The loss", False))
    loss, gradients = with_gradients(loss, inputs)
    expected, exact = plain([x.double() for x in inputs], targets, 0.1)
    for found, wanted in zip([loss, *gradients], [expected, *exact], strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", [-1, 7])
def test_a_target_that_is_no_class_is_refused(target, dtype):
    inputs, _ = problem(1, 7, dtype=dtype)
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|DATA bounds|bounds)"):
        cross_entropy.summed_loss(*inputs, torch.tensor([target]), 0)


def test_the_weight_gradient_in_float16_passes_the_largest_float16():
    """GPT-2's last states have a channel near 300, and a step has 5 rows of 1,024 tokens."""
    features, weight = torch.randn(5120, 8), 0.01 * torch.randn(64, 8)
    features[:, 0] += 300
    inputs = [x.requires_grad_() for x in (features, weight, torch.zeros(64))]
    targets = torch.randint(4, (5120,))
    with torch.autocast("cpu", torch.float16):
        _, gradients = with_gradients(cross_entropy.summed_loss(*inputs, targets, 0), inputs)
    _, exact = plain([x.double() for x in inputs], targets)
    assert exact[1].abs().max() > torch.finfo(torch.float16).max
    for found, wanted in zip(gradients, exact, strict=True):
        assert (found - wanted).norm() < 1e-2 * wanted.norm()
