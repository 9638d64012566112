"""Copies of weights in oneDNN's own layout, for decoding.

Decoding reads every weight for a few rows. On a CPU, a weight that is laid out once for oneDNN is
read several times faster than `F.linear` reads it. The price is a second copy of the weight.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from tzoo.ops import onednn
from tzoo.ops.hardware import compute_dtype

SMALLEST = 2**17  # for fewer values, the operator's overhead exceeds its gain


class _Copy(NamedTuple):
    packed: Tensor
    checksum: Tensor


# A copy lives as long as its weight does, and never keeps that weight alive.
_copies = WeakTensorKeyDictionary()


class PackedWeights:
    """The packed weights for one decoding session, during which no weight may change.

    Each weight is checked against its copy once. The check reads the values, since a
    change through `.data` or NumPy leaves no other trace.
    """

    def __init__(self) -> None:
        self._checked: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor | None]] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if type(weight) is not nn.Parameter or not x.is_cpu:
            return F.linear(x, weight, bias)
        dtype = compute_dtype(x)
        if (entry := self._checked.get((id(weight), dtype))) is None:
            entry = self._checked[id(weight), dtype] = weight, _packed(weight, dtype)
        if entry[1] is None or not x.numel():
            return F.linear(x, weight, bias)
        if x.dtype != dtype or weight.dtype != dtype:  # under autocast
            x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
        return onednn.packed_product(x, entry[1], bias)


active: ContextVar[PackedWeights | None] = ContextVar("packed_weights", default=None)


def _packed(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    if weight.numel() < SMALLEST or not (torch.backends.mkldnn.enabled and onednn.can_pack(dtype)):
        return None
    try:
        words = weight.detach().view(torch.int64)
    except RuntimeError:  # its rows are no whole number of aligned words
        return None
    checksum = torch.cat([words.sum(1), words[0]])  # the first row detects permuted columns
    held = _copies.get(weight)
    if held is None or held.packed.dtype != dtype or not torch.equal(held.checksum, checksum):
        held = _copies[weight] = _Copy(onednn.pack(weight.detach().to(dtype)), checksum)
    return held.packed
