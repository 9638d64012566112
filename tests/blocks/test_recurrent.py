from itertools import permutations

import pytest
import torch
from torch.nn import functional as F

import tzoo
from tzoo.analysis.cost.describe import describe
from tzoo.blocks.cache import Cache
from tzoo.ops.tokens import Tokens

DELTA = {"type": "gated_delta", "heads": 4, "key_heads": 2, "head_dim": 5, "value_dim": 3}
MAMBA = {"type": "mamba2", "head_dim": 4, "state": 5, "groups": 2, "conv": 3}
MIXERS = [DELTA, MAMBA]


def build(attention, family="decoder", **options):
    sizes = {"vocab_size": 50, "dim": 8, "depth": 1, "heads": 2, "init": "xavier"}
    return tzoo.build(family, attention=attention, **sizes | options).double()


def convolved(x, conv):
    line = F.pad(x.T, (conv.kernel_size[0] - 1, 0))
    return F.silu(F.conv1d(line, conv.weight, conv.bias, groups=len(line)).T)


def delta_heads(layer, x, conv):
    """Equation 10 of Yang et al. (2024), for one document."""
    q, k, v = convolved(layer.input(x), conv).split([10, 10, 12], -1)
    q, k = (it.view(-1, 2, 5).repeat_interleave(2, 1) for it in (q, k))
    q, k = (it / (it.square().sum(-1, keepdim=True) + 1e-6).sqrt() for it in (q, k))
    b, a = layer.step(x)[..., None, None].chunk(2, 1)
    beta = b.sigmoid() * (2 if layer.mixer.negative_eigenvalues else 1)
    alpha = (-layer.A_log.exp().view(4, 1, 1) * F.softplus(a + layer.dt_bias.view(4, 1, 1))).exp()
    state, outputs = x.new_zeros(4, 3, 5), []
    for t in range(len(x)):
        key = k[t, :, None]
        state = alpha[t] * state @ (torch.eye(5) - beta[t] * key.mT @ key)
        state = state + beta[t] * v[t].view(4, 3, 1) @ key
        outputs.append((state @ q[t, ..., None])[..., 0] / 5**0.5)
    return torch.stack(outputs)


def mamba_heads(layer, x, conv):
    """h = exp(dt A) h + dt B x and y = C h + D x (Dao and Gu, 2024), for one document."""
    u, b, c = convolved(layer.input(x), conv).split([16, 10, 10], -1)
    b, c = (it.view(-1, 2, 1, 5).repeat_interleave(2, 1) for it in (b, c))
    dt = F.softplus(layer.step(x) + layer.dt_bias).clamp(*layer.mixer.dt_limit or (0, None))
    u, state, outputs = u.view(-1, 4, 4), x.new_zeros(4, 4, 5), []
    for t in range(len(x)):
        decay = (-layer.A_log.exp() * dt[t]).exp().view(4, 1, 1)
        state = decay * state + dt[t].view(4, 1, 1) * u[t, ..., None] * b[t]
        outputs.append((state * c[t]).sum(-1) + layer.D[:, None] * u[t])
    return torch.stack(outputs)


def by_formula(layer, x, causal):
    is_delta = layer.mixer.entry().name == "gated_delta"
    heads_of = delta_heads if is_delta else mamba_heads
    heads, gate = heads_of(layer, x, layer.conv), F.silu(layer.gate(x))
    if not causal:
        heads = heads + heads_of(layer, x.flip(0), layer.reverse_conv).flip(0)
    if is_delta:
        return layer.output(F.rms_norm(heads, [3], layer.norm.weight, 1e-6).flatten(1) * gate)
    normed = F.rms_norm((heads.flatten(1) * gate).view(-1, 2, 8), [8], eps=1e-5)
    return layer.output(normed.flatten(1) * layer.norm.weight)


@pytest.mark.parametrize(
    ("attention", "family"),
    [
        (DELTA, "decoder"),
        (DELTA | {"negative_eigenvalues": True}, "encoder"),
        (MAMBA | {"dt_limit": [0.01, 0.05]}, "decoder"),
        (MAMBA, "encoder"),
    ],
)
def test_each_document_of_a_packed_and_padded_row_follows_the_paper(attention, family):
    model = build(attention, family)
    layer = model.stack.blocks[0].attention
    for weight in layer.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    segments = torch.tensor([[0] * 2 + [1] * 30 + [0] * 3 + [1] * 40 + [2] + [3] * 9 + [0]])
    x = torch.randn(*segments.shape, 8, dtype=torch.float64, requires_grad=True)
    context = model.stack.plan(x, Tokens.of(segments, segment_ids=segments))[0]
    ours = layer(x, context)[segments > 0]
    wanted = torch.cat([by_formula(layer, x[segments == n], context.causal) for n in (1, 2, 3)])
    leaves = [x, *layer.parameters()]
    results = [(y, torch.autograd.grad(y.sin().sum(), leaves)) for y in (ours, wanted)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("attention", "numbers"), [(DELTA, 60 + 3 * 32), (MAMBA, 80 + 2 * 36)])
@torch.no_grad()
def test_the_cache_has_one_size_at_any_length(attention, numbers):
    model, cache = build(attention), Cache()
    for length in (100, 1, 7):
        model(torch.randint(50, (3, length)), cache=cache)
        held = [it.untyped_storage().nbytes() for each in cache.states.values() for it in each]
        assert cache.nbytes == sum(held) == 3 * 8 * numbers
    assert describe(model.options, 999).figures["state_bytes"] == 4 * numbers
    with pytest.raises(tzoo.TzooError, match="holds 3 rows"):
        model(torch.randint(50, (2, 1)), cache=cache)


