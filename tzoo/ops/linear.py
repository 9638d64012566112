"""A linear map's product, by the fastest means at hand."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.ops import onednn, prepacked
from tzoo.ops.cpu_graphs import is_lowering
from tzoo.ops.int8 import Int8Weight


def linear(x: Tensor, weight: Tensor | Int8Weight, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Int8Weight):
        return weight.product(x, bias)
    if is_lowering():
        return F.linear(x, weight, bias)
    # A packed copy gives no gradient, and torch.compile cannot trace the search for it.
    plain = torch.is_grad_enabled() or torch.compiler.is_compiling()
    if not plain and (packed_weights := prepacked.active.get()):
        return packed_weights.linear(x, weight, bias)
    return (onednn.product if onednn.speeds_up(x, weight) else F.linear)(x, weight, bias)
