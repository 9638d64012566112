"""Which kernel each case reaches on CUDA, and that it equals the formula without a wait.

Each runs on the simulated device, and with `-m gpu` on a real card.
"""

import copy
import logging
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tzoo
from tests.simulated import CUDA, watch
from tzoo.core.options import choose
from tzoo.ops import compiling
from tzoo.ops.attention import flex, reference
from tzoo.ops.attention.dispatch import KERNELS, intercept, kernels_used
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens

WINDOW = {"type": "sliding_window", "window": 40}
LONGFORMER = {"type": "longformer", "window": 40, "global_projections": True}
BIGBIRD = {"type": "bigbird", "block_size": 16}
LSH = {"type": "lsh", "buckets": 4, "window": 8}
FLASH, EFFICIENT, VARLEN, FLEX = "sdpa:flash", "sdpa:efficient", "varlen:flash", "flex:triton"
# card, family, layout, length, options, the kernels
CASES = [
    ("A100", "decoder", "running", 300, {"kv_heads": 1}, {FLASH}),
    ("A100", "decoder", "one document", 300, {}, {FLASH}),
    ("H100", "decoder", "packed", 300, {"kv_heads": 1}, {VARLEN}),
    ("H100", "encoder", "padded", 300, {"num_classes": 3}, {VARLEN}),
    ("H100", "decoder", "running", 300, {"attention": WINDOW}, {VARLEN}),
    ("H100", "encoder", "packed", 100, {"attention": WINDOW, "modifiers": "sinks"}, {VARLEN}),
    ("H100", "decoder", "running", 100, {"modifiers": "sinks"}, {VARLEN}),
    ("H100", "seq2seq", "padded", 40, {"kv_heads": 1}, {VARLEN, EFFICIENT}),
    ("H100", "decoder", "gaps", 300, {}, {FLEX}),
    ("H100", "decoder", "gaps", 40, {"position": "relative"}, {EFFICIENT}),
    ("H100", "encoder", "padded", 40, {"position": "relative"}, {EFFICIENT}),
    ("H100", "encoder", "packed", 300, {"position": "relative"}, {FLEX}),
    ("H100", "decoder", "packed", 300, {"modifiers": ["softcap", "sinks"]}, {FLEX}),
    ("H100", "decoder", "packed", 300, {"attention": "prefix", "position": "alibi"}, {FLEX}),
    ("H100", "encoder", "padded", 300, {"attention": LONGFORMER}, {FLEX, EFFICIENT}),
    ("H100", "encoder", "packed", 300, {"attention": BIGBIRD}, {FLEX}),
    ("H100", "decoder", "packed", 40, {"attention": "top_k"}, {EFFICIENT}),
    ("H100", "encoder", "padded", 1030, {"attention": LSH, "num_classes": 3}, set()),  # tiled
    ("T4", "decoder", "packed", 300, {"kv_heads": 1}, {EFFICIENT}),
    ("T4", "decoder", "running", 1030, {"attention": WINDOW}, {FLEX}),
]


def name_of(case):
    card, family, layout, length, options, _ = case
    names = (it["type"] if isinstance(it, dict) else it for it in options.values())
    return "-".join(map(str, (card, family, layout, length, *names)))


each_case = pytest.mark.parametrize(
    ("card", "family", "layout", "length", "options", "kernels"), CASES, ids=map(name_of, CASES)
)
on_both = pytest.mark.parametrize(
    "real",
    [
        pytest.param(False, marks=pytest.mark.simulated, id="simulated"),
        pytest.param(True, marks=pytest.mark.gpu, id="gpu"),
    ],
)


def build(family="decoder", **options):
    sizes = {"vocab_size": 11, "dim": 32, "heads": 2, "depth": 1, "init": {"std": 0.2}}
    return tzoo.build(family, **sizes | options).train()


