import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.training.runs import tiny
from tzoo.core import registry
from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.training.muon import MuonWithAdamW, orthogonalize
from tzoo.training.optimizers import Optimizer
from tzoo.training.setup import prepare

MUON = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.1}


@pytest.mark.parametrize("bf16", [True, False])
@pytest.mark.parametrize(
    ("shape", "sections"),
    [
        ((16, 16), [16]),
        ((48, 16), [48]),
        ((16, 48), [16]),
        ((48, 16), [16] * 3),
        ((32, 16), [16, 8, 8]),
    ],
)
def test_muon_equals_torchs_on_each_fused_map(shape, sections, bf16, monkeypatch):
    monkeypatch.setattr("tzoo.training.muon.has_fast_bf16", lambda _: bf16)
    start = torch.randn(2, *shape)
    ours = [matrix.clone().requires_grad_() for matrix in start]
    theirs = [part.clone().requires_grad_() for matrix in start for part in matrix.split(sections)]
    group = {"params": ours, "sections": [sections] * 2, "iterations": 5, **MUON}
    optimizers = MuonWithAdamW([group]), torch.optim.Muon(theirs, **MUON)
    for _ in range(4):
        for matrix in ours:
            matrix.grad = torch.randn(shape)
        for part, grad in zip(
            theirs, [g for m in ours for g in m.grad.split(sections)], strict=True
        ):
            part.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    moved, expected = (torch.cat(each) - start.flatten(0, 1) for each in (ours, theirs))
    assert (moved - expected).norm() < 0.04 * expected.norm()  # torch's iterates in bf16


@given(st.integers(1, 12), st.integers(0, 12), st.integers(0, 99))
def test_orthogonalizing_applies_the_quintic_to_each_singular_value(rows, more, seed):
    generator = torch.Generator().manual_seed(seed)
    matrices = torch.randn(3, rows, rows + more, dtype=torch.float64, generator=generator)
    u, values, v = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(matrices, 5), u @ values.diag_embed() @ v)


def test_muon_takes_the_blocks_matrices_and_leaves_the_rest_to_adamw(data):
    model = prepare(tiny(data)).build_model()
    other = copy.deepcopy(model)
    adamw = {"lr": 0.01, "weight_decay": 0.3}
    muon = choose("optimizer", {"type": "muon", "adamw": adamw}).build(model)
    plain = choose("optimizer", {"type": "adamw", **adamw}).build(other)
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours)
        muon.step()
        plain.step()
    matrices = {p for block in model.blocks() for p in block.parameters() if p.ndim == 2}
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        assert torch.equal(ours, theirs) == (ours not in matrices)
    assert [12, 12, 12] in muon.param_groups[0]["sections"]


@pytest.mark.parametrize("name", registry.entries("optimizer"))
def test_decay_spares_vectors_and_the_state_is_as_large_as_promised(name, data):
    model = prepare(tiny(data)).build_model()
    options = choose("optimizer", {"type": name, "weight_decay": 0.5})
    optimizer, before = options.build(model), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for now, old in zip(model.parameters(), before.parameters(), strict=True):
        assert torch.equal(now, old) == (now.ndim == 1 or not old.any())
    held = [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    assert sum(value.numel() for value in held) == options.state_size(model)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"type": "constant"}, {0: 0.1, 9: 1, 109: 1}),
        ({"type": "linear"}, {4: 0.5, 10: 1, 60: 0.5, 109: 0.01}),
        ({"type": "linear", "hold": 0.5}, {60: 1, 85: 0.5}),
        ({"type": "cosine", "floor": 0.2}, {10: 1, 35: 0.6 + 0.4 * math.sqrt(0.5), 60: 0.6}),
        ({"type": "inverse_sqrt"}, {9: 1, 39: 0.5, 89: 1 / 3}),
        ({"type": "constant", "warmup": 0.2}, {10: 0.5, 21: 1}),
        ({"type": "constant", "warmup": 0}, {0: 1}),
    ],
)
def test_schedules_pass_through_known_points(schedule, expected):
    built = choose("schedule", {"warmup": 10} | schedule)
    assert {step: built.factor(step, 110) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize("name", registry.entries("schedule"))
@given(steps=st.integers(1, 60), warmup=st.integers(0, 80) | st.floats(0, 0.99))
def test_every_step_has_a_rate_that_rises_then_falls(name, steps, warmup):
    schedule = choose("schedule", {"type": name, "warmup": warmup})
    factors = [schedule.factor(step, steps) for step in range(steps)]
    peak = factors.index(max(factors))
    assert min(factors) > 0 and max(factors) <= 1
    assert factors[:peak] == sorted(factors[:peak])
    assert factors[peak:] == sorted(factors[peak:], reverse=True)


@pytest.mark.parametrize(
    ("given", "suggested", "rates"),
    [
        ("adamw", None, [1e-3]),
        ("adamw", 5e-5, [5e-5]),
        ({"type": "adamw", "lr": 0.5}, 5e-5, [0.5]),
        ("sgd", None, [0.1]),
        ("sgd", 5e-5, [5e-3]),
        ("muon", None, [0.02, 3e-3]),
        ("muon", 3e-5, [2e-4, 3e-5]),
        ({"type": "muon", "lr": 0.5}, 3e-5, [0.5, 3e-5]),
        ({"type": "muon", "adamw": {"lr": 0.5}}, None, [0.02, 0.5]),
    ],
)
def test_only_unset_rates_follow_the_suggestion(given, suggested, rates, data):
    options, model = choose("optimizer", given), prepare(tiny(data)).outline.to_empty(device="cpu")
    for each in [options.settled(suggested).settled(1.0), *[options] * (suggested is None)]:
        assert [*dict.fromkeys(group["lr"] for group in each.build(model).param_groups)] == rates


def test_an_optimizer_that_declares_its_rate_keeps_it():
    class Own(Optimizer):
        lr: float = 0.3

        def build(self, model): ...

    assert Own().settled(5e-5).lr == 0.3


def test_decay_and_muon_go_by_roles_but_not_in_format_1(data):
    model = prepare(tiny(data)).build_model()
    block = next(iter(model.blocks()))
    block.table, block.mixing = nn.Embedding(3, 4), nn.Parameter(torch.ones(2, 2))
    block.roles = {"mixing": "other"}
    muon = choose("optimizer", {"type": "muon", "weight_decay": 0.5})

    def decays(options):
        groups = options.build(model).param_groups
        found = {p: group["weight_decay"] for group in groups for p in group["params"]}
        return found[block.table.weight], found[block.mixing]

    assert decays(muon) == (0.01, 0)
    assert decays(muon.as_format_1()) == (0.5, 0.5)


def test_a_warm_up_must_end_within_the_run():
    for warmup, steps in [(10, 10), (0.9, 1), (4000, None), (4000, 0)]:
        choose("schedule", {"type": "linear", "warmup": warmup}).check(steps)
    with pytest.raises(TzooError, match=r"4,000 steps of warm-up outlast the run's 10.*0\.25%"):
        choose("schedule", {"type": "linear", "warmup": 4000}).check(10)
