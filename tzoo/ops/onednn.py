"""The private operators of torch's oneDNN back end, and the only file that calls them.

torch sends float32 products to MKL, which leaves half of some processors' width unused.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from tzoo.ops.exporting import is_exporting
from tzoo.ops.hardware import has_fast_bf16, small_onednn_caches

_LEAST_WORK = 2**24  # multiplications; below this the call costs more than it saves
_TYPICAL_ROWS = 16  # with a hint of 1 row, oneDNN keeps the plain layout and is half as fast
ZERO_POINT = 128  # oneDNN is twice as fast as `_int_mm` for few rows, but only with unsigned inputs
IS_AVX = torch.backends.cpu.get_cpu_capability().startswith("AVX")
_AVAILABLE = (
    IS_AVX
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
MULTIPLIES_INT8 = bool(
    _AVAILABLE
    and hasattr(torch.ops.onednn, "qlinear_pointwise")
    and torch.cpu.get_capabilities().get("avx512_vnni")
)
"""Whether `int8_product` is fast and exact. Without these instructions its sums saturate."""
HAS_AMX = bool(MULTIPLIES_INT8 and torch.cpu.get_capabilities().get("amx_int8"))
"""Whether it has matrix units for that, which no kernel on vectors can match over many rows."""
OUTRUNS_MKL = bool(
    _AVAILABLE
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)
"""Whether its float32 products are twice as fast as those in torch's own kernels."""

# Each int8 weight's version, its copy in oneDNN's layout and its zero points.
_packed_int8 = WeakTensorKeyDictionary()


def speeds_up(x: Tensor, weight: Tensor) -> bool:
    """Whether `product` can stand in for `F.linear` here, and gains by it."""
    return (
        _AVAILABLE
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not is_exporting()
        and x.numel() * len(weight) >= _LEAST_WORK
    )


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with its gradients."""
    return _Product.apply(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` of two float32 matrices, without gradients. A transposed `a` is copied first."""
    return _direct(a, b.T, None)


def weight_gradient(d_outputs: Tensor, inputs: Tensor) -> Tensor:
    """`d_outputs.T @ inputs`, on any device."""
    if not speeds_up(d_outputs.T, inputs.T):
        return d_outputs.T @ inputs
    multiply = product if torch.is_grad_enabled() else _multiply
    # The first operand gets a transposing copy, so the narrower one goes there.
    if d_outputs.shape[1] <= inputs.shape[1]:
        return multiply(d_outputs.T, inputs.T)
    return multiply(inputs.T, d_outputs.T).T.contiguous()


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """Whether this build of torch has the operators, and they give the public call's result."""
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_fast_bf16("cpu"))
    if not (_AVAILABLE and native):
        return False
    weight = torch.arange(-8, 8, dtype=dtype, device="cpu").view(4, 4)
    try:
        with torch.autocast("cpu", enabled=False):
            result = packed_product(weight, pack(weight), weight[0])
            return torch.equal(result, F.linear(weight, weight, weight[0]))
    except (AttributeError, RuntimeError):
        return False


@cache
def bound_caches() -> None:
    """Makes the first calls to oneDNN, which fix how many compiled shapes it keeps."""
    probe = torch.ones(4, dtype=torch.float32, device="cpu")
    if type(probe) is Tensor:  # and not the stand-in of a tracer, which computes nothing
        with small_onednn_caches():
            F.gelu(probe)
            can_pack(torch.float32)


def pack(weight: Tensor) -> Tensor:
    """A copy in the layout that oneDNN reads fastest."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def packed_product(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, without gradients."""
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def int8_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """`F.linear(x - ZERO_POINT, weight) * scales` in float32, summed in int32. `x` holds bytes."""
    if torch.compiler.is_compiling() or weight.is_inference():  # it has no version counter
        x = x.float() - ZERO_POINT
        if x.shape[1] == 1:  # the operator misreads the strides of a single column
            return x * weight.T * scales
        return torch._int_mm(x.to(torch.int8), weight.T).float() * scales
    version, held = (weight.data_ptr(), weight._version), _packed_int8.get(weight)
    if held is None or held[0] != version:
        packed = torch.ops.onednn.qlinear_prepack(weight.detach(), [_TYPICAL_ROWS, x.shape[1]])
        held = _packed_int8[weight] = version, packed, scales.new_zeros(len(weight)).long()
    return torch.ops.onednn.qlinear_pointwise.default(
        x, 1.0, ZERO_POINT, held[1], scales, held[2], None, 1.0, 0, torch.float32, "none", [], ""
    )


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (_traceable if torch.compiler.is_compiling() else _direct)(x, weight, bias)


def _direct(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # other strides would get oneDNN's slow reference kernel
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


_traceable = torch.library.custom_op("tzoo::product", _direct, mutates_args=())
_traceable.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, inputs = gradient.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        multiply = product if torch.is_grad_enabled() else _multiply
        d_x = multiply(gradient, weight.T) if ctx.needs_input_grad[0] else None
        d_weight = weight_gradient(rows, inputs) if ctx.needs_input_grad[1] else None
        return d_x, d_weight, rows.sum(0) if ctx.needs_input_grad[2] else None
