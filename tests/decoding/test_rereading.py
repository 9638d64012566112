"""A user's part that mixes tokens and ignores the cache still generates the right tokens."""

import pytest
import torch
from torch import nn

import tzoo
from tzoo.blocks.modifiers.base import Modifier


class Shift(nn.Module):
    def __init__(self, back):
        super().__init__()
        self.back = back

    def forward(self, q, k, v, context):
        return q, k, v + 30 * nn.functional.pad(v, (0, 0, self.back, 0))[:, :, : v.shape[2]]


class ShiftedValues(Modifier):
    points = ("qkv",)
    back: int

    def build(self, stack, point):
        return Shift(self.back)


def build(back, family="decoder"):
    tzoo.register("modifier", "shifted_values", ShiftedValues)
    modifier = {"type": "shifted_values", "back": back}
    sizes = {"vocab_size": 50, "dim": 16, "depth": 2, "heads": 2}
    return tzoo.build(family, **sizes, init="xavier", modifiers=modifier).eval()


@pytest.mark.parametrize(("prompt", "back"), [(1, 1), (7, 1), (2, 4), (2, 70)])
def test_greedy_tokens_are_those_of_a_full_pass(prompt, back):
    model, new = build(back), back + 10
    ids = expected = torch.randint(50, (3, prompt))
    for _ in range(new):
        expected = torch.cat([expected, model(expected)[:, -1:].argmax(-1)], 1)
    assert tzoo.generate(model, ids, max_new_tokens=new).tolist() == expected.tolist()


@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
def test_a_part_that_needs_no_cache_is_not_reread(family):
    model, read = build(0, family), []
    model.register_forward_pre_hook(
        lambda _, given: read.append(given[-1 if family == "seq2seq" else 0].shape[1])
    )
    start = {"decoder_start_token_id": 1} if family == "seq2seq" else {}
    ids = torch.randint(50, (2, 3))
    tzoo.generate(model, ids, torch.tensor([[1, 1, 1], [0, 1, 1]]), max_new_tokens=100, **start)
    assert sum(length > 1 for length in read) <= 7  # the prompt, and three for each of two trials
