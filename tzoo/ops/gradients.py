"""When a custom backward pass may stand in for the one that autograd derives."""

import torch
from torch import Tensor


def takes_custom_gradient(x: Tensor) -> bool:
    """False under the compiler and `torch.func`, which prefer or need the plain formula."""
    plain = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return x.requires_grad and not plain
