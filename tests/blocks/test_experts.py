import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import tzoo
from tests.simulated import CUDA, watch
from tzoo.blocks.cache import Cache
from tzoo.decoding import static
from tzoo.ops import grouped
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens
from tzoo.training.adaptation import Lora, adapt

DEEPSEEK = {"experts": 12, "top_k": 3, "groups": 4, "top_groups": 2, "score": "sigmoid"}
DEEPSEEK |= {"bias_rate": 0.01, "balance": 0, "scale": 2.5, "expert": "gated", "shared": "gated"}
QWEN = {"normalize": False, "shared": {"type": "gated", "hidden": 8}, "shared_gate": True}
GPT_OSS = {"router_bias": True, "expert": {"type": "clamped_gated", "limit": 0.5}}


def build(**options):
    feedforward = {"type": "moe", "experts": 4, **options}
    sizes = {"vocab_size": 50, "dim": 16, "depth": 2, "heads": 2}
    return tzoo.build("decoder", feedforward=feedforward, init="xavier", **sizes)


def run_layer(model, x, mask=None):
    aux_losses, tokens = [], Tokens.of(x[..., 0], mask)
    layer = model.stack.blocks[0].feedforward
    return (
        layer,
        layer(x, model.stack.plan(x, tokens, aux_losses=aux_losses)[0]),
        aux_losses,
    )


@pytest.mark.parametrize("expert", ["mlp", "gated"])
@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_each_token_gets_the_weighted_sum_of_its_top_experts(top_k, expert):
    x = torch.randn(3, 9, 16)
    layer, ours, _ = run_layer(build(top_k=top_k, expert=expert), x)
    for token, result in zip(x.flatten(0, 1), ours.flatten(0, 1), strict=True):
        gates, chosen = layer.router(token).softmax(0).topk(top_k)
        gates = gates / gates.sum() if top_k > 1 else gates
        outputs = torch.stack([layer.experts[int(i)](token, None) for i in chosen])
        torch.testing.assert_close(result, gates @ outputs)
    ours.square().sum().backward()
    assert layer.router.weight.grad.abs().max() > 1e-3


def test_the_balance_loss_is_that_of_transformers_and_ignores_padding():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    x, mask = torch.randn(3, 9, 16), torch.arange(9) < torch.tensor([[9], [2], [5]])
    layer, _, [aux_loss] = run_layer(build(balance=0.5), x, mask)
    wanted = load_balancing_loss_func((layer.router(x).flatten(0, 1),), 4, 2, mask)
    # Theirs counts each token once for each of its experts.
    torch.testing.assert_close(aux_loss.share(aux_loss.totals), 0.5 * wanted / 2)


def test_shares_of_a_split_batch_add_up_to_the_whole():
    model, x = build(), torch.randn(5, 9, 16)
    whole, *parts = (run_layer(model, part)[2][0] for part in (x, x[:1], x[1:]))
    totals = sum(part.totals for part in parts)
    torch.testing.assert_close(sum(part.share(totals) for part in parts), whole.share(totals))


@pytest.mark.parametrize("real", [0, 1])
def test_an_expert_without_tokens_still_gets_a_gradient(real):
    model, aux_losses = build(top_k=1), []
    logits = model(torch.tensor([[3]]), torch.tensor([[real]]), aux_losses=aux_losses)
    (logits.sum() + sum(each.share(each.totals) for each in aux_losses)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_checkpointed_blocks_are_charged_once_and_get_the_same_gradients():
    model, ids = build(balance=1.0), torch.randint(50, (2, 9))

    def gradients():
        aux_losses = []
        loss = model(ids, targets=ids, aux_losses=aux_losses)
        loss = loss + sum(each.share(each.totals) for each in aux_losses)
        return torch.autograd.grad(loss, list(model.parameters())), len(aux_losses)

    plain = gradients()
    for block in model.blocks():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    torch.testing.assert_close(gradients(), plain)


def by_formula(layer, token, context=None):
    """Equations 12 to 16 of DeepSeek-V3's report, with its groups, for one token."""
    options, logits = layer.options, layer.router(token)
    scores = logits.sigmoid() if options.score == "sigmoid" else logits.softmax(0)
    ranks = (scores if options.bias_rate is None else scores + layer.selection_bias).tolist()
    groups = torch.arange(options.experts).view(options.groups, -1).tolist()
    groups.sort(key=lambda group: -sum(sorted(ranks[it] for it in group)[-2:]))
    allowed = [it for group in groups[: options.top_groups] for it in group]
    chosen = sorted(allowed, key=lambda it: -ranks[it])[: options.top_k]
    gates = scores[chosen] / (1 if options.normalize is False else scores[chosen].sum())
    total = (
        options.scale * gates @ torch.stack([layer.experts[it](token, context) for it in chosen])
    )
    if options.shared:
        gate = layer.shared_gate(token).sigmoid() if options.shared_gate else 1
        total = total + gate * layer.shared(token, context)
    return total


def with_gradients(y, leaves):
    return y, torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)


