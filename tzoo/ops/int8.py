"""An int8 weight that is a drop-in replacement for the float weight."""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from tzoo.ops import int8_planes, native, onednn
from tzoo.ops.cpu_graphs import is_lowering, is_recording
from tzoo.ops.exporting import is_exporting
from tzoo.ops.int8_planes import TINY

_LARGEST = 127
_FEW_ROWS = 4
_VALUES_FOR_KERNEL, _WIDEST_FOR_KERNEL = 2**18, 2**13


class Int8Weight(nn.Module):
    """`values * scales` by output channel; in a table, then `* spreads + centres` by column.

    torch's functions take it for the tensor that it stands for.
    """

    values: nn.Parameter
    scales: Tensor
    spreads: Tensor | None
    centres: Tensor | None

    def __init__(
        self, values: Tensor, scales: Tensor, spreads: Tensor | None, centres: Tensor | None
    ) -> None:
        super().__init__()
        self.values = nn.Parameter(values, requires_grad=False)
        for name, vector in (("scales", scales), ("spreads", spreads), ("centres", centres)):
            self.register_buffer(name, vector)

    @classmethod
    def of(cls, weight: Tensor, table: bool = False) -> Self:
        """A `table` has a row for each token or position.

        Its columns are centred and scaled first. A column that is nearly the same for all tokens
        may meet a huge activation in the output layer, where its rounding errors would swamp the
        logits.
        """
        exact, spreads, centres = weight.detach().flatten(1).float(), None, None
        if table:
            centres = exact.mean(0)
            exact = exact - centres
            spreads = exact.abs().amax(0)
            exact /= spreads.clamp(min=TINY)
        scales = exact.abs().amax(1) / _LARGEST
        values = (exact / scales.clamp(min=TINY)[:, None]).round_().to(torch.int8)
        return cls(values.view(weight.shape), scales, spreads, centres).to(weight.dtype)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.scales.dtype

    @property
    def device(self) -> torch.device:
        return self.scales.device

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Tensor:
        """These rows, as floats."""
        scales = self.scales[rows][(..., *[None] * (self.values.ndim - 1))]
        found = self.values[rows].to(scales.dtype) * scales
        return (
            found
            if self.spreads is None or self.centres is None
            else found * self.spreads + self.centres
        )

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.embedding:
            return args[1][args[0]]
        if function is F.linear and isinstance(args[1], cls):
            return args[1].product(args[0], *args[2:], **kwargs or {})
        return function(*(it[:] if isinstance(it, cls) else it for it in args), **kwargs or {})

    def product(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear`. In integers on a CPU; elsewhere the weight is widened for the call."""
        values = self._parameters["values"]  # each look-up of an attribute takes a microsecond
        assert values is not None
        fits = x.shape[-1] == values.shape[1] and (bias is None or bias.shape == values.shape[:1])
        if not (fits and x.is_cpu and values.is_cpu and values.dtype == torch.int8):
            return F.linear(x, self[:].to(x.dtype), bias)
        if is_exporting():
            return self._in_integers(x, values, bias)
        if torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False)):
            return _Product.apply(x, self, bias)
        if (is_lowering() and x.numel() == x.shape[-1]) or _reads_floats(x, values):
            return self._with_float_inputs(x, bias)
        if onednn.MULTIPLIES_INT8 and x.numel() and x.dtype != torch.float64:
            return self._in_integers(x, values, bias)
        return F.linear(x, self[:].to(x.dtype), bias)

    def _in_integers(self, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        multiply = _native_product() if _suits_kernel(x, values) else int8_planes.product
        scales, spreads, rows = self._buffers["scales"], self._buffers["spreads"], x.float()
        assert scales is not None
        if spreads is None:
            out = multiply(rows, values, scales, bias)
        else:
            out = self._shifted(
                multiply((rows * spreads).float(), values, scales, bias), rows, None
            )
        return out if rows is x else out.to(x.dtype)

    def _with_float_inputs(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """These kernels widen each weight as they read it, so the inputs need no rounding."""
        spreads = self.spreads
        if spreads is None and is_lowering():
            return scaled_linear(x, self.values, bias, self.scales)
        rows = x.reshape(-1, x.shape[-1])
        spread = (rows if spreads is None else rows * spreads).to(x.dtype)
        if is_lowering():
            out = scaled_linear(spread, self.values, None, self.scales)
        else:
            out = torch._weight_int8pack_mm(spread, self.values, self.scales.to(x.dtype))
        return self._shifted(out, rows, bias).view(*x.shape[:-1], -1)

    def _shifted(self, out: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
        """Adds the bias, and what a table's centres give for these input rows, in place."""
        if bias is not None:
            out += bias
        if (centres := self.centres) is not None:
            out += (rows.float() * centres).sum(-1, keepdim=True)
        return out

    def extra_repr(self) -> str:
        return " x ".join(map(str, self.shape))


@wrap_torch_function(lambda x, *_: (x,))
def scaled_linear(x: Tensor, values: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
    """A recorder sees this as one call, for which there is a native kernel."""
    return F.linear(x, (values * scales[:, None]).to(x.dtype), bias)


def _reads_floats(x: Tensor, values: Tensor) -> bool:
    """That kernel is fast only for a few bfloat16 rows. It crashes unless all rows are aligned."""
    few = x.dtype == torch.bfloat16 and 0 < x.numel() <= _FEW_ROWS * x.shape[-1]
    if not (few and onednn.IS_AVX and x.shape[-1] % 16 == 0) or torch.compiler.is_compiling():
        return False
    return all(it.is_contiguous() and it.data_ptr() % 32 == 0 for it in (x, values))


def _suits_kernel(x: Tensor, values: Tensor) -> bool:
    """Small models would not repay loading it. Its sums would overflow in wider rows."""
    if torch.compiler.is_compiling() or is_recording() or type(x) is not Tensor:
        return False
    outputs, width = values.shape
    fits = width % 32 == 0 and width <= _WIDEST_FOR_KERNEL and values.is_contiguous()
    if not fits or (onednn.HAS_AMX and x.numel() > _FEW_ROWS * width):
        return False
    return outputs * width >= _VALUES_FOR_KERNEL and native.available()


@cache
def _native_product() -> Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]:
    from tzoo.ops.native.int8_product import product

    return product


class _Product(torch.autograd.Function):
    """A straight-through estimator: the input gets the gradient of the unrounded product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Int8Weight, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return weight.product(x, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows = gradient.reshape(-1, gradient.shape[-1])
        d_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return gradient @ ctx.weight[:].to(gradient.dtype), None, d_bias
