"""Picks a kernel by device, type and shape."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from tzoo.blocks.kernels import dense, flex, reference, tiled
from tzoo.blocks.kernels.plan import AttentionPlan, Bias
from tzoo.core.errors import TzooError

KernelName = Literal["auto", "reference", "dense", "tiled", "flex"]

KERNELS: dict[str, Callable[..., Tensor]] = {
    "reference": reference.attend,
    "dense": dense.attend,
    "tiled": tiled.attend,
    "flex": flex.attend,
}

FEW_QUERIES = 16  # up to here, as in decoding, a full mask is linear in the keys anyway
SHORT = 256  # up to here, sparsity saves less than its bookkeeping costs
MANY_SCORES = 2**17  # beyond these, tiles in bf16 repay their many calls on a CPU
LARGEST_MASK = 1024  # the side of the largest mask that is held whole


def choose(
    asked: KernelName, q: Tensor, plan: AttentionPlan, bias: Bias | None, dropout: float
) -> str:
    """The name of the kernel to run. One asked for by name is used or refused, never replaced."""
    training = q.requires_grad
    if q.is_meta:
        return "reference"
    if asked == "flex" and (reason := flex.refusal(q, plan, dropout, training)):
        raise TzooError(f"kernel 'flex' cannot run this model: {reason}. Use kernel: auto.")
    if asked != "auto":
        return asked
    queries, keys = q.shape[2], len(plan.keys)
    if queries <= FEW_QUERIES and not (dropout or training):
        return "dense"
    large_mask = (bias or plan.needs_mask) and queries * keys > LARGEST_MASK**2
    if q.device.type != "cpu":
        if not large_mask:
            return "dense"
        return "flex" if q.is_cuda and not flex.refusal(q, plan, dropout, training) else "tiled"
    # torch's CPU kernel falls back to N x N scores with dropout or a trained bias, and gains
    # nothing from 16 bits.
    many = q.shape[:3].numel() * keys > MANY_SCORES * (1 if training else 4)
    slow_fused = dropout or (bias and bias.needs_gradient) or (many and q.dtype == torch.bfloat16)
    return "tiled" if slow_fused or large_mask or (plan.sparse and keys > SHORT) else "dense"
