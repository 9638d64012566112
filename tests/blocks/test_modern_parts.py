"""Each part against its paper's formula, written out in float64."""

import math

import pytest
import torch
from torch.nn import functional as F

import tzoo
from tzoo.blocks.cache import Cache
from tzoo.ops.tokens import Tokens
from tzoo.training.adaptation import Lora, adapt

LENGTH, DIM, HEADS, WIDTH = 13, 16, 2, 8
IDS = torch.randint(11, (2, LENGTH), generator=torch.Generator().manual_seed(0))
FUTURE = torch.full((LENGTH, LENGTH), -torch.inf).triu(1)


def build(family="decoder", noise=0.3, **options):
    """With noise on every weight, since those that start at 0 or 1 would hide faults."""
    sizes = {"vocab_size": 11, "dim": DIM, "heads": HEADS, "depth": 3, "position": "none"}
    model = tzoo.build({"type": family, **sizes, **options}).double()
    for weight in model.parameters():
        weight.data += noise * torch.randn_like(weight)
    return model


def split(x):
    return x.unflatten(2, (HEADS, -1)).transpose(1, 2)


def joined(heads):
    return heads.transpose(1, 2).flatten(2)


def attended(q, k, v):
    return joined((q @ k.mT / q.shape[-1] ** 0.5 + FUTURE).softmax(-1) @ v)


def branch(layer, name, x):
    if name == "feedforward":
        return layer.feedforward(x, None)
    return layer.attention.output(attended(*map(split, layer.attention.qkv(x).chunk(3, -1))))


def assert_follows(model, last_state, tolerance=1e-9):
    """Compares the logits, and the gradient of every weight."""
    wanted = model.stack.norm(last_state) @ model.embedding.table.weight.T
    results = [
        (logits, torch.autograd.grad(logits.sin().sum(), [*model.parameters()]))
        for logits in (model(IDS), wanted)
    ]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def convolved(x, conv):
    taps = conv.taps[:, None]
    return x + F.conv1d(F.pad(x.mT, (taps.shape[-1] - 1, 0)), taps, groups=len(taps)).mT


@pytest.mark.parametrize("per", ["channel", "head"])
def test_all_modifiers_together_in_a_sandwich(per):
    modifiers = [
        {"type": "canon", "size": 3, "qkv": True},
        {"type": "softcap", "cap": 0.7},
        {"type": "output_gate", "per": per},
        *("value_residual", "sinks", "layer_scale"),
    ]
    model = build(modifiers=modifiers, block="sandwich")
    x, first = model.embedding.table(IDS), None
    for layer in model.blocks():
        around, inside = layer.modifiers, layer.attention.modifiers
        h = convolved(layer.attention_norm(x), around.attention_input.canon)
        convs = inside.qkv.canon.query, inside.qkv.canon.key, inside.qkv.canon.value
        q, k, v = map(split, map(convolved, layer.attention.qkv(h).chunk(3, -1), convs))
        if first is None:
            first = v
        else:
            v = (
                inside.qkv.value_residual.shares[0] * first
                + inside.qkv.value_residual.shares[1] * v
            )
        powers = (0.7 * (q @ k.mT / WIDTH**0.5 / 0.7).tanh() + FUTURE).exp()
        sinks = inside.sinks.sinks.logits.exp()[:, None, None]
        heads = powers / (powers.sum(-1, keepdim=True) + sinks) @ v
        heads = heads * split(inside.heads.output_gate.gate(h)).sigmoid()
        update = layer.output_norms.attention(layer.attention.output(joined(heads)))
        x = x + around.attention_output.layer_scale.scale * update
        h = convolved(layer.feedforward_norm(x), around.feedforward_input.canon)
        update = layer.output_norms.feedforward(branch(layer, "feedforward", h))
        x = x + around.feedforward_output.layer_scale.scale * update
    assert_follows(model, x)


def test_reordered():
    model = build(block="reordered")
    x = model.embedding.table(IDS)
    for layer in model.blocks():
        x = x + layer.attention_norm(branch(layer, "attention", x))
        x = x + layer.feedforward_norm(branch(layer, "feedforward", x))
    assert_follows(model, x)


