"""A user's part that mixes tokens and ignores the cache still generates the right tokens."""

import pytest
import torch
from torch import nn

import tzoo
from tzoo.blocks.modifiers.base import Modifier


class Shift(nn.Module):
    def forward(self, q, k, v, context):
        return q, k, v + 30 * nn.functional.pad(v, (0, 0, 1, -1))


class ShiftedValues(Modifier):
    points = ("qkv",)

    def build(self, stack, point):
        return Shift()


@pytest.mark.parametrize("prompt", [1, 7])
def test_greedy_tokens_are_those_of_a_full_pass(prompt):
    tzoo.register("modifier", "shifted_values", ShiftedValues)
    model = tzoo.build(
        "decoder",
        vocab_size=50,
        dim=16,
        depth=2,
        heads=2,
        init="fan_in",
        modifiers="shifted_values",
    )
    ids = expected = torch.randint(50, (3, prompt))
    for _ in range(8):
        expected = torch.cat([expected, model.eval()(expected)[:, -1:].argmax(-1)], 1)
    assert tzoo.generate(model, ids, max_new_tokens=8).tolist() == expected.tolist()
