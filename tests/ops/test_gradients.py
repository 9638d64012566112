"""Gradients that are written out, against finite differences and `torch.func`."""

import pytest
import torch

from tzoo.blocks.activations import ACTIVATIONS
from tzoo.blocks.dropout import Dropout
from tzoo.ops.rotation import Rotation


def dropped(x):
    torch.manual_seed(0)
    return Dropout(0.3)(x.mT)


ANGLES = torch.linspace(0, 5, 6, dtype=torch.float64).view(1, 1, 3, 2)
FUNCTIONS = {
    "dropout": dropped,
    "squared_relu": ACTIVATIONS["squared_relu"],
    "rotation": Rotation(ANGLES, torch.float64),
    "partial rotation": Rotation(ANGLES[..., :1], torch.float64),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives_are_right(name):
    def total(x):
        return FUNCTIONS[name](x).sin().sum()

    x = torch.randn(2, 2, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(total, x) and torch.autograd.gradgradcheck(total, x)
    torch.testing.assert_close(torch.func.grad(total)(x), torch.autograd.grad(total(x), x)[0])
