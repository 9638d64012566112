"""Turns a call of torch into calls of kernels on tensors that never move.

Each rule has the signature of the function that it stands for. Whatever it was not written for,
it leaves to torch by raising `Unsupported`.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.ops.cpu_graphs import Lowered
from tzoo.ops.int8 import scaled_linear
from tzoo.ops.native import kernels
from tzoo.ops.native.language import HELD_AS
from tzoo.ops.native.threads import Call

_FLOATS = torch.float32, torch.bfloat16
_MOST_VALUES = 2**16  # torch spreads larger calls over its threads, and frees their results
_WORK_FOR_THREADS = 2**15  # multiplications


class Unsupported(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


class Lowering:
    """Collects the kernels' calls, and keeps alive the memory that they use."""

    def __init__(self, moves: Callable[[Tensor], bool], fixed: Callable[[Tensor], Tensor]) -> None:
        """For a tensor that `moves` between replays, `fixed` gives a copy that does not."""
        self.moves, self.fixed = moves, fixed
        self.kept: list[Any] = []
        self.calls: list[Call] = []

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any, *recorder: Any) -> Lowered | None:
        if not (rule := _RULES.get(function)):
            return None
        lowering = cls(*recorder)
        try:
            return Lowered(rule(lowering, *args, **kwargs), lowering.calls, lowering.kept)
        except (Unsupported, TypeError):  # the latter, for arguments that the rule does not name
            return None

    @staticmethod
    def joined(calls: list[Call]) -> Call:
        """One call that makes all of these, which must be kept."""
        rows = ((it.kernel, ctypes.addressof(it.arguments), it.threads) for it in calls)
        return Call(kernels.sequence.address, [len(calls), *chain.from_iterable(rows)])

    def _input(self, x: Any, dtypes: Sequence[torch.dtype] = _FLOATS) -> Tensor:
        _require(type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.dtype in dtypes)
        _require(x.layout == torch.strided and x.ndim and x.numel())
        if self.moves(x):
            _require(x.numel() <= _MOST_VALUES)
            x = self.fixed(x)
        _require(x.shape[-1] == 1 or x.stride(-1) == 1)
        self.kept.append(x.untyped_storage())  # which stays, whatever becomes of the tensor
        return x

    def _new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.kept.append(torch.empty(shape, dtype=dtype, device="cpu"))
        return self.kept[-1]

    def _number(self, value: float) -> Tensor:
        _require(abs(value) <= torch.finfo(torch.float32).max)
        return self._new([1], torch.float32).fill_(value)

    def _add(self, kernel: Any, arguments: list[int], work: int = 0) -> None:
        self.calls.append(Call(kernel.address, arguments, work >= _WORK_FOR_THREADS))

    def _into(self, out: Tensor, operation: int, x: Tensor, *others: Tensor) -> Tensor:
        y, z = (*others, x, x)[0], (x, *others)[-1]
        width, spread = out.shape[-1], y.shape[-1] < out.shape[-1]
        _require(out.numel() <= _MOST_VALUES and x.shape[-1] == width)
        _require(y.shape[-1] in (1, width) and (z.shape[-1], z.dtype) == (y.shape[-1], y.dtype))
        _require(not (spread and operation == kernels.ADD_PRODUCT))
        held = (HELD_AS[it.dtype] for it in (out, x, y))
        kernel = kernels.elementwise(operation, *held, int(not spread))
        self._add(kernel, [width, *_table(out.shape[:-1], out, x, y, z)])
        return out

    def _like(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """With the strides that torch would give it."""
        _require(x.numel() <= _MOST_VALUES)
        return self._input(torch.empty_like(x, dtype=dtype))

    def unary(self, x: Any, inplace: bool = False, *, operation: int) -> Tensor:
        _require(not inplace)
        fixed = self._input(x)
        return self._into(self._like(x), operation, fixed)

    def gelu(self, x: Any, approximate: str = "none") -> Tensor:
        _require(approximate == "tanh")
        return self.unary(x, operation=kernels.TANH_GELU)

    def binary(self, x: Any, y: Any, *, operation: int) -> Tensor:
        fixed = self._input(x)
        y = self._number(y) if type(y) in (int, float) else self._input(y, [x.dtype, torch.bool])
        return self._into(self._like(x), operation, fixed, y)

    def addcmul_(self, x: Any, y: Any, z: Any, *, value: float = 1) -> Tensor:
        _require(value == 1 and not self.moves(x))
        x, y, z = map(self._input, (x, y, z))
        memory = x.untyped_storage()
        _require(all(x.stride()) and all(it.untyped_storage() is not memory for it in (y, z)))
        return self._into(x, kernels.ADD_PRODUCT, x, y, z)

    def to(self, x: Any, dtype: Any) -> Tensor:
        _require(isinstance(dtype, torch.dtype) and dtype in _FLOATS and dtype != x.dtype)
        fixed = self._input(x)
        return self._into(self._like(x, dtype), kernels.COPY, fixed)

    def cat(self, tensors: Any, dim: int = 0) -> Tensor:
        _require(tensors and dim == -1)
        parts = [self._input(it) for it in tensors]
        _require(len({(it.shape[:-1], it.dtype) for it in parts}) == 1)
        widths = [it.shape[-1] for it in parts]
        _require(parts[0].shape[:-1].numel() * sum(widths) <= _MOST_VALUES)
        out = self._new([*parts[0].shape[:-1], sum(widths)], parts[0].dtype)
        for place, part in zip(out.split_with_sizes(widths, -1), parts, strict=True):
            self._into(place, kernels.COPY, part)
        return out

    def norm(
        self, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, *, centres: bool
    ) -> Tensor:
        x = self._input(x)
        factors = [self._input(it, [x.dtype]) for it in (weight, weight if bias is None else bias)]
        _require(eps is not None and x.numel() <= _MOST_VALUES)
        _require(tuple(shape) == x.shape[-1:] == factors[0].shape == factors[1].shape)
        out = self._new(x.shape, x.dtype)
        table = _table(x.shape[:-1], out, x, *factors)
        kernel = kernels.norm(HELD_AS[x.dtype], centres, bias is not None)
        self._add(kernel, [self._number(eps).data_ptr(), x.shape[-1], *table])
        return out

    def rms_norm(self, x: Any, shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        return self.norm(x, shape, weight, None, eps, centres=False)

    def layer_norm(
        self, x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        return self.norm(x, shape, weight, bias, eps, centres=True)

    def index_copy_(self, out: Any, dim: int, index: Any, x: Any) -> Tensor:
        """Into a cache of (batch, heads, slots, width)."""
        _require(dim == 2 and out.ndim == 4 and not self.moves(out))
        out, x, index = (
            self._input(out),
            self._input(x, [out.dtype]),
            self._input(index, [torch.long]),
        )
        _require(index.ndim == 1 and x.shape == (*out.shape[:2], len(index), out.shape[3]))
        table = _table(x.shape[:-1], out[:, :, :1], x, index[:, None])
        step = out.stride(2) * out.itemsize
        self._add(kernels.scatter(HELD_AS[x.dtype]), [step, out.shape[2], x.shape[3], *table])
        return out

    def linear(self, x: Any, weight: Any, bias: Any = None, scales: Any = None) -> Tensor:
        x = self._input(x)
        weight = self._input(weight, [x.dtype if scales is None else torch.int8])
        _require(weight.ndim == 2 and weight.is_contiguous())
        outputs, inputs = weight.shape
        _require(x.numel() == x.shape[-1] == inputs)
        vectors = [it if it is None else self._input(it, [x.dtype]) for it in (scales, bias)]
        _require(all(it is None or it.shape == (outputs,) for it in vectors))
        out = self._new([*x.shape[:-1], outputs], x.dtype)
        wide = x if x.dtype == torch.float32 else self.to(x, torch.float32)
        held = HELD_AS[weight.dtype], HELD_AS[x.dtype]
        kernel = kernels.product(*held, scales is not None, bias is not None)
        addresses = (0 if it is None else it.data_ptr() for it in (out, wide, weight, *vectors))
        self._add(kernel, [outputs, inputs, *addresses], outputs * inputs)
        return out

    def attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        term: Any = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float,
        enable_gqa: bool = False,
    ) -> Tensor:
        q = self._input(q)
        k, v = self._input(k, [q.dtype]), self._input(v, [q.dtype])
        _require(not (dropout or is_causal) and scale and q.ndim == k.ndim == v.ndim == 4)
        _require(k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3])
        (batch, heads, queries, _), (keys, width) = q.shape, v.shape[2:]
        unmasked = self._new([keys], torch.float32).zero_()
        term = self._input(unmasked if term is None else term, [torch.float32])
        _require(term.shape[-1] == keys and k.shape[:2] == (batch, heads))
        out = self._new([batch, heads, queries, width], q.dtype)
        scratch = self._new([batch, heads, queries, keys + width], torch.float32)
        table = _table(q.shape[:3], out, q, k[:, :, :1], v[:, :, :1], term, scratch)
        sizes = keys, k.stride(2) * k.itemsize, v.stride(2) * v.itemsize
        kernel = kernels.attention(HELD_AS[q.dtype], q.shape[3], width)
        self._add(kernel, [self._number(scale).data_ptr(), *sizes, *table], q.numel() * keys)
        return out


def _table(rows: Sequence[int], *operands: Tensor) -> list[int]:
    """The number of rows, and then for each the address of every operand, which may broadcast."""
    layouts = tuple((it.shape[:-1], it.stride()[:-1], it.itemsize) for it in operands)
    offsets = _offsets(tuple(rows), layouts)
    return [len(offsets), *(offsets + [it.data_ptr() for it in operands]).ravel().tolist()]


@lru_cache(256)
def _offsets(rows: tuple[int, ...], layouts: tuple[Any, ...]) -> np.ndarray:
    columns = []
    for shape, strides, size in layouts:
        places = np.tensordot(np.array(strides, np.int64), np.indices(shape), 1) * size
        try:
            columns.append(np.broadcast_to(places, rows).ravel())
        except ValueError:
            raise Unsupported from None
    return np.stack(columns, 1)


def _both(name: str, rule: Callable[..., Tensor]) -> dict[Any, Callable[..., Tensor]]:
    return dict.fromkeys([getattr(torch, name), getattr(Tensor, name)], rule)


_RULES: dict[Any, Callable[..., Tensor]] = {
    **_both("add", partial(Lowering.binary, operation=kernels.ADD)),
    **_both("mul", partial(Lowering.binary, operation=kernels.MULTIPLY)),
    **_both("relu", partial(Lowering.unary, operation=kernels.RELU)),
    F.relu: partial(Lowering.unary, operation=kernels.RELU),
    F.silu: partial(Lowering.unary, operation=kernels.SILU),
    F.gelu: Lowering.gelu,
    Tensor.addcmul_: Lowering.addcmul_,
    Tensor.to: Lowering.to,
    Tensor.float: partial(Lowering.to, dtype=torch.float32),
    torch.cat: Lowering.cat,
    torch.rms_norm: Lowering.rms_norm,
    F.layer_norm: Lowering.layer_norm,
    Tensor.index_copy_: Lowering.index_copy_,
    F.linear: Lowering.linear,
    scaled_linear: Lowering.linear,
    F.scaled_dot_product_attention: Lowering.attention,
}
