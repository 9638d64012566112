"""The activations that an option can name."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.ops.activations import squared_relu

Activation = Literal["relu", "gelu", "gelu_tanh", "quick_gelu", "squared_relu", "silu", "tanh"]


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "squared_relu": squared_relu,
    "silu": F.silu,
    "tanh": torch.tanh,
}
