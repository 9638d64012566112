"""Under bf16-true, small updates add up as they do in float32."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.training.runs import tiny, train, weights
from tzoo.core.errors import TzooError
from tzoo.training.rounding import CompensatedUpdates

OPTIMIZERS = {
    True: lambda weight: torch.optim.AdamW([weight], 2e-5, (0.9, 0.99), weight_decay=0.5),
    False: lambda weight: torch.optim.SGD([weight], 2e-5, weight_decay=0.5),
}


def step(optimizer, updates):
    updates.before_update()
    optimizer.step()
    updates.after_update()


@pytest.mark.parametrize("decoupled", OPTIMIZERS)
def test_weights_stay_within_one_rounding_of_float32s(decoupled):
    start = torch.cat([torch.randn(500), torch.tensor([0.0, 1.0, -1.0])]).bfloat16()
    short, full = start.clone().requires_grad_(), start.float().requires_grad_()
    ours, reference = OPTIMIZERS[decoupled](short), OPTIMIZERS[decoupled](full)
    updates, drift = CompensatedUpdates(ours, [decoupled], 2), torch.randn(503)
    for _ in range(500):
        short.grad = (drift + torch.randn(503)).bfloat16()
        full.grad = short.grad.float()
        step(ours, updates)
        reference.step()
    assert (short != start).float().mean() > 0.7
    assert ((short - full).abs() <= full.abs() / 256 + 5e-4).all()


@given(st.floats(-1e4, 1e4), st.floats(-1e-2, 1e-2))
def test_a_step_and_its_opposite_cancel(value, change):
    weight = torch.tensor([value]).bfloat16().requires_grad_()
    start, optimizer = weight.item(), torch.optim.SGD([weight], 1.0)
    updates = CompensatedUpdates(optimizer, [False], 2)
    for sign in (1, -1):
        weight.grad = torch.tensor([sign * change]).bfloat16()
        step(optimizer, updates)
    assert weight.item() == pytest.approx(start, abs=abs(change) * 1e-6 + 1e-37)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_norm_gains_move_as_under_mixed_precision(optimizer, data, tmp_path):
    def gains(precision):
        run = tiny(data, steps=40, optimizer=optimizer, precision=precision)
        found = weights(train(run, tmp_path / precision).folder)
        return torch.cat([v - 1 for k, v in found.items() if k.endswith("norm.weight")])

    found, expected = gains("bf16-true"), gains("bf16-mixed")
    assert (found - expected).norm() < 0.3 * expected.norm()


def test_what_would_still_lose_updates_is_refused(data, tmp_path):
    with pytest.raises(TzooError, match=r"betas: .* cannot fall"):
        train(tiny(data, precision="bf16-true", optimizer__betas=[0.9, 0.999]), tmp_path)
    with pytest.raises(TzooError, match="would drop this optimizer's small updates"):
        CompensatedUpdates(torch.optim.Adafactor([torch.ones(1, requires_grad=True)]), [None], 2)
