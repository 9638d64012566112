"""Dropout whose masks cost little on a CPU, where torch draws one number at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.ops.gradients import takes_custom_gradient

_LEVELS = 256  # a byte decides each value
_THRESHOLDS = 4096  # each is rounded at random, so that any rate is met exactly on average


def draw_seed() -> Tensor:
    """A seed from torch's generator, so that seeding and checkpointing govern these masks too."""
    return torch.randint(2**62, ())


def keep_mask(seed: int, like: Tensor, rate: float) -> Tensor:
    """1 where a value of `like` stays and 0 elsewhere. The same seed gives the same mask."""
    if like.is_cpu:
        return _keep_bytes(seed, like.shape, rate).to(like.dtype)
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.empty_like(like).bernoulli_(1 - rate, generator=generator)


def _keep_bytes(seed: int, shape: Sequence[int], rate: float) -> Tensor:
    size, bits = torch.Size(shape).numel(), np.random.SFC64(seed)
    levels = np.random.Generator(bits).random(_THRESHOLDS, np.float32) + rate * _LEVELS
    thresholds = torch.from_numpy(levels.astype(np.int16).clip(max=_LEVELS - 1).astype(np.uint8))
    words = bits.random_raw((size // _THRESHOLDS + 1, _THRESHOLDS // 8))
    kept = torch.from_numpy(words.view(np.uint8)).ge_(thresholds)
    if rate * _LEVELS > _LEVELS - 1:  # a byte cannot hold the threshold that keeps nothing
        kept *= torch.from_numpy(levels < _LEVELS)
    return kept.view(-1)[:size].view(torch.int8).view(shape)


@torch.library.custom_op("tzoo::keep_bytes", mutates_args=())
def _traceable_keep_bytes(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    return _keep_bytes(int(seed), shape, rate)


@_traceable_keep_bytes.register_fake
def _(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    return seed.new_empty(shape, dtype=torch.int8)


class _Masked(torch.autograd.Function):
    """Holds a byte for each value until the backward pass, and makes one new tensor each way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, rate: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.rate = rate
        return kept.to(x.dtype).mul_(x).div_(1 - rate)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Masked.apply(gradient, *ctx.saved_tensors, ctx.rate), None, None


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training."""
    if not x.is_cpu:
        return F.dropout(x, rate)
    if not takes_custom_gradient(x):
        return x * _traceable_keep_bytes(draw_seed(), x.shape, rate) / (1 - rate)
    return _Masked.apply(x, _keep_bytes(int(draw_seed()), x.shape, rate), rate)
