from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tzoo
from tzoo.ops.tokens import Tokens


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


@pytest.mark.parametrize(
    ("options", "message"), [({"top_k": 5}, "top_k: cannot exceed"), ({"expert": "moe"}, "expert:")]
)
def test_impossible_routing_is_refused(options, message):
    with pytest.raises(tzoo.TzooError, match=message):
        build(**options)
