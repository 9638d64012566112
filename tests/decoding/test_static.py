"""The static step against the general one: on a CPU, on the simulated device, and on a GPU."""

import copy
import logging
from typing import ClassVar

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import tzoo
from tests.decoding.test_generate import NARROW, build
from tests.simulated import watch
from tzoo.blocks.cache import Cache
from tzoo.blocks.modifiers.base import Modifier
from tzoo.blocks.patterns.base import Pattern
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.decoding import static
from tzoo.decoding.options import Generation
from tzoo.decoding.rows import CHECK_EVERY
from tzoo.decoding.sampling import gumbel
from tzoo.ops import compiling

pytestmark = pytest.mark.filterwarnings("ignore::tzoo.CutOff")

IDS = torch.tensor([[3, 4, 5, 6, 7], [0, 0, 0, 8, 9], [0, 10, 11, 12, 13]])
WINDOW = {"type": "sliding_window", "window": 3}
KEYS = {"modifier": "modifiers"}
EVERYTHING = {
    "attention": [WINDOW, "dense", "gated_delta"],
    "position": ["rotary", "relative", "none"],
    "feedforward": ["moe", "gated"],
    **{"depth": 3, "kv_heads": 1, "modifiers": ["sinks", "value_residual"]},
}
RULES = {
    **{"no_repeat_ngram_size": 3, "repetition_penalty": 1.2, "encoder_repetition_penalty": 1.1},
    **{"encoder_no_repeat_ngram_size": 3, "bad_words_ids": [[5, 6]], "sequence_bias": [[[4], 1]]},
    **{"suppress_tokens": [7], "begin_suppress_tokens": [8], "forced_eos_token_id": 2},
    **{"exponential_decay_length_penalty": (5, 1.01), "eos_token_id": 2},
}
SEARCHES = {
    "greedy": {},
    "sampled": {"top_p": 0.9, "min_p": 0.01, "typical_p": 0.99, "eta_cutoff": 1e-3, "seed": 0},
    "beams": {"num_beams": 3},
    "sampled_beams": {"num_beams": 2, "temperature": 1.5, "seed": 0},
}


def blocks():
    yield pytest.param({"kv_heads": 1}, id="grouped_heads")
    yield pytest.param({"quantization": "int8"}, id="int8")
    for kind in ("attention", "projection", "modifier", "block", "position", "feedforward", "norm"):
        for name in registry.entries(kind):
            part = choose(kind, name)
            if not (getattr(part, "needs_grid", False) or getattr(part, "reads_content", False)):
                options = {KEYS.get(kind, kind): {"type": name, **NARROW.get(name, {})}}
                yield pytest.param(options, id=f"{kind}-{name}")


def written(model, ids=IDS, **options):
    return tzoo.generate(model, ids, ids > 0, **options).tolist()


def logits_and_tokens(model, **options):
    seen = []

    def note(ids, scores):
        seen.append(scores.clone())
        return scores

    tokens = written(model, logits_processor=[note], **options)
    return torch.stack(seen), tokens


def assert_same_steps(model, **options):
    expected = logits_and_tokens(model, **options | {"compile": None})
    logits, tokens = logits_and_tokens(model, **options, cache_implementation="static")
    assert tokens == expected[1]
    torch.testing.assert_close(logits, expected[0], atol=2e-4, rtol=1e-4)


