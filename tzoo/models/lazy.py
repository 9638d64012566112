"""Stored tensors that are read one at a time, so that a model is never whole in memory."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tzoo.core.errors import TzooError


@dataclass(frozen=True)
class LazyTensor:
    outline: Tensor
    """Its shape and type, on the meta device."""
    read: Callable[[], Tensor]

    @property
    def shape(self) -> torch.Size:
        return self.outline.shape

    @classmethod
    def holding(cls, tensor: Tensor) -> Self:
        return cls(_outline(tensor), lambda: tensor)

    @classmethod
    def of(cls, make: Callable[..., Tensor], *parts: "LazyTensor") -> Self:
        """What `make` gives for the values of `parts`."""
        outline = make(*(part.outline for part in parts))
        return cls(outline, lambda: make(*(part.read() for part in parts)))


def open_file(file: Path) -> dict[str, LazyTensor]:
    """The tensors of a safetensors file. Each is mapped on its own, and unmapped when dropped."""
    with _opened(file) as stored:
        return {
            name: LazyTensor(_outline(stored.get_tensor(name)), partial(_read, file, name))
            for name in stored.keys()  # noqa: SIM118
        }


def open_shards(files: list[Path]) -> dict[str, LazyTensor]:
    """The tensors that torch.distributed.checkpoint wrote, with each rank's rows joined."""
    pieces: dict[str, dict[tuple[int, ...], LazyTensor]] = {}
    for file in files:
        with _opened(file) as stored:
            places = json.loads(stored.metadata()["DCP_SHARDING_INFO"])
        for name, piece in open_file(file).items():
            if piece.shape.numel() or name not in pieces:
                pieces.setdefault(name, {})[tuple(places[name]["saved_offsets"])] = piece
    ordered = {name: [rows[start] for start in sorted(rows)] for name, rows in pieces.items()}
    return {name: LazyTensor.of(_joined, *rows) for name, rows in ordered.items()}


def _joined(*rows: Tensor) -> Tensor:
    return torch.cat(rows) if len(rows) > 1 else rows[0]


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _read(file: Path, name: str) -> Tensor:
    with _opened(file) as stored:
        return stored.get_tensor(name)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as stored:
            yield stored
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise TzooError(f"{file}: unreadable ({error}). Restore it from a copy.") from None
