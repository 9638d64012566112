"""Weights that are read, converted and written one at a time, so that none wait in memory."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from tzoo.ops.shards import whole


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """What `make` gives for `parts`, which are mapped from a file, sharded, or lazy themselves."""

    make: Callable[..., Tensor]
    parts: tuple["Tensor | LazyTensor", ...]

    @cached_property
    def _outline(self) -> Tensor:
        return self.make(*(torch.empty(p.shape, dtype=p.dtype, device="meta") for p in self.parts))

    @property
    def shape(self) -> torch.Size:
        return self._outline.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._outline.dtype


Weight = Tensor | LazyTensor


def values_of(weight: Weight) -> Tensor:
    """The whole tensor. If a part is sharded, all ranks must call this together."""
    if isinstance(weight, LazyTensor):
        return weight.make(*map(values_of, weight.parts))
    return whole(weight)


def write_in_turn(weights: Mapping[str, Weight], values: Iterable[Tensor], file: Path) -> None:
    """Writes a safetensors file from `values`, in the order of `weights`.

    The library's own writer needs all tensors at once.
    """
    entries, end = {}, 0
    for name, weight in weights.items():
        start, end = end, end + weight.shape.numel() * weight.dtype.itemsize
        place = {"shape": weight.shape, "data_offsets": (start, end)}
        entries[name] = {"dtype": _type_name(weight.dtype), **place}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for value in values:
            stream.write(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)


@cache
def _type_name(dtype: torch.dtype) -> str:
    return json.loads(save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]