@pytest.mark.parametrize("shared", [False, True])
def test_parallel(shared):
    model = build(block={"type": "parallel", "shared_norm": shared})
    x = model.embedding.table(IDS)
    for layer in model.blocks():
        second = layer.attention_norm if shared else layer.feedforward_norm
        attention = branch(layer, "attention", layer.attention_norm(x))
        x = x + attention + branch(layer, "feedforward", second(x))
    assert_follows(model, x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_hyper_connections(dynamic):
    model = build(block={"type": "hyper_connections", "streams": 3, "dynamic": dynamic})
    streams = [model.embedding.table(IDS)] * 3
    for layer in model.blocks():
        for name, it in layer.connections.items():
            rows = list(it.static)
            for n, h in enumerate(streams if dynamic else ()):
                normed = h / (h.square().mean(-1, keepdim=True) + 1e-6).sqrt()
                rows[n] = rows[n] + it.scale * (normed @ it.dynamic.weight.T).tanh()
            read, *mixed = (
                sum(row[..., [n]] * h for row, h in zip(rows, streams, strict=True))
                for n in range(4)
            )
            update = branch(layer, name, layer.norm(name)(read))
            streams = [h + row[..., [4]] * update for row, h in zip(rows, mixed, strict=True)]
    assert_follows(model, sum(streams) / 3)


def test_hyper_connections_start_as_the_standard_block_and_obey_a_hook_between_layers():
    outputs = []
    for block in ("hyper_connections", "standard"):
        torch.manual_seed(0)
        model = build(block=block, noise=0)
        with tzoo.intervene(model, {"stack.0.hidden": torch.sin}):
            outputs.append(model(IDS))
    torch.testing.assert_close(*outputs)


def rotated(x):
    pairs = x.shape[-1] // 2
    angles = torch.arange(LENGTH)[:, None] * 10_000 ** -(torch.arange(pairs).double() / pairs)
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


LATENT = {"type": "latent", "rank": 5, "rotary_dim": 4, "value_dim": 3}


@pytest.mark.parametrize("query_rank", [None, 6])
def test_latent_attention_as_deepseek_decodes_it(query_rank):
    """No key or value is formed here: the queries absorb one map, and the outputs the other."""
    model = build(projection=LATENT | {"query_rank": query_rank}, position="rotary", head_dim=10)
    x = model.embedding.table(IDS)
    for layer in model.blocks():
        maps, h = layer.attention.qkv, layer.attention_norm(x)
        q = split(maps.query(maps.query_norm(maps.query_down(h)) if query_rank else h))
        latent, shared = maps.down(h)[:, None].split([5, 4], -1)
        latent = maps.norm(latent)
        to_keys, to_values = maps.up.weight.view(HEADS, 9, 5).split([6, 3], 1)
        scores = rotated(q[..., :4]) @ rotated(shared).mT + q[..., 4:] @ to_keys @ latent.mT
        heads = (scores / 10**0.5 + FUTURE).softmax(-1) @ latent @ to_values.mT
        x = x + layer.attention.output(joined(heads))
        x = x + branch(layer, "feedforward", layer.feedforward_norm(x))
    assert_follows(model, x, 1e-5)  # angles are computed in float32


@torch.no_grad()
def test_a_latent_cache_holds_the_latent_and_the_shared_key_alone():
    model, cache = build(projection=LATENT, position="rotary"), Cache(LENGTH)
    steps = [model(ids, cache=cache) for ids in IDS.split([9, 1, 1, 2], 1)]
    torch.testing.assert_close(torch.cat(steps, 1), model(IDS))
    assert cache.nbytes == 3 * IDS.numel() * (5 + 4) * 8  # layers, tokens, widths, bytes


@pytest.mark.parametrize("lora", [None, Lora(rank=2)])
@pytest.mark.parametrize("kv_heads", [2, 4])
@torch.no_grad()
def test_a_step_of_decoding_expands_no_latent(kv_heads, lora):
    options = {"projection": LATENT, "position": "rotary_yarn", "heads": 4, "head_dim": 6}
    model = adapt(build(kv_heads=kv_heads, modifiers=["sinks"], **options), None, lora)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    wanted, cache, calls = model(IDS)[:, -1:], Cache(), []
    model(IDS[:, :-1], cache=cache)
    model.stack.blocks[0].attention.qkv.up.register_forward_hook(lambda *it: calls.append(it))
    torch.testing.assert_close(model(IDS[:, -1:], cache=cache), wanted)
    assert not calls


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("linear", {}),
        ("llama3", {"original_length": 200, "low_freq_factor": 1.5, "high_freq_factor": 6.0}),
        ("yarn", {"original_length": 200, "beta_fast": 8.0, "beta_slow": 2.0}),
        ("yarn", {"original_length": 300, "truncate": False, "attention_factor": 1.3}),
        ("yarn", {"original_length": 6}),
    ],
)
def test_scaled_and_partial_rotary_positions_equal_those_of_transformers(kind, options):
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    theirs = {"rope_type": kind, "rope_theta": 500.0, "partial_rotary_factor": 0.5, "factor": 3.0}
    theirs |= {
        key.replace("length", "max_position_embeddings"): value for key, value in options.items()
    }
    config = transformers.LlamaConfig(head_dim=48, rope_parameters=theirs)
    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    scheme = {"type": f"rotary_{kind}", "base": 500, "fraction": 0.5, "factor": 3, **options}
    position = build(position=scheme, head_dim=48, depth=1).stack.position
    x = torch.randn(1, 1, LENGTH, 48)
    turned = torch.complex(*x[..., :24].chunk(2, -1))
    turned = turned * gain * torch.exp(1j * torch.arange(LENGTH)[:, None] * frequencies)
    torch.testing.assert_close(
        position.rotation(Tokens.run(LENGTH, x.device), x.dtype)(x),
        torch.cat([turned.real, turned.imag, x[..., 24:]], -1),
    )


