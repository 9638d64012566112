"""The small blocks against their formulas."""

import math

import pytest
import torch
from torch.nn import functional as F

import tzoo
from tzoo.blocks.dropout import Dropout
from tzoo.ops import onednn
from tzoo.ops.linear import linear


def build(family="encoder", **options):
    defaults = {"vocab_size": 7, "dim": 16, "depth": 1, "position": "none", "init": {"std": 0.3}}
    return tzoo.build(family, **defaults | options)


FORMULAS = {
    "relu": lambda x: x.clamp(min=0),
    "squared_relu": lambda x: x.clamp(min=0) ** 2,
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
}


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize("kind", ["mlp", "gated"])
def test_feedforwards_follow_their_formulas(kind, activation):
    feedforward = {"type": kind, "activation": activation, "hidden": 5}
    layer, x = (
        build(feedforward=feedforward, bias=False).stack.blocks[0].feedforward,
        torch.randn(16),
    )
    inner = FORMULAS[activation](layer.up.weight[:5] @ x)
    inner = inner * (layer.up.weight[5:] @ x) if kind == "gated" else inner
    torch.testing.assert_close(layer(x, None), layer.down.weight @ inner)


def test_rms_norm_divides_by_the_root_mean_square():
    x = torch.randn(16)
    expected = x / (x.square().mean() + 1e-6).sqrt()
    torch.testing.assert_close(build(norm="rms_norm").stack.norm(x), expected)


def test_grouped_heads_with_qk_norm_and_a_scale_follow_the_formula():
    model = build(kv_heads=2, qk_norm=True, attention_scale=0.7, bias=False)
    attention, calls = model.stack.blocks[0].attention, []
    attention.register_forward_hook(lambda _, inputs, out: calls.append((inputs[0][0], out[0])))
    model(torch.randint(7, (1, 9)))
    ((x, found),) = calls
    parts = (x @ attention.qkv.weight.T).view(9, 8, 4).unbind(1)  # 4 queries, 2 keys, 2 values
    unit = [F.rms_norm(part, (4,), eps=1e-6) for part in parts]
    heads = [(0.7 * unit[h] @ unit[4 + h // 2].T).softmax(-1) @ parts[6 + h // 2] for h in range(4)]
    torch.testing.assert_close(found, torch.cat(heads, -1) @ attention.output.weight.T)


def test_dropout_follows_the_seed_and_keeps_the_mean():
    dropout, x = Dropout(0.1), torch.ones(200_001)
    torch.manual_seed(1)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(1)
    assert torch.equal(dropout(x), first) and not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert dropout.eval()(x) is x


def test_stochastic_depth_skips_whole_branches_of_single_examples():
    model = build(stochastic_depth=0.5, final_norm=False)
    ids = torch.ones(4000, 3, dtype=torch.long)
    untouched = (model(ids) == model.embedding.table(ids)).flatten(1).all(1)
    assert untouched.float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert len(model.eval()(ids[:50]).round(decimals=3).unique(dim=0)) == 1


def test_layers_in_a_group_run_the_same_block():
    model, order = build(depth=6, layer_groups=2), []
    for number, block in enumerate(model.blocks()):
        block.register_forward_hook(lambda *_, number=number: order.append(number))
    model(torch.ones(1, 2, dtype=torch.long))
    assert order == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(("inputs", "outputs"), [(128, 400), (400, 128)])
def test_large_float32_products_equal_torch_with_their_gradients(inputs, outputs, monkeypatch):
    shapes = (3, 150, inputs), (outputs, inputs), (outputs,)
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    if not onednn._AVAILABLE:
        pytest.skip("this build of torch has no oneDNN")
    upstream, products, direct = torch.randn(3, 150, outputs), [], onednn._direct
    monkeypatch.setattr(onednn, "_direct", lambda *it: products.append(1) or direct(*it))
    found, expected = (
        (out := function(*operands), torch.autograd.grad(out, operands, upstream))
        for function in (linear, F.linear)
    )
    assert len(products) == 3  # the output, and the gradients of the input and of the weight
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
