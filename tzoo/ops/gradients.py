"""When a gradient that is written out may stand in for autograd's."""

import torch
from torch import Tensor


def written_out(x: Tensor) -> bool:
    """The compiler and `torch.func` do better with the plain formula, or need it."""
    plain = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return x.requires_grad and not plain