@pytest.fixture
def compiler():
    """Counts the graphs that are compiled, and runs them as they were traced."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    with torch.compiler.set_stance("default", force_backend=counter):
        yield counter


@pytest.mark.parametrize("options", list(blocks()))
def test_every_block_gives_reordered_beams_the_logits_of_the_general_step(options):
    assert_same_steps(build(**options), num_beams=2, max_new_tokens=18)


@pytest.mark.parametrize("attention", ["dense", WINDOW, {**WINDOW, "window": 90}, "prefix"])
@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
def test_a_cache_grows_and_a_window_wraps_around(family, attention, monkeypatch):
    monkeypatch.setattr(static, "RESERVED", 1)
    assert_same_steps(build(family, attention=attention, depth=1), max_new_tokens=135)


@settings(max_examples=15)
@given(
    family=st.sampled_from(["decoder", "seq2seq"]),
    search=st.sampled_from(
        [*SEARCHES.values(), {"num_return_sequences": 3, "top_k": 5, "seed": 1}]
    ),
    limit=st.sampled_from([{"max_length": 16}, {"max_new_tokens": 21, "context": 9}]),
    ends=st.lists(st.integers(2, 22), max_size=3),
)
def test_rows_that_end_between_two_checks_change_no_token(family, search, limit, ends):
    torch.manual_seed(0)
    model = build(family, position="learned", max_length=15, depth=1)
    options = search | limit | {"eos_token_id": ends}
    assert written(model, cache_implementation="static", **options) == written(model, **options)


@pytest.mark.parametrize("search", SEARCHES)
def test_scores_that_are_not_finite_are_refused_at_the_next_check(search):
    model = build(position="learned")
    model.stack.position.table.weight.data[6] = torch.nan
    with pytest.raises(tzoo.TzooError, match="not finite"):
        written(model, cache_implementation="static", **SEARCHES[search])


def test_one_graph_serves_every_token_and_every_request_of_its_bucket(compiler):
    model = build("seq2seq", **EVERYTHING)
    assert_same_steps(model, compile=True, num_beams=2, max_new_tokens=20)
    written(model, IDS[:, 2:], compile=True, num_beams=2, max_new_tokens=5)
    written(model, IDS[:1], compile=True, num_beams=5, max_new_tokens=9)
    assert compiler.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", list(blocks()))
def test_every_block_is_one_graph(options, compiler):
    assert_same_steps(build(**options), compile=True, num_beams=2, max_new_tokens=6)
    assert compiler.frame_count == 1


@pytest.mark.slow
def test_inductor_writes_the_same_tokens():
    torch.compiler.reset()
    assert_same_steps(build("seq2seq", **EVERYTHING), compile=True, num_beams=2, max_new_tokens=20)


def test_sizes_fall_into_few_buckets_that_waste_less_than_half():
    sizes = range(1, 2**12 + 1)
    assert all(size <= static.bucket(size) < 1.5 * size for size in sizes)
    assert len(set(map(static.bucket, sizes))) == 24


def test_gumbel_noise_has_its_distribution_and_no_order():
    from scipy import stats

    noise = torch.stack([gumbel(torch.tensor([1, 2]), step, 20_000) for step in (0, 1)]).view(4, -1)
    assert stats.kstest(noise.flatten(), "gumbel_r").pvalue > 0.01
    assert (torch.cat([noise, noise[:1].roll(1)]).corrcoef() - torch.eye(5)).abs().max() < 0.03


class Smoothed(nn.Module):
    """Adds the input of two tokens ago. One of its new states is an old one."""

    grows = False

    def forward(self, x, context):
        states = context.cache.states if context.cache else {}
        old, older = states.get((context.layer, "smoothed"), [torch.zeros_like(x[:, :1])] * 2)
        line = torch.cat([older[:, -1:], old, x], 1)
        before = line[:, :-1] if self.grows else old if x.shape[1] == 1 else line[:, -2:-1]
        states[context.layer, "smoothed"] = line[:, -1:], before
        return x + line[:, :-2]


class Undeclared(Modifier):
    points = ("attention_input",)

    def build(self, stack, point):
        return Smoothed()


class Declared(Undeclared):
    static_decoding: ClassVar[bool] = True


class Inherited(Declared):
    pass


class EvenKeys(Pattern):
    def allows(self, q, k, causal):
        return k.position % 2 == 0


def test_a_users_pattern_is_static_and_any_other_part_if_it_says_so():
    tzoo.register("attention", "even_keys", EvenKeys)
    tzoo.register("modifier", "declared", Declared)
    assert_same_steps(build(attention="even_keys", modifiers="declared"), num_beams=2)


def test_a_state_that_changes_its_shape_is_named(monkeypatch):
    monkeypatch.setattr(Smoothed, "grows", True)
    tzoo.register("modifier", "declared", Declared)
    with pytest.raises(tzoo.TzooError, match=r"layer 0 changed from .*remove static_decoding"):
        written(build(modifiers="declared"), cache_implementation="static")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attention": "lsh"}, "reads the content"),
        ({"attention": "gru"}, "reads all earlier tokens again"),
        ({"modifiers": "inherited"}, "modifier Inherited does not declare static_decoding"),
        ({"kernel": "tiled"}, "kernel 'tiled'"),
        ({}, "has hooks"),
    ],
)
def test_a_static_step_that_cannot_be_had_is_refused_with_the_reason(options, reason):
    tzoo.register("attention", "gru", Gru)
    tzoo.register("modifier", "inherited", Inherited)
    model = build(**options)
    with tzoo.record(model, "hidden"), pytest.raises(tzoo.TzooError, match=reason):
        written(model, cache_implementation="static")


class Gru(nn.GRU):
    def __init__(self, dim):
        super().__init__(dim, dim, batch_first=True)


def on_both(model):
    return model, copy.deepcopy(model).cuda()


@pytest.mark.simulated
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
def test_a_device_replays_each_step_and_is_awaited_only_by_the_checks(family, search):
    host, device = on_both(build(family, **EVERYTHING if search == "greedy" else {"depth": 1}))
    syncs = []
    for length in (2 * CHECK_EVERY, 4 * CHECK_EVERY):
        options = (
            RULES | SEARCHES[search] | {"max_new_tokens": length, "min_new_tokens": length - 1}
        )
        with watch() as seen:
            output = tzoo.generate(device, IDS, IDS > 0, **options)
        assert output.tolist() == written(host, **options)
        assert seen.operators["graph_replay"] == length - 2  # all but the prompt and the warm-up
        syncs.append(seen.syncs)
    assert [*(syncs[1] - syncs[0]).values()] == [2]


@pytest.mark.simulated
@pytest.mark.parametrize("options", list(blocks()))
def test_every_block_is_captured(options):
    host, device = on_both(build(**options, depth=1 + ("modifiers" in options)))
    with watch() as seen:
        assert written(device, max_new_tokens=11) == written(host, max_new_tokens=11)
    assert seen.operators["graph_replay"] == 9


@pytest.mark.simulated
@pytest.mark.parametrize("card", ["T4", "H100"])
def test_a_step_with_grouped_heads_reaches_a_fused_kernel(card):
    model, cache = build(dim=64, kv_heads=1, depth=1).cuda().half(), Cache()
    with torch.no_grad():
        model(IDS.cuda(), cache=cache)
        step = static.StaticStep(model, cache, len(IDS), 20, Generation())
        with watch() as seen:
            step(IDS[:, 0].cuda())
    assert seen.kernels == {"sdpa:efficient"}
    assert not any(call.keyless_rows for call in seen.attention)


@pytest.mark.simulated
def test_a_model_without_a_static_step_takes_the_general_one():
    host, device = on_both(build(attention="lsh", depth=1))
    with watch() as seen:
        assert written(device, max_new_tokens=11) == written(host, max_new_tokens=11)
    assert not seen.operators["graph_replay"]


@pytest.mark.simulated
@pytest.mark.parametrize("means", ["compile", "capture"])
def test_what_fails_is_done_without_after_one_notice(means, monkeypatch):
    tries, notices = [], []

    def fail(*_):
        tries.append(means)
        raise RuntimeError("no compiler")

    def read_on_host(x, context):
        return x + 0 * x.sum().item()

    host, device = on_both(build(attention="linear", depth=1))
    monkeypatch.setattr(logging.getLogger("tzoo"), "handle", notices.append)
    if means == "compile":
        monkeypatch.setattr(static, "STEPS_TO_COMPILE", 15)
        monkeypatch.setattr(compiling, "compiled", lambda *_, **__: fail)
        monkeypatch.setattr(compiling, "missing_tool", lambda _: None)
    else:
        for model in (host, device):
            model.stack.blocks[0].feedforward.forward = read_on_host
    counts = []
    for _ in range(4):
        assert written(device, max_new_tokens=11) == written(host, max_new_tokens=11)
        counts.append(len(notices))
    assert counts == ([0, 0, 1, 1] if means == "compile" else [1, 1, 1, 1])
    assert ("no compiler" if means == "compile" else "capturing") in notices[0].getMessage()
    if means == "compile":
        assert len(tries) == 1
        with pytest.raises(tzoo.TzooError, match=r"compile: .*no compiler"):
            written(device, compile=True)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
def test_a_real_graph_writes_what_a_cpu_does(family, search, compile, caplog):
    host, device = on_both(build(family, **EVERYTHING).double())
    options = RULES | SEARCHES[search] | {"max_new_tokens": 40, "min_new_tokens": 20}
    assert written(device, compile=compile, **options) == written(host, **options)
    assert not caplog.records


@pytest.mark.gpu
def test_real_graphs_follow_growth_autocast_and_new_weights_and_leave_no_memory(caplog):
    model, held = build().cuda(), []
    for _ in range(3):
        with torch.autocast("cuda", torch.float16):
            first = written(model, max_new_tokens=12)
            assert written(model, max_new_tokens=12, cache_implementation="dynamic") == first
        model.double()
        expected = written(model, max_new_tokens=600, cache_implementation="dynamic")
        assert written(model, max_new_tokens=600) == expected
        model.float().stack.norm.weight.data.neg_()
        held.append(torch.cuda.memory_allocated())
    assert held[1] == held[2]
    assert not caplog.records
