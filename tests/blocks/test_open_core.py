"""Parts written outside the package follow their formulas, and combine with all others."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tzoo
from tzoo.blocks import skipping
from tzoo.blocks.cache import Cache
from tzoo.ops.tokens import Tokens

OUTSIDE = Path(__file__).with_name("outside")
CAP = {"type": "cap", "cap": 0.7}
ALL = {"modifiers": ["gate", CAP, "first_values", "conv"], "block": "two_norms"}
WINDOW = {"type": "sliding_window", "window": 4}
REWRITTEN = {"type": "wrapped", "module": "attention"}
MIXERS = [
    "dense",
    WINDOW,
    {"type": "longformer", "window": 3, "dilation": 2, "global_projections": True},
    {"type": "bigbird", "block_size": 2, "global_blocks": 1, "random_blocks": 1},
    {"type": "lsh", "buckets": 2, "window": 3},
    {"type": "prefix", "length": 3},
    {"type": "top_k", "k": 3},
    {"type": "segment_memory", "segment": 3, "memory": 4},
    ["linear", "dense"],
    ["wrapped", "dense"],
    ["cacheless", "dense"],
]
MODELS = [
    *({"attention": mixer, **ALL} for mixer in MIXERS),
    *({"attention": mixer, "projection": "low_rank", "kv_heads": 1} for mixer in MIXERS[:3]),
    {"attention": ["linear", WINDOW], "projection": "low_rank", "qk_norm": True},
    {"attention": WINDOW, "projection": "low_rank", **ALL},
    {"attention": REWRITTEN, "position": "learned"},
    {"feedforward": "recurrent"},
    {"position": ["rotary", "relative", "learned"], "attention": [WINDOW, "dense"]},
    {"layer_groups": 1, "attention": "cacheless", "modifiers": ["conv"]},
]
every_model = pytest.mark.parametrize("options", MODELS, ids=str)
IDS = torch.randint(11, (2, 19), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def outside():
    tzoo.add_registry(OUTSIDE / "registry.yaml")


def build(family="decoder", **options):
    sizes = {"vocab_size": 11, "dim": 16, "heads": 2, "depth": 3, "init": "xavier"}
    return tzoo.build({"type": family, **sizes, **options}).double()


def gradients(model, output):
    return torch.autograd.grad(output.sin().sum(), [*model.parameters()], materialize_grads=True)


@pytest.mark.parametrize(
    "name", ["output_gate", "soft_cap", "value_residual", "sandwich", "causal_conv"]
)
def test_each_part_takes_at_most_25_lines(name):
    assert len((OUTSIDE / f"{name}.py").read_text().splitlines()) <= 25


def test_the_five_parts_together_follow_their_formulas():
    model = build(position="none", **ALL)
    x, first = model.embedding.table(IDS), None

    def convolved(block, point, x):
        taps = block.modifiers[point].conv.taps.T[:, None]
        return x + F.conv1d(F.pad(x.mT, (3, 0)), taps, groups=16).mT

    for block in model.blocks():
        attention, h = block.attention, convolved(block, "attention_input", block.attention_norm(x))
        q, k, v = attention.qkv(h).view(2, 19, 3, 2, 8).permute(2, 0, 3, 1, 4)
        first = v if first is None else first
        scores = 0.7 * (q @ k.mT / 8**0.5 / 0.7).tanh() + torch.full((19, 19), -torch.inf).triu(1)
        heads = (scores.softmax(-1) @ (v + first) / 2).transpose(1, 2).flatten(2)
        gated = heads * attention.modifiers.heads.gate.gate(h).sigmoid()
        x = x + block.output_norms.attention(attention.output(gated))
        h = convolved(block, "feedforward_input", block.feedforward_norm(x))
        x = x + block.output_norms.feedforward(block.feedforward(h, None))
    torch.testing.assert_close(model(IDS), model.stack.norm(x) @ model.embedding.table.weight.T)


@every_model
@pytest.mark.parametrize("family", ["decoder", "encoder"])
def test_each_document_gives_what_it_gives_alone(family, options):
    model = build(family, **options)
    segments = torch.tensor([[0] * 2 + [1] * 5 + [0] + [1] * 4 + [2] * 7, [1] * 7 + [0] * 12])
    found = model(IDS, segment_ids=segments)
    for row, number in ((0, 1), (0, 2), (1, 1)):
        own = segments[row] == number
        torch.testing.assert_close(found[row, own], model(IDS[row, own][None])[0])


@every_model
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_decoding_equals_the_full_pass(options, padded):
    model, cache, rows = build(**options).eval(), Cache(), torch.tensor([1, 1, 0])
    mask = torch.arange(19) >= torch.tensor([[0], [2 * padded]])
    mask[0, 8] = not padded
    wanted = model(IDS, mask)[rows]
    model(IDS[:, :6], mask[:, :6], cache=cache)
    cache.select(rows)
    for new in (slice(6, 7), slice(7, 10), *(slice(n, n + 1) for n in range(10, 19))):
        found, real = model(IDS[rows, new], mask[rows, new], cache=cache), mask[rows, new]
        torch.testing.assert_close(found[real], wanted[:, new][real])


@every_model
def test_kernels_checkpointing_and_skipping_change_no_gradient(options, monkeypatch):
    mask = torch.arange(19) < torch.tensor([[19], [11]])
    targets = IDS.where(mask & (IDS % 2 == 0), -100)

    def outcome(model):
        loss = model.loss(input_ids=IDS, attention_mask=mask, targets=targets)
        return loss, gradients(model, loss)

    plain, other = (build(kernel=kernel, **options) for kernel in ("reference", "tiled"))
    other.load_state_dict(plain.state_dict())
    wanted = outcome(plain)
    for block in other.blocks():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    monkeypatch.setattr(skipping, "_WORTH_SKIPPING", 1)
    monkeypatch.setattr(skipping, "_COPY_COST", 0)
    torch.testing.assert_close(outcome(other), wanted)


@pytest.mark.parametrize("family", ["seq2seq", "vit"])
def test_the_other_families_take_them_and_keep_them_when_saved(family, tmp_path):
    options = {"dim": 16, "depth": 2, "heads": 2, "projection": "low_rank", **ALL}
    if family == "vit":
        inputs = [torch.randn(2, 3, 16, 16)]
        options |= {"image_size": 16, "attention": {"type": "neighbourhood", "size": 2}}
    else:
        inputs, options = [IDS, None, IDS[:, :5]], options | {"vocab_size": 11}
    model = tzoo.build(family, position=["learned", "rotary"], **options).eval()
    assert all(gradient.any() for gradient in gradients(model, model(*inputs)))
    tzoo.save(model, tmp_path / "model")
    for same in (tzoo.load(tmp_path / "model"), copy.deepcopy(model)):
        torch.testing.assert_close(same(*inputs), model(*inputs))


def test_a_modifier_is_added_to_trained_weights(tmp_path):
    tzoo.save(build(depth=1), tmp_path / "model")
    model = tzoo.load(tmp_path / "model", modifiers=["gate"])
    assert list(model.changes) == ["stack.blocks.0.attention.modifiers.heads.gate.gate.weight"]


@pytest.mark.parametrize("shift", [False, True])
@torch.no_grad()
def test_a_feedforward_is_reread_only_if_it_mixes_tokens(shift):
    model, cache = build(feedforward={"type": "undeclared", "shift": shift}), Cache()
    steps = [model(token, cache=cache) for token in IDS.split(1, 1)]
    torch.testing.assert_close(torch.cat(steps, 1), model(IDS))
    assert bool(cache.states) == shift


def test_a_compressed_cache_holds_the_latents_alone():
    cache = Cache(19)
    torch.no_grad()(build(projection="low_rank"))(IDS, cache=cache)
    assert cache.nbytes == 3 * 2 * 19 * 6 * 8  # layers, rows, tokens, rank, bytes


def test_each_layer_has_its_own_position_scheme():
    model = build("encoder", depth=2, position=["none", "alibi"])
    with tzoo.record(model, "scores") as values:
        model(torch.ones(1, 5, dtype=torch.long))
    flat, sloped = (values[f"stack.{layer}.attention.scores"][0, 0, 0] for layer in range(2))
    torch.testing.assert_close(flat.diff(), torch.zeros(4).double())
    torch.testing.assert_close(sloped.diff(), torch.full((4,), -1 / 16).double())


def test_build_is_told_its_layer_and_a_context_cannot_be_changed():
    model = build(attention=["dense", "linear"], position=["rotary", "none", "none"])
    layer = pickle.loads(pickle.dumps(model.options.at_layer(1, causal=True)))
    found = layer.layer, layer.dim, layer.mixer.entry().name, layer.position.entry().name
    assert found == (1, 16, "linear", "none")
    context = model.stack.plan(torch.zeros(1, 2, 16), Tokens.run(2, IDS.device))[2]
    with pytest.raises(AttributeError, match="pass_on"):
        context.layer = 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "linear", "modifiers": ["cap"]}, "no layer has the point scores"),
        ({"attention": "wrapped", "modifiers": ["gate"]}, "no layer has the point heads"),
        ({"attention": "lsh", "projection": "low_rank"}, "takes a projection"),
        ({"block": "two_norms", "norm_position": "post"}, "its own norms"),
        ({"position": ["rotary"] * 4}, "lists 4"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(tzoo.TzooError, match=message):
        build(**options)


@pytest.mark.parametrize("change", [ALL, {"modifiers": ["conv"], "attention": "wrapped"}], ids=str)
def test_variants_share_first_values_beside_parts_that_draw_their_own(change):
    def weights(**options):
        torch.manual_seed(3)
        return build(**options).state_dict()

    plain, variant = weights(modifiers=["conv"]), weights(**change)
    common = plain.keys() & variant.keys()
    assert any("taps" in name for name in common)
    assert all(plain[name].equal(variant[name]) for name in common)


def test_a_plain_rewrite_of_attention_starts_and_skips_as_the_built_in_one(monkeypatch):
    options = {"dim": 64, "depth": 4, "init": "normal", "position": "learned", "num_classes": 2}
    torch.manual_seed(1)
    ours = build("encoder", **options)
    torch.manual_seed(1)
    rewritten = build("encoder", attention=REWRITTEN, **options)
    maps = rewritten.stack.blocks[0].attention.module
    deviations = [it.weight.std().item() for it in (maps.q, maps.k, maps.v, maps.output)]
    assert deviations == pytest.approx([0.02] * 3 + [0.02 / 8**0.5], rel=0.05)
    assert not maps.q.bias.any()
    assert maps.output.weight.equal(ours.stack.blocks[0].attention.output.weight)
    monkeypatch.setattr(skipping, "_WORTH_SKIPPING", 1)
    monkeypatch.setattr(skipping, "_COPY_COST", 0)
    counts = []
    for model in (ours, rewritten):
        with FlopCounterMode(display=False) as counter:
            model(IDS, torch.arange(19) < torch.tensor([[19], [5]]))
        counts.append(counter.get_flop_counts()["Global"][torch.ops.aten.addmm])
    # A plain module cannot be told that only 2 of its last output map's 24 tokens are read.
    assert counts[1] - counts[0] == 2 * 22 * 64**2


def test_compiled_layers_pass_their_state_on():
    model = build(attention=[WINDOW, "wrapped", "dense"], stochastic_depth=0.3, **ALL).float()
    mask = torch.arange(19) < torch.tensor([[19], [11]])

    def outcome():
        torch.manual_seed(0)
        return gradients(model, model(IDS, mask)[mask])

    wanted = outcome()
    model.compile_blocks()
    torch.compiler.reset()
    with torch.compiler.set_stance("default", force_backend="eager"):
        torch.testing.assert_close(outcome(), wanted, atol=1e-4, rtol=1e-4)
