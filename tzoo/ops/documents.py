"""Gathers the tokens of each document from rows that are padded anywhere, packed, or both."""

import torch
from torch import Tensor

from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens


def windows(x: Tensor, tokens: Tokens, size: int, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's last `size` tokens within its document, as (batch, length, size, width).

    `earlier` holds the `size - 1` real tokens before `x`. The second result is `earlier` for the
    next call.
    """
    batch, length, width = x.shape
    earlier = x.new_zeros(batch, size - 1, width) if earlier is None else earlier
    if tokens.layout is not None:
        line = torch.cat([earlier, x], 1)
        return line.unfold(1, size, 1).mT, line[:, length:]
    real, steps = tokens.real[:, 0].expand(batch, length), torch.arange(size, device=x.device)
    rows, count = torch.arange(batch, device=x.device)[:, None], real.cumsum(1)
    # Real tokens move to the front, so that padding between them takes no place in a window.
    place = torch.where(real, count - 1, length - (~real).cumsum(1))
    line = torch.cat([earlier, torch.zeros_like(x).scatter(1, place[..., None].expand_as(x), x)], 1)
    found = line[rows[..., None], place[..., None] + steps]
    inside = real[..., None] & (tokens.position[:, 0, :, None] + steps >= size - 1)
    return found.where(inside[..., None], 0), line[rows, count[:, -1:] + steps[:-1]]


def by_length(tokens: Tokens, batch: int) -> list[Tensor]:
    """For each length that documents have, their tokens' flat indices: (documents, length)."""
    host, device = tokens.host, tokens.position.device
    real, position = (it[:, 0].expand(batch, -1).flatten() for it in (host.real, host.position))
    places = real.nonzero()[:, 0]
    starts = (position[places] == 0).nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([len(places)]))
    return [
        upload(places[starts[lengths == length, None] + torch.arange(length)], device)
        for length in lengths.unique().tolist()
    ]