@pytest.mark.parametrize("static", [False, True], ids=["one_by_one", "grouped"])
@pytest.mark.parametrize("options", [DEEPSEEK, QWEN, GPT_OSS])
def test_each_way_to_route_follows_its_formula(options, static):
    model, cache = build(**options).double(), Cache()
    layer, cache.static = model.stack.blocks[0].feedforward, static
    for weight in layer.state_dict().values():
        weight += 0.2 * torch.randn_like(weight)
    x = torch.randn(3, 9, 16, dtype=torch.float64, requires_grad=True)
    mask, leaves = torch.rand(3, 9) < 0.8, [x, *layer.parameters()]
    context = model.stack.plan(x, Tokens.of(mask, mask))[0].replace(cache=cache)
    wanted = torch.stack([by_formula(layer, token) for token in x[mask]])
    ours = layer(x, context)[mask]
    torch.testing.assert_close(with_gradients(ours, leaves), with_gradients(wanted, leaves))
    with torch.no_grad():
        for _ in range(2):  # the second call reads the weights that the first has stacked
            torch.testing.assert_close(layer(x, context)[mask], wanted)
    assert bool(cache.constants) == static


def test_the_clamped_expert_follows_its_formula():
    expert, x = build(**GPT_OSS).stack.blocks[0].feedforward.experts[0], 3 * torch.randn(9, 16)
    gate, value = expert.up(x).chunk(2, -1)
    gate, value = gate.where(gate < 0.5, 0.5), value.where(value.abs() < 0.5, value.sign() / 2)
    wanted = expert.down(gate / (1 + (-1.702 * gate).exp()) * (value + 1))
    torch.testing.assert_close(expert(x, None), wanted)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=70), st.integers(5, 9), st.booleans())
def test_grouped_products_equal_a_product_for_each_row(groups, count, fused):
    groups, shapes = torch.tensor(groups), [(len(groups), 8), (count, 16, 8), (count, 16)]
    x, weights, biases = leaves = [torch.randn(it, requires_grad=True) for it in shapes]
    tiles = grouped.tiled(groups, count, fused)
    y = grouped.grouped_linear(x[tiles.sources].view(-1, tiles.size, 8), [*weights], biases, tiles)
    wanted = (weights[groups] @ x[..., None])[..., 0] + biases[groups]
    results = [with_gradients(it, leaves) for it in (y.flatten(0, 1)[tiles.places], wanted)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_grouped_products_keep_no_copy_of_the_weights_for_the_backward_pass():
    weights, kept = [torch.randn(64, 8, requires_grad=True) for _ in range(3)], []
    tiles = grouped.tiled(torch.arange(12) % 3, 3, fused=False)
    x = torch.randn(len(tiles.groups), tiles.size, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda it: it):
        grouped.grouped_linear(x, weights, None, tiles)
    assert {id(it) for it in kept if it.is_floating_point()} == set(map(id, [x, *weights]))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("card", "dtype"), [("T4", torch.float16), ("A100", torch.bfloat16), ("H100", torch.bfloat16)]
)
def test_experts_never_wait_for_a_gpu_and_use_its_fused_kernel_if_it_has_one(card, dtype):
    model, ids = build(**DEEPSEEK | {"balance": 0.01}), torch.randint(50, (3, 9))
    mask, aux_losses = torch.arange(9) < torch.tensor([[9], [2], [5]]), []
    wanted, inputs = model(ids, mask)[mask], (upload(ids, CUDA), upload(mask, CUDA))
    model.cuda()
    with watch() as seen:
        with torch.autocast("cuda", dtype):
            logits = model(*inputs, aux_losses=aux_losses)
        (logits.sum() + sum(each.share(each.totals) for each in aux_losses)).backward()
        for each in aux_losses:
            each.after_step(each.totals)
    assert not seen.syncs
    assert any("grouped_mm" in str(name) for name in seen.operators) == (card == "H100")
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert (logits.cpu()[mask] - wanted).abs().median() < 0.02 * wanted.abs().median()


class Bent(torch.nn.Linear):
    tokenwise = True

    def __init__(self, dim):
        super().__init__(dim, dim)

    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("static", [False, True])
def test_a_plain_module_serves_as_a_routed_and_as_a_shared_expert(static):
    tzoo.register("feedforward", "bent", Bent)
    model, x, cache = build(expert="bent", shared="bent"), torch.randn(1, 9, 16), Cache()
    layer, cache.static = model.stack.blocks[0].feedforward, static
    context = model.stack.plan(x, Tokens.of(x[..., 0]))[0]
    wanted = torch.stack([by_formula(layer, token, context) for token in x[0]])
    torch.testing.assert_close(layer(x, context.replace(cache=cache))[0], wanted)


def adapted(**lora):
    model = adapt(build(expert="gated"), None, Lora(**lora))
    for name, weight in model.named_parameters():
        if name.endswith("lora.b"):
            torch.nn.init.normal_(weight, std=0.1)
    return model