def test_each_layer_has_its_own_rotary_base():
    bases = 10, 1000
    model = build(position=[{"type": "rotary", "base": it} for it in bases], head_dim=4, depth=2)
    contexts = model.stack.plan(torch.zeros(1, 2, DIM), Tokens.run(2, IDS.device))
    found = [it.rotate(torch.ones(1, 1, 2, 4))[0, 0, 1, 1].item() for it in contexts]
    assert found == pytest.approx([math.cos(it**-0.5) - math.sin(it**-0.5) for it in bases])


def test_scaling_a_trained_models_positions_keeps_their_base(tmp_path):
    trained = [{"type": "rotary", "base": 77, "fraction": 0.5}, {"type": "rotary", "base": 99}]
    tzoo.save(build(position=trained), tmp_path / "model")

    def loaded(position):
        positions = tzoo.load(tmp_path / "model", position=position).options.positions
        return [(it.entry().name, it.base, it.fraction) for it in positions]

    assert loaded("rotary_yarn") == [("rotary_yarn", 77, 0.5), ("rotary_yarn", 99, 1)]
    assert loaded({"type": "rotary_linear", "base": 5}) == [
        ("rotary_linear", 5, 0.5),
        ("rotary_linear", 5, 1),
    ]


@pytest.mark.parametrize("scheme", ["rotary_yarn", "rotary_llama3"])
def test_scaling_a_trained_models_positions_starts_from_its_own_length(scheme, tmp_path):
    def original_length(source, **given):
        return tzoo.load(
            source, position={"type": scheme, **given}
        ).options.position.original_length

    model = tzoo.build("llama_tiny", vocab_size=11, dim=DIM, depth=1, max_length=96)
    model.trained_length = 48
    tzoo.save(model, own := tmp_path / "own")
    assert (original_length(own), original_length(own, original_length=7)) == (48, 7)

    tzoo.export(model, tmp_path / "hf")
    tuned = tzoo.load(f"hf:{tmp_path / 'hf'}")
    tuned.trained_length = 8
    tzoo.save(tuned, tmp_path / "tuned")
    assert original_length(tmp_path / "tuned") == 96

    tzoo.save(build(position={"type": "rotary_llama3", "original_length": 24}), own)
    assert original_length(own) == 24


def test_values_are_mixed_across_layers_that_share_weights_or_have_no_values():
    def trained(**options):
        names = build(modifiers=["value_residual"], **options).state_dict()
        return [name.split(".")[2] for name in names if name.endswith("shares")]

    assert trained(layer_groups=1) == ["0"]
    assert trained(attention=["mamba2", "dense", "dense"]) == ["2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"projection": {"type": "latent", "rotary_dim": 8}}, "lower rotary_dim"),
        ({"projection": {"type": "latent", "rotary_dim": 1}, "position": "rotary"}, "2 channels"),
        ({"modifiers": ["value_residual"], "depth": 1}, "two layers with values"),
        ({"modifiers": ["sinks"], "attention": "linear"}, "no layer has the point sinks"),
        ({"modifiers": [{"type": "canon", "qkv": True}], "attention": "mamba2"}, "set qkv"),
        ({"block": "reordered", "norm_position": "post"}, "its own norms"),
        ({"block": {"first_norm": False}, "layer_groups": 1}, "first_norm"),
        ({"attention": "shifted_window"}, "image patches"),
        ({"position": {"type": "rotary_llama3", "low_freq_factor": 4}}, "must exceed"),
        ({"head": {"type": "classifier", "pooling": "cls_mean"}}, "first token sees nothing"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    with pytest.raises(tzoo.TzooError, match=message):
        build(**options)
