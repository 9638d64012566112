"""Recorded activations without their padding, so that no distillation loss can count it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tzoo.data.base import IGNORED, Batch
from tzoo.ops.host import on_host, upload

FEATURES, LOGITS = "head.features", "logits"


class Ragged(NamedTuple):
    """The real tokens, pairs of them, or scored places of each row, one row after another."""

    items: Tensor
    """(items, width). The width of scores is their heads."""
    counts: Tensor
    """How many items each row has."""


Activations = dict[str, Ragged]


def scored_places(batch: Batch) -> Tensor:
    """(rows, places), on the host: true where the task's loss has a term."""
    first = next(iter(batch.values()))
    targets = batch.get("targets")
    if targets is None or targets.is_floating_point():
        return torch.ones(len(first), 1, dtype=torch.bool)
    return (on_host(targets) != IGNORED).view(len(targets), -1)


def compact(values: Mapping[str, Tensor], names: Iterable[str], batch: Batch) -> Activations:
    """`values` holds each name, and the `mask` of its stack."""
    masks = {name.removesuffix("mask"): it for name, it in values.items() if name.endswith("mask")}
    activations = {}
    for name in names:
        value = values[name]
        if name in (FEATURES, LOGITS):
            real = on_host(batch["candidates"]) if "candidates" in batch else scored_places(batch)
        else:
            real = on_host(next(mask for stack, mask in masks.items() if name.startswith(stack)))
        if value.ndim == 4:
            value, real = value.permute(0, 2, 3, 1), real[:, :, None] & real[:, None, :]
        if value.ndim > 2:  # a head that was given targets has picked its places already
            places = upload(real.flatten().nonzero()[:, 0], value.device)
            value = value.flatten(0, -2).index_select(0, places)
        activations[name] = Ragged(value, upload(real.flatten(1).sum(1), value.device))
    return activations
