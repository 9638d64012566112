"""The z-loss, capped logits and multi-token prediction."""

import pytest
import torch
from torch.nn import functional as F

import tzoo
from tests.simulated import CUDA, watch
from tzoo.core.options import choose
from tzoo.data.base import IGNORED
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens

SEGMENTS = torch.tensor([[1] * 5 + [2] * 2 + [3] * 4, [1] * 7 + [0] * 4])
IDS = torch.randint(11, SEGMENTS.shape, generator=torch.Generator().manual_seed(0))
SAME = (SEGMENTS[:, 1:] == SEGMENTS[:, :-1]) & (SEGMENTS[:, 1:] > 0)
BATCH = {
    "input_ids": IDS[:, :-1],
    "segment_ids": SEGMENTS[:, :-1],
    "targets": IDS[:, 1:].where(SAME, IGNORED),
}


def build(**options):
    sizes = {"vocab_size": 11, "dim": 16, "heads": 2, "depth": 2, "init": "xavier"}
    return tzoo.build("decoder", **sizes | options).double()


def gradients(loss, model):
    return torch.autograd.grad(loss, [*model.parameters()])


def documents():
    return [IDS[row, SEGMENTS[row] == n] for row, n in ((0, 1), (0, 2), (0, 3), (1, 1))]


def test_all_three_follow_their_formulas_and_report_the_plain_loss():
    model = build(head={"type": "lm", "cap": 1.5}, position=["learned", "rotary"])
    multi_token = {"tokens": 2, "weight": 0.4}
    task = choose("task", {"type": "causal_lm", "z_loss": 0.2, "multi_token": multi_token})
    task.equip(model, None)
    model.double()

    def logits(hidden):
        return 1.5 * (hidden[0] @ model.embedding.table.weight.T / 1.5).tanh()

    plain = extra = 0
    for ids in documents():
        x = (model.embedding.table(ids) + model.stack.position.table.weight[: len(ids)])[None, :-1]
        hidden = model.stack(x, Tokens.run(x.shape[1], x.device))
        plain += F.cross_entropy(logits(hidden), ids[1:], reduction="sum")
        extra += 0.2 * logits(hidden).logsumexp(1).square().sum()
        for ahead, step in enumerate(model.scaffold.steps[: len(ids) - 2], 1):
            both = torch.cat(
                [step.state_norm(hidden[:, :-1]), step.embedding_norm(x[:, ahead:])], 2
            )
            hidden = step.stack(step.join(both), Tokens.run(both.shape[1], x.device))
            extra += 0.4 / 2 * F.cross_entropy(logits(hidden), ids[1 + ahead :], reduction="sum")
    loss = task.loss(model, BATCH, [])
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(model.score(**BATCH).losses.sum(), plain)
    torch.testing.assert_close(gradients(loss, model), gradients(plain + extra, model))


@pytest.mark.parametrize(
    ("attention", "places"),
    [("dense", [[3, 7], [2]]), ({"type": "prefix", "length": 4}, [[3], []])],
)
def test_further_tokens_pass_unscored_ones_but_no_border_or_prefix(attention, places, monkeypatch):
    model, seen = build(attention=attention), []
    task = choose("task", {"type": "causal_lm", "multi_token": 2})
    task.equip(model, None)
    read_out = model.double().read_out

    def noting(hidden, tokens, targets=None, **more):
        seen.append((targets[0] != IGNORED).nonzero().flatten().tolist())
        return read_out(hidden, tokens, targets, **more)

    monkeypatch.setattr(model, "read_out", noting)
    targets = torch.full((1, 10), IGNORED).index_fill(1, torch.tensor([4, 8]), 5)
    segments = torch.tensor([[1] * 7 + [2] * 3])
    task.loss(model, {"input_ids": IDS[:1, :10], "segment_ids": segments, "targets": targets}, [])
    assert seen == [[4, 8], *places]


def test_a_number_or_a_switch_sets_the_further_tokens():
    tasks = [choose("task", {"type": "causal_lm", "multi_token": it}) for it in (2, True, 0, False)]
    assert [it.multi_token and it.multi_token.tokens for it in tasks] == [2, 1, None, None]


def test_sampling_draws_from_the_capped_logits():
    model = build(head={"type": "lm", "cap": 1e-3}).eval()
    model.embedding.table.weight.data *= 100  # without the cap, one token would always win
    drawn = tzoo.generate(model, IDS[:1, :3].expand(200, -1), max_new_tokens=2, do_sample=True)
    assert drawn[:, -1].bincount(minlength=11).min() > 3


@pytest.mark.simulated
def test_none_of_them_waits_for_a_device():
    model = build(head={"type": "lm", "cap": 30})
    task = choose("task", {"type": "causal_lm", "z_loss": 1e-4, "multi_token": {"tokens": 2}})
    task.equip(model, None)
    model, batch = model.float().cuda(), {key: upload(it, CUDA) for key, it in BATCH.items()}
    with watch() as seen, torch.autocast("cuda", torch.bfloat16):
        task.loss(model, batch, []).backward()
    assert not seen.syncs and all(weight.grad is not None for weight in model.parameters())
