"""Named tensors in safetensors files, written and read by any number of ranks.

torch.distributed.checkpoint decides which rank writes and reads what. Its default storage keeps a
pickle, so its safetensors storage is used: reading these files never runs code.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import Tensor

from tzoo.ops import shards
from tzoo.training import ranks

# A file is assembled in memory before it is written, so each holds only a small part.
_FILES, _LEAST_BYTES, _MOST_BYTES = 16, 2**24, 2**28


class StoredTensors(NamedTuple):
    outlines: dict[str, Tensor]
    """Each tensor's whole shape and type, on the meta device."""
    fill: Callable[[dict[str, Tensor]], None]
    """Reads this rank's part of the named tensors into them."""


def write(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """All ranks call this together. If one fails, all raise its error."""
    total = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    files, written, limit = {}, 0, min(max(total // _FILES, _LEAST_BYTES), _MOST_BYTES)
    for name, tensor in tensors.items():
        files[name] = 1 + written // limit
        written += tensor.numel() * tensor.element_size()
    with _plain_errors():
        dcp.save(
            {name: tensor.detach().contiguous() for name, tensor in tensors.items()},
            storage_writer=dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True),
            # Buffers may differ between ranks, and DDP goes by those of rank 0.
            planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True),
            no_dist=ranks.size() == 1,
        )


def open_written(folder: Path) -> StoredTensors:
    reader = dcp.HuggingFaceStorageReader(str(folder))
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    outlines = {
        name: torch.empty(it.size, dtype=it.properties.dtype, device="meta")
        for name, it in stored.items()
    }

    def fill(targets: dict[str, Tensor]) -> None:
        with _plain_errors():
            dcp.load(targets, storage_reader=reader, no_dist=True)

    return StoredTensors(outlines, fill)


def open_by_rank(folder: Path, count: int, opened: ExitStack) -> StoredTensors:
    """The files of format 1: one for each rank, with the rows that it held of every tensor."""
    pieces: dict[str, list[Any]] = {}
    for rank in range(count):
        file = opened.enter_context(safe_open(folder / f"rank-{rank}.safetensors", "pt"))
        for name in file.keys():  # noqa: SIM118
            pieces.setdefault(name, []).append(file)

    def whole(name: str, device: str) -> Tensor:
        parts = [file.get_tensor(name).to(device) for file in pieces[name]]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    @torch.no_grad()
    def fill(targets: dict[str, Tensor]) -> None:
        for name, target in targets.items():
            shards.local(target).copy_(shards.own_part(target, whole(name, "cpu")))

    return StoredTensors({name: whole(name, "meta") for name in pieces}, fill)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raises the first rank's own error, in place of a BaseException that wraps them all."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        raise error.failures[min(error.failures)][0] from None
