"""The inverse of a triangular matrix, with a gradient that needs no second solve."""

from typing import Any

import torch
from torch import Tensor

from tzoo.ops.gradients import takes_custom_gradient


def unit_triangular_inverse(below: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `I + below.tril(-1)`, rounded to `dtype`."""
    return (_Inverse.apply if takes_custom_gradient(below) else _solve)(below, dtype)


def _solve(below: Tensor, dtype: torch.dtype) -> Tensor:
    identity = torch.eye(below.shape[-1], dtype=below.dtype, device=below.device)
    # Transposed, since LAPACK's matrices are stored by columns.
    how = {"upper": True, "left": False, "unitriangular": True}
    return torch.linalg.solve_triangular(below.mT, identity, **how).mT.to(dtype)


class _Inverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, below: Tensor, dtype: torch.dtype) -> Tensor:
        inverse = _solve(below, dtype)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        transposed = ctx.saved_tensors[0].mT
        return (transposed @ gradient @ transposed).tril(-1).neg_(), None
