"""A short causal convolution of each channel, which stays within documents."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.ops.tokens import Tokens


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tokens, earlier: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Convolves (batch, length, channels) with (channels, size), whose last tap is the token's own.

    `earlier` holds the `size - 1` real tokens before `x`. The second result is `earlier` for the
    next call.
    """
    (batch, length, channels), reach = x.shape, weight.shape[1] - 1
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    earlier = x.new_zeros(batch, reach, channels) if earlier is None else earlier
    line = torch.cat([earlier, x], 1)
    if tokens.layout is not None:
        # Elsewhere the compiler fuses the taps, or torch has no fast depthwise convolution.
        fast = x.is_cpu and x.dtype != torch.float64 and not torch.compiler.is_compiling()
        convolve = _depthwise if fast and length > 1 else _by_taps
        return convolve(line, weight, bias), line[:, length:]
    real, position = (it[:, 0].expand(batch, length) for it in (tokens.real, tokens.position))
    # Padding moves to the front of the line, so that it takes no place between two tokens.
    held = torch.cat([real.new_ones(batch, reach), real], 1)
    gaps = (~held).cumsum(1)
    place = torch.where(held, held.cumsum(1) + gaps[:, -1:], gaps) - 1
    order = torch.zeros_like(place).scatter(1, place, torch.ones_like(place).cumsum(1) - 1)
    line, position = _rows(line, order), F.pad(position, (reach, 0)).gather(1, order)
    y = _by_taps(line, weight, bias, position[:, reach:])
    return _rows(y, (place[:, reach:] - reach).clamp(min=0)), line[:, length:]


def _depthwise(line: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As an image of one column with channels last, whose gradient oneDNN computes fastest."""
    column = line[:, :, None].permute(0, 3, 1, 2)
    y = F.conv2d(column, weight[:, None, :, None], bias, groups=len(weight))
    return y.permute(0, 2, 3, 1).flatten(1, 2)


def _by_taps(
    line: Tensor, weight: Tensor, bias: Tensor | None, position: Tensor | None = None
) -> Tensor:
    """A tap that reaches further back than a token's `position` is left out."""
    reach = weight.shape[1] - 1
    length, taps = line.shape[1] - reach, weight.T.contiguous()
    y = line[:, reach:] * taps[reach]
    for back in range(1, reach + 1):
        before = line.narrow(1, reach - back, length)
        if position is not None:
            before = before * (position >= back)[..., None].to(line.dtype)
        y = torch.addcmul(y, before, taps[reach - back])
    return y if bias is None else y + bias


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[b, index[b, n]]`, as copies of whole rows."""
    first = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    picked = x.flatten(0, 1).index_select(0, (first + index).flatten())
    return picked.view(*index.shape, x.shape[2])
