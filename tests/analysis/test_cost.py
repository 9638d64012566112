from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import tzoo
from tzoo.analysis.cost import pairs
from tzoo.analysis.cost.counting import call_cost, run_cost
from tzoo.analysis.cost.pairs import allowed_pairs
from tzoo.blocks.patterns.base import Pattern
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.tokens import Tokens
from tzoo.training.config import read_run
from tzoo.training.setup import prepare

SIZES = {"dim": 32, "depth": 3, "heads": 4, "kernel": "reference"}
IDS = torch.randint(50, (2, 24), generator=torch.Generator().manual_seed(0))
SPARSE = [
    {"type": "sliding_window", "window": 37},
    {"type": "longformer", "window": 20, "dilation": 3, "global_tokens": 2},
    {"type": "lsh", "buckets": 4, "window": 8},
    "bigbird",
    "prefix",
    "dense",
]


def torch_count(model, backward, **inputs):
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(backward):
        output = model(**inputs)
        if backward:
            output.sum().backward()
    return counter.get_total_flops()


def assert_matches_torch(model, **inputs):
    with torch.no_grad():
        assert call_cost(model, **inputs).flops == torch_count(model, False, **inputs)
    assert call_cost(model, **inputs).flops == torch_count(model, True, **inputs)


def setup_of(**overrides):
    run = {
        "model": {"type": "decoder", "dim": 32, "depth": 2},
        "task": "causal_lm",
        "data": {"type": "copy", "length": 16},
        "train": {"batch_size": 4},
    }
    return prepare(read_run(run, {key.replace("__", "."): v for key, v in overrides.items()}))


@pytest.mark.parametrize("feedforward", registry.entries("feedforward"))
def test_dense_flops_equal_torchs_count_on_the_reference_kernel(feedforward):
    model = tzoo.build("encoder", vocab_size=50, head="lm", feedforward=feedforward, **SIZES)
    assert_matches_torch(model.double(), input_ids=IDS)  # in float32, experts' loads are padded


@pytest.mark.parametrize("stem", ["patch", "conv"])
def test_a_vits_flops_equal_torchs_count(stem):
    model = tzoo.build("vit", image_size=16, num_classes=3, stem=stem, kv_heads=2, **SIZES)
    assert_matches_torch(model, pixel_values=torch.randn(2, 3, 16, 16))


def test_shared_and_frozen_layers_are_counted_as_they_run():
    model = tzoo.build("encoder", vocab_size=50, **SIZES | {"depth": 4, "layer_groups": 2})
    model.embedding.requires_grad_(False)
    model.stack.blocks[0].requires_grad_(False)
    assert_matches_torch(model, input_ids=IDS)


