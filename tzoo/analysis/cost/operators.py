"""The FLOPs of torch's operators, with a multiply-add as two.

Products, transforms and solvers count. Elementwise work, norms and softmax do not, as is usual.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten

Formula = Callable[..., float]
"""Takes an operator's arguments, and its output as `out_val`, and returns the FLOPs."""


def _fft(share: float) -> Formula:
    def flops(x: Tensor, axes: list[int], *_: Any, out_val: Tensor, **__: Any) -> float:
        signal = max(x, out_val, key=Tensor.numel)
        return share * signal.numel() * math.log2(math.prod(signal.shape[axis] for axis in axes))

    return flops


def _by_first(index: int) -> Formula:
    """A product with a vector reads each value of its other factor once."""
    return lambda *args, **_: 2 * args[index].numel()


# For each operator: its formula, and the arguments whose gradients each repeat its work.
_OWN: dict[Any, tuple[Formula, slice]] = {
    aten.mv: (_by_first(0), slice(0, 2)),
    aten.dot: (_by_first(0), slice(0, 2)),
    aten.addmv: (_by_first(1), slice(1, 3)),
    aten.addbmm: (lambda _, a, b, **__: 2 * a.numel() * b.shape[-1], slice(1, 3)),
    aten._cdist_forward: (lambda a, *_, out_val: 2 * out_val.numel() * a.shape[-1], slice(0, 2)),
    aten._fft_c2c: (_fft(5), slice(0, 1)),
    aten._fft_r2c: (_fft(2.5), slice(0, 1)),
    aten._fft_c2r: (_fft(2.5), slice(0, 1)),
    aten.linalg_solve_triangular: (
        lambda a, *_, out_val, **__: out_val.numel() * a.shape[-1],
        slice(0, 2),
    ),
}
_ADDS_A_PRODUCT = (aten.addmm, aten.baddbmm)
_IN_PLACE = {
    aten.addmm_: aten.addmm,
    aten.baddbmm_: aten.baddbmm,
    aten.addbmm_: aten.addbmm,
    aten.addmv_: aten.addmv,
}
# Words in the names of torch's operators that do more than elementwise work.
_HEAVY = {
    *("mm", "bmm", "addmm", "matmul", "linear", "trilinear", "conv", "convolution", "attention"),
    *("rnn", "lstm", "gru", "transformer", "linalg", "cholesky", "solve", "pdist", "euclidean"),
}
_LIGHT = (aten.linalg_vector_norm, aten.linalg_cross, aten._linalg_check_errors)


def formula_of(operator: Any) -> tuple[Formula, slice] | None:
    """Returns the operator's entry as in `_OWN`, or None. It sees `register_flop_formula` too."""
    operator = _IN_PLACE.get(operator, operator)
    if operator in _OWN:
        return _OWN[operator]
    if operator not in flop_registry:
        return None
    factors = slice(1, 3) if operator in _ADDS_A_PRODUCT else slice(0, 2)
    return flop_registry[operator], factors


def may_hide_flops(operator: Any) -> bool:
    """For an operator without a formula: whether it may be more than elementwise."""
    namespace, _, name = str(operator).partition(".")
    if namespace in ("aten", "prim", "prims", "profiler"):
        return operator not in _LIGHT and not _HEAVY.isdisjoint(name.split("_"))
    return name != "keep_bytes"  # the random bytes of tzoo's dropout


def attended_pairs(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> float:
    """The query-key pairs that a call of torch's attention allows, in all rows and heads."""
    queries, keys = q.shape[-2], k.shape[-2]
    if mask is None:
        square = min(queries, keys)
        seen = square * (square + 1) // 2 + (queries - square) * keys
        return q.shape[:-2].numel() * (seen if causal else queries * keys)
    allowed = mask if mask.dtype == torch.bool else mask > -1e4
    if causal:
        allowed = allowed & torch.ones(queries, keys, dtype=torch.bool).tril()
    return q.shape[:-1].numel() * keys * int(allowed.count_nonzero()) / allowed.numel()