def assert_grouping_changes_nothing(model):
    layer, cache = model.stack.blocks[0].feedforward, Cache()
    x, cache.static = torch.randn(1, 9, 16, requires_grad=True), True
    leaves = [x, *(it for it in layer.parameters() if it.requires_grad)]
    context = model.stack.plan(x, Tokens.of(x[..., 0]))[0].replace(cache=cache)
    wanted = torch.stack([by_formula(layer, token) for token in x[0]])
    results = [with_gradients(it, leaves) for it in (layer(x, context)[0], wanted)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("targets", ["*", "up", "experts.0", "experts.2.down"])
def test_lora_on_experts_is_not_lost_in_grouped_products(targets):
    assert_grouping_changes_nothing(adapted(targets=(targets,)))


class Wrapped(torch.nn.Module):
    """As in peft, it shows the weights of the map inside."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.in_features = inner, inner.in_features
        self.weight, self.bias = inner.weight, inner.bias

    def forward(self, x):
        return 2 * self.inner(x)


def test_a_wrapper_or_a_hook_on_an_experts_map_is_not_lost_in_grouped_products():
    wrapped, hooked = build(), adapted()
    for expert in wrapped.stack.blocks[0].feedforward.experts:
        expert.up = Wrapped(expert.up)
    for expert in hooked.stack.blocks[0].feedforward.experts:
        expert.up.register_forward_hook(lambda module, inputs, output: 2 * output)
    for model in (wrapped, hooked):
        assert_grouping_changes_nothing(model)


@pytest.mark.simulated
@pytest.mark.parametrize(("card", "rank"), [("A100", 8), ("H100", 8), ("H100", 3)])
def test_experts_with_lora_never_wait_for_a_gpu(card, rank):
    model, ids = adapted(rank=rank), torch.randint(50, (3, 9))
    wanted, ids = model(ids), upload(ids, CUDA)
    model.cuda()
    with watch() as seen:
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(ids)
        logits.sum().backward()
    assert not seen.syncs
    assert all(it.grad.isfinite().all() for it in model.parameters() if it.requires_grad)
    assert (logits.cpu() - wanted).abs().median() < 0.02 * wanted.abs().median()


@pytest.mark.filterwarnings("ignore::tzoo.CutOff")
def test_decoding_holds_no_second_copy_of_the_experts(monkeypatch, tmp_path):
    def step(model, cache, *inputs):
        logits = plain_step(model, cache, *inputs)
        held.update(weights.untyped_storage().data_ptr() for weights, _ in cache.constants.values())
        return logits

    model, ids, held, plain_step = build(), torch.randint(50, (1, 5)), set(), static.step
    before, wanted = copy.deepcopy(model), tzoo.generate(model, ids, max_new_tokens=4)
    monkeypatch.setattr(static, "step", step)
    for _ in range(2):
        found = tzoo.generate(model, ids, max_new_tokens=4, cache_implementation="static")
        assert found.equal(wanted)
    assert len(held) == 4 and held < {it.untyped_storage().data_ptr() for it in model.parameters()}
    for each in (model, before):  # the weights still train and save as separate ones
        each(ids, targets=ids).backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    tzoo.save(model, tmp_path / "model")
    torch.testing.assert_close(tzoo.load(tmp_path / "model").state_dict(), before.state_dict())


def test_the_bias_evens_out_the_loads_and_keeps_its_small_steps_in_bfloat16():
    model, x = build(**DEEPSEEK).bfloat16(), (torch.randn(4, 99, 16) + 1).bfloat16()
    bias, loads = model.stack.blocks[0].feedforward.selection_bias.fill_(8), []
    for _ in range(60):
        before, (_, _, [balancing]) = bias.clone(), run_layer(model, x)
        assert bias.equal(before) and balancing.share(balancing.totals) == 0
        loads.append(balancing.totals.float())
        balancing.after_step(balancing.totals)
        torch.testing.assert_close(bias, before + 0.01 * (loads[-1].mean() - loads[-1]).sign())
    assert loads[-1].std() < loads[0].std() / 3


def test_the_bias_of_a_frozen_router_stays():
    model = build(**DEEPSEEK).requires_grad_(False)
    layer, _, [balancing] = run_layer(model, torch.randn(1, 9, 16))
    balancing.after_step(balancing.totals)
    assert not layer.selection_bias.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "top_k: cannot exceed"),
        ({"expert": "moe"}, "expert:"),
        ({"shared": "none"}, "shared:"),
        ({"groups": 3}, "groups: must divide"),
        ({"top_groups": 2}, "top_groups: cannot exceed"),
        ({"groups": 4}, "fewer than top_k"),
        ({"shared_gate": True}, "no shared expert"),
    ],
)
def test_impossible_routing_is_refused(options, message):
    with pytest.raises(tzoo.TzooError, match=message):
        build(**options)