def batch(layout, length, family="decoder", rows=2):
    ids, column, row = torch.randint(11, (rows, length)), torch.arange(length), torch.arange(rows)
    text = {"input_ids": ids} | {
        "running": {},
        "one document": {"segment_ids": torch.ones_like(ids)},
        "packed": {"segment_ids": 1 + (column > 20 + row[:, None]) + (column > length - 9)},
        "padded": {"attention_mask": column < length - row[:, None] * length // 2},
        "gaps": {"attention_mask": (column + row[:, None]) % 7 > 0},
    }[layout]
    if family == "seq2seq":
        text |= {f"decoder_{name}": value for name, value in text.items()}
    return text


def step(model, given, dtype=None):
    """The output, and all gradients as one vector."""
    device = next(model.parameters()).device
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        out = model(**{name: upload(value, device) for name, value in given.items()}).float()
    found = torch.autograd.grad(out.sin().sum(), [*model.parameters()], materialize_grads=True)
    return out, torch.cat([gradient.flatten() for gradient in found])


def assert_near(found, expected, share):
    for one, other in zip(found, expected, strict=True):
        assert (one.cpu() - other.cpu()).norm() <= share * other.norm().item()


@on_both
@each_case
def test_each_case_reaches_its_kernel(real, card, family, layout, length, options, kernels):
    model, given = build(family, **options), batch(layout, length, family)
    # Rounding would change which keys these two patterns choose.
    dtype = None if options.get("attention") in (LSH, "top_k") else torch.float16
    on_device = copy.deepcopy(model).to(CUDA)
    with nullcontext() if real else watch() as seen:
        found = step(on_device, given, dtype)
    with intercept(lambda call, proceed: proceed(call._replace(kernel="reference"))):
        assert_near(found, step(model, given), 0.01 if dtype else 0.002)
    if not real:
        assert (seen.kernels, dict(seen.syncs)) == (kernels, {})
        assert not any(call.keyless_rows for call in seen.attention)


@pytest.mark.gpu
@each_case
def test_compiled_layers_equal_plain_ones(card, family, layout, length, options, kernels):
    model = build(family, **options).to(CUDA)
    dtype = None if options.get("attention") in (LSH, "top_k") else torch.float16
    batches = [batch(layout, length + more, family) for more in (0, 5, 11)]
    expected = [step(model, given, dtype) for given in batches]
    model.compile_blocks()
    for given, wanted in zip(batches, expected, strict=True):
        assert_near(step(model, given, dtype), wanted, 0.01)


@pytest.mark.simulated
def test_cudnn_gets_one_shape_and_no_mask():
    model = build(position="learned").to(CUDA)
    with watch() as seen:
        for layout, length in [("running", 24), ("running", 30), ("gaps", 24), ("running", 24)]:
            step(model, batch(layout, length), torch.bfloat16)
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            model(upload(batch("running", 24)["input_ids"], CUDA))
        with sdpa_kernel(SDPBackend.MATH):
            step(model, batch("gaps", 24), torch.bfloat16)
    backends = [call.backend for call in seen.attention]
    assert backends == ["cudnn", "flash", "efficient", "cudnn", "flash", "math"]


@pytest.mark.simulated
def test_flex_skips_each_rows_own_blocks_and_masks_few():
    ids = torch.zeros(2, 512, dtype=torch.long)
    documents = 1 + (torch.arange(512) >= torch.tensor([[128], [256]]))
    with watch() as seen:
        step(build().to(CUDA), {"input_ids": ids, "segment_ids": documents})
    # Rows have 3 and 2 blocks under a diagonal, and 4 on it, of their 16.
    assert seen.attention[-1].blocks == (5, 8, 19)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("attention", "kernel"), [("dense", VARLEN), (WINDOW, VARLEN), (BIGBIRD, FLEX)], ids=str
)
def test_attention_dropout_stays_on_a_fused_kernel(attention, kernel):
    model = build("encoder", attention=attention, dropout=0.1).to(CUDA)
    with watch() as seen:
        found = step(model, batch("padded", 300), torch.bfloat16)
    assert (seen.kernels, dict(seen.syncs)) == ({kernel}, {})
    assert found[1].isfinite().all()