@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
def test_a_causal_stack_is_not_charged_for_the_pairs_that_it_masks(family):
    model = tzoo.build(family, vocab_size=50, **SIZES)
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if family == "seq2seq" else {})
    masked = 3 * 2 * (24 * 23 // 2) * 4 * 32  # layers x rows x pairs x two products of width dim
    with torch.no_grad():
        assert call_cost(model, **inputs).flops == torch_count(model, False, **inputs) - masked


def test_dropout_leaves_nothing_uncounted():
    assert not run_cost(setup_of(model__dropout=0.1, model__dim=256, data__length=512)).uncounted


def test_only_active_experts_are_counted():
    def flops(experts):
        feedforward = {"type": "moe", "experts": experts, "top_k": 2}
        model = tzoo.build("encoder", vocab_size=50, feedforward=feedforward, **SIZES)
        with torch.no_grad():
            return call_cost(model, input_ids=IDS).flops

    assert flops(16) - flops(4) == 3 * IDS.numel() * 2 * 32 * 12  # the router's further outputs


@pytest.mark.parametrize("pattern", SPARSE, ids=str)
@given(causal=st.booleans(), length=st.integers(1, 300), border=st.integers(0, 300))
def test_pairs_counted_by_tile_are_those_of_the_whole_mask(pattern, causal, length, border):
    ids = torch.zeros(1, length, dtype=torch.long)
    segments = 1 + (torch.arange(length) >= border).long()[None] if border < length else None
    tokens, keys = Tokens.of(ids, None, segments), torch.randn(1, 2, length, 8)
    plan = AttentionPlan.of(choose("attention", pattern), causal, tokens, length, keys)
    assert allowed_pairs(plan) == pytest.approx(plan.mask.sum((2, 3)).double().mean().item())


def test_a_users_pattern_is_counted_from_its_definition():
    class EveryOther(Pattern):
        def allows(self, q, k, causal):
            return q.position % 2 == k.position % 2

    plan = AttentionPlan.of(EveryOther(), False, Tokens.run(200, torch.device("cpu")), 200)
    assert allowed_pairs(plan) == 200 * 100


def test_the_count_does_not_depend_on_the_kernel():
    window = {"type": "sliding_window", "window": 4}
    costs = [
        run_cost(setup_of(model__attention=window, model__kernel=kernel)).flops_per_token
        for kernel in ("reference", "tiled")
    ]
    allowed, scored = 16 * 4 - 6, 8
    per_row = (
        2 * (16 * 2 * 12 * 32**2 + allowed * 4 * 32)
        + scored * 2 * 32 * setup_of().options.vocab_size
    )
    assert costs == [3 * per_row / 16] * 2


def test_a_model_too_large_to_build_is_costed_and_the_random_state_kept():
    setup = setup_of(model__dim=8192, model__depth=80, model__heads=64)
    state = torch.get_rng_state()
    cost = run_cost(setup)
    assert cost.flops_per_token == pytest.approx(6 * cost.parameters, rel=0.01)
    assert cost.parameters == pytest.approx(12 * 80 * 8192**2, rel=0.01)
    assert torch.equal(state, torch.get_rng_state())


def test_activation_memory_is_what_autograd_keeps():
    setup = setup_of(train__batch_size=64)
    model, kept = setup.build_model(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        setup.run.task.loss(model, setup.batch("train", *setup.batches[0]), [])
    cost = run_cost(setup)
    held = sum(storage.nbytes() for storage in kept.values()) - cost.weight_bytes
    assert cost.activation_bytes == pytest.approx(held, rel=0.15)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x @ weight


@torch.library.custom_op("example::secret", mutates_args=())
def secret(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def sdpa(**how):
    return lambda module, x: F.scaled_dot_product_attention(*[x[:, None]] * 3, **how)[:, 0]


def own_cost(forward, make=nn.Identity, backward=False):
    """What a user's module adds, in one layer, for 2 rows of 24 tokens of width 32."""

    class Module(nn.Module):
        def __init__(self, forward):
            super().__init__()
            self.inner, self.call = make(), forward

        def forward(self, x, context):
            return self.call(self.inner, x)

    def work(forward):
        model = tzoo.build("encoder", vocab_size=50, **SIZES | {"depth": 1})
        model.stack.blocks[0].feedforward = Module(forward)
        with torch.set_grad_enabled(backward):
            return call_cost(model, input_ids=IDS)

    found = work(forward)
    return found.flops - work(lambda module, x: x).flops, found.uncounted


TOKENS, SQUARE, TRIANGLE = 48, 2 * 24 * 24, 2 * 24 * 25 // 2
LOWER = torch.ones(24, 24, dtype=torch.bool).tril()
LINEAR = partial(nn.Linear, 32, 32)
MULTI_HEAD = partial(nn.MultiheadAttention, 32, 4, batch_first=True)
MODULES = {
    "sdpa": (sdpa(), nn.Identity, 4 * SQUARE * 32),
    "causal": (sdpa(is_causal=True, dropout_p=0.1), nn.Identity, 4 * TRIANGLE * 32),
    "masked": (sdpa(attn_mask=LOWER), nn.Identity, 4 * TRIANGLE * 32),
    "multi_head": (
        lambda m, x: m(x, x, x, need_weights=False)[0],
        MULTI_HEAD,
        4 * SQUARE * 32 + TOKENS * 8 * 32**2,
    ),
    "einsum": (
        lambda m, x: torch.einsum("bik,bjk,bjd->bid", x, x, x),
        nn.Identity,
        4 * SQUARE * 32,
    ),
    "gru": (lambda m, x: m(x)[0], partial(nn.GRU, 32, 32, batch_first=True), TOKENS * 12 * 32**2),
    "lstm": (lambda m, x: m(x)[0], partial(nn.LSTM, 32, 32, batch_first=True), TOKENS * 16 * 32**2),
    "convolution": (
        lambda m, x: m(x.mT).mT,
        partial(nn.Conv1d, 32, 32, 3, padding=1, groups=4),
        TOKENS * 2 * 3 * 32 * 8,
    ),
    "float32": (lambda m, x: m(x.float()).to(x.dtype), LINEAR, TOKENS * 2 * 32**2),
    "function": (lambda m, x: Product.apply(x, m.weight), LINEAR, TOKENS * 2 * 32**2),
    "vector": (lambda m, x: x * (x @ m.bias)[..., None], LINEAR, TOKENS * 2 * 32),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_users_module_is_counted_by_its_formula(name):
    forward, make, flops = MODULES[name]
    assert own_cost(forward, make) == (flops, set())
    # A recurrence's first state needs no gradient.
    assert own_cost(forward, make, backward=True)[0] == pytest.approx(3 * flops, rel=0.01)


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (lambda m, x: secret(x), "example.secret"),
        (lambda m, x: torch.linalg.inv(x.mT @ x)[:, :24], "aten.linalg_inv_ex"),
        (lambda m, x: torch.from_numpy(x.detach().numpy()), "NumPy"),
    ],
)
def test_what_cannot_be_counted_is_named_and_refuses_a_budget_of_flops(forward, name):
    assert own_cost(forward)[1] == {name}
    cost = run_cost(setup_of())
    cost.require_counted()
    with pytest.raises(tzoo.TzooError, match=f"FLOPs of {name} cannot be counted"):
        replace(cost, uncounted=(name,)).require_counted()


@pytest.mark.parametrize("pattern", [*SPARSE[:2], "bigbird", "prefix"], ids=str)
def test_a_sample_of_queries_counts_the_pairs_of_a_long_input(pattern, monkeypatch):
    length = 20_000 if pattern != "prefix" else 17_000
    tokens = Tokens.run(length, torch.device("cpu"))
    plan = AttentionPlan.of(choose("attention", pattern), True, tokens, length)
    sampled = allowed_pairs(plan)
    monkeypatch.setattr(pairs, "EXACT_LENGTH", length)
    exact = length * (length + 1) / 2 if pattern == "prefix" else allowed_pairs(plan)
    assert sampled == pytest.approx(exact, rel=0.02)