@pytest.mark.parametrize("attention", MIXERS)
def test_an_encoder_without_positions_tells_left_from_right(attention):
    model, ids = build(attention, "encoder", position="none").eval(), torch.arange(9)[None]
    assert (model(ids) - model(ids.flip(1)).flip(1)).abs().max() > 1e-3


def test_the_state_of_a_hybrid_counts_every_layer_and_the_keys_within_reach():
    attention = [MAMBA, "dense", {"type": "sliding_window", "window": 10}]
    figures = describe(build(attention, depth=6).options, 100).figures
    assert figures["state_bytes"] == 4 * 2 * (80 + 2 * 36 + 2 * 8 * 100 + 2 * 8 * 9)


def test_flops_are_those_of_the_chunked_products_at_any_length():
    options = build(MAMBA, feedforward="none").options
    maps = 8 * (36 + 16 + 4) + 16 * 8 + 8 * 50
    scan = 64 * (2 * 5 + 16) + 2 * 5 * 16  # pairs in a chunk; then writing and reading the state
    for length in (128, 2**18):
        found = describe(options, length)
        assert found.figures["flops_per_token"] == 6 * (maps + scan) and not found.uncounted


@pytest.mark.slow
@pytest.mark.parametrize("attention", MIXERS)
def test_with_experts_a_layer_compiles_into_one_graph_for_any_number_of_chunks(attention):
    experts = {"type": "moe", "experts": 3, "bias_rate": 0.1}
    model, graphs = build(attention, feedforward=experts), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def layer(x, context):
        return model.stack.blocks[0].branches(x, context)

    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for length in (70, 333, 500):
        x, mask = torch.randn(2, length, 8).double().requires_grad_(), torch.rand(2, length) < 0.9
        results = []
        for run in (compiled, layer):
            context = model.stack.plan(x, Tokens.of(mask, mask), aux_losses=[])[0]
            y, [balancing] = run(x, context), context.aux_losses
            loss = y.sin().sum() + balancing.share(balancing.totals)
            results.append((y, torch.autograd.grad(loss, x)))
        torch.testing.assert_close(*results)
    assert len(graphs) == 1


@pytest.mark.parametrize(("old", "new"), list(permutations(["dense", *MIXERS], 2)))
def test_a_trained_layer_takes_another_mixer_and_the_rest_is_kept(old, new, tmp_path):
    trained = build(["dense", old], depth=2).float()
    tzoo.save(trained, tmp_path)
    model = tzoo.load(tmp_path, attention=["dense", new])
    assert model.changes and all(".1.attention." in name for name in model.changes)
    before, after = trained.state_dict(), model.state_dict()
    assert all(after[name].equal(before[name]) for name in after.keys() - model.changes.keys())
    with pytest.raises(tzoo.TzooError, match=r"0\S*attention.qkv.weight: has shape"):
        tzoo.load(tmp_path, attention=["dense", new], kv_heads=1)


def test_a_layer_without_a_feedforward_has_no_norm_for_it():
    model = build(MAMBA, feedforward="none")
    assert not [name for name in model.state_dict() if "feedforward" in name]
    block, x = model.stack.blocks[0], torch.randn(1, 5, 8, dtype=torch.float64)
    context = model.stack.plan(x, Tokens.of(x[..., 0]))[0]
    wanted = x + block.attention(block.attention_norm(x), context)
    torch.testing.assert_close(block(x, context), wanted)


@pytest.mark.parametrize(
    ("attention", "options", "message"),
    [
        (DELTA | {"key_heads": 3}, {}, "must divide its 4 heads"),
        (MAMBA | {"head_dim": 3}, {}, "inner width of 16"),
        (MAMBA | {"dt_limit": [2, 1]}, {}, "dt_limit"),
        (MAMBA, {"qk_norm": True}, "nothing reads qk_norm"),
        (DELTA, {"position": "alibi"}, "position bias"),
    ],
)
def test_options_without_a_meaning_are_refused(attention, options, message):
    with pytest.raises(tzoo.TzooError, match=message):
        build(attention, **options)
    if options:
        build([attention, "dense"], depth=2, **options)


def test_a_position_bias_that_only_recurrent_layers_get_is_refused():
    with pytest.raises(tzoo.TzooError, match="no attention layer has its position bias"):
        build([DELTA, "dense"], depth=2, position=["alibi", "none"])
    build([DELTA, "dense"], depth=2, position=["none", "alibi"])


@pytest.mark.parametrize(
    "options",
    [
        {"position": "rotary"},
        {"position": "rotary_yarn"},
        {"position": {"type": "rotary", "base": 500, "fraction": 1.0}},
        {"position": "rotary", "family": "seq2seq"},
        {"family": "seq2seq", "encoder": {"position": "rotary_yarn"}},
        {"position": ["rotary", "none"], "attention": [DELTA, "dense"], "depth": 2},
    ],
)
def test_rotary_positions_that_only_recurrent_layers_get_are_refused(options):
    with pytest.raises(tzoo.TzooError, match=r"position: .* use position: none"):
        build(**{"attention": DELTA} | options)


def test_rotary_positions_are_taken_as_the_default_or_where_some_attention_gets_them(tmp_path):
    build([DELTA, "dense"], depth=2, position="rotary_yarn")
    build("dense", "seq2seq", position="rotary_yarn", encoder={"attention": DELTA})
    build([DELTA, "dense", "dense"], "modernbert_tiny", depth=3)
    build(DELTA, "llama_tiny", kv_heads=None)
    tzoo.save(build(DELTA), tmp_path)
    assert tzoo.load(tmp_path, attention="dense").options.position.entry().name == "rotary"
    with pytest.raises(tzoo.TzooError, match="use position: none"):
        tzoo.load(tmp_path, position="rotary_linear")