@on_both
@pytest.mark.parametrize("kernel", ["flex", "varlen"])
def test_dropout_with_sinks_is_the_formula_with_independent_draws(real, kernel):
    """The values are the identity, so the output shows which weights were kept."""
    size, rate, dtype = 64, 0.3, torch.float16
    mask = upload(torch.arange(size) < torch.tensor([[size], [50]]), CUDA)
    plan = AttentionPlan.of(choose("attention", "dense"), False, Tokens.of(mask, mask), size)
    q, k, upstream = torch.randn(3, 2, 4, size, size).to(CUDA, dtype).unbind()
    v, sinks = torch.eye(size).repeat(2, 4, 1, 1).to(CUDA, dtype), torch.randn(4).to(CUDA) + 3
    inputs = [it.requires_grad_() for it in (q, k, v, sinks)]
    out = KERNELS[kernel](q, k, v, plan, None, 0.1, rate, None, sinks)
    weights = reference.weights(reference.scores(q, k, plan, None, 0.1), sinks)
    expected = (weights * (out != 0) / (1 - rate)).to(dtype) @ v
    found, wanted = ([it, *torch.autograd.grad(it, inputs, upstream)] for it in (out, expected))
    assert_near([it.float() for it in found], [it.float() for it in wanted], 0.01)
    dropped = (out[0] == 0).cpu().float() - rate
    assert abs(dropped.mean()) < 0.015
    for axis in range(3):
        assert abs((dropped * dropped.roll(1, axis)).mean()) < 0.008
    corners = dropped * dropped.roll(1, 1)
    assert abs((corners * corners.roll(1, 2)).mean()) < 0.002


def refuse_to_compile(function, **_):
    def run(*arguments):
        raise RuntimeError("out of resource: shared memory")

    return run


@pytest.mark.simulated
@pytest.mark.parametrize("card", ["T4"])
@pytest.mark.parametrize("cause", ["Triton", "C compiler", "Python.h", "shared memory"])
def test_auto_does_without_flex_where_it_cannot_compile(card, cause, monkeypatch):
    target, name, value = {
        "Triton": (compiling, "find_spec", lambda name: None),
        "C compiler": (compiling.shutil, "which", lambda name: None),
        "Python.h": (compiling.Path, "exists", lambda path: False),
        "shared memory": (torch, "compile", refuse_to_compile),
    }[cause]
    model, notices = build(attention=WINDOW, depth=2), []
    given = batch("running", 1030, rows=1)
    expected = step(model, given)
    model.to(CUDA)
    monkeypatch.setattr(logging.getLogger("tzoo"), "handle", notices.append)
    monkeypatch.setattr(target, name, value)
    with kernels_used(training=True) as used, watch() as seen:
        found = step(model, given)
    assert_near(found, expected, 1e-4)
    assert (used, dict(seen.syncs)) == (["tiled"], {})
    assert [cause in notice.getMessage() for notice in notices] == [True]
    with pytest.raises(tzoo.TzooError, match=f"{cause}.*Use kernel: auto"):
        step(build(kernel="flex").to(CUDA), given)


@pytest.mark.simulated
def test_auto_does_without_flex_where_only_the_pattern_cannot_compile(monkeypatch):
    def refuse(*arguments):
        tries.append(arguments)
        raise torch._dynamo.exc.TorchDynamoException("no reductions in a mask")

    model, notices, tries = build("encoder", attention=BIGBIRD, depth=2), [], []
    given = batch("padded", 300)
    expected = step(model, given)
    monkeypatch.setattr(logging.getLogger("tzoo"), "handle", notices.append)
    monkeypatch.setattr(flex, "_failures", {})
    monkeypatch.setattr(flex, "_flex", refuse)
    with kernels_used(training=True) as used:
        assert_near(step(model.to(CUDA), given), expected, 1e-4)
    assert (used, len(tries)) == (["dense"], 1)
    assert ["no reductions" in notice.getMessage() for notice in notices] == [True]
    with pytest.raises(tzoo.TzooError, match=r"no reductions.*Use kernel: auto"):
        step(build("encoder", attention=BIGBIRD, kernel="flex").to(CUDA), given)


@pytest.mark.simulated
def test_padded_prompts_reach_varlen():
    model, given = build().to(CUDA, torch.bfloat16), batch("padded", 40)
    with watch() as seen:
        tzoo.generate(model, given["input_ids"], given["attention_mask"], max_new_tokens=1)
    assert seen.kernels == {VARLEN}


@on_both
def test_varlen_takes_heads_that_a_convolution_left_with_tokens_last(real):
    mask = upload(torch.arange(24)[None] < 20, CUDA)
    plan = AttentionPlan.of(choose("attention", "dense"), True, Tokens.of(mask, mask), 24)
    q, k, v = torch.randn(3, 1, 2, 16, 24).to(CUDA, torch.float16).mT
    found, expected = (KERNELS[it](q, k, v, plan, None, 0.2, 0) for it in ("varlen", "reference"))
    assert_near([found.float()], [expected.float()], 0.01)
