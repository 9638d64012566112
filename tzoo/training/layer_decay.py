"""Rates that fall from a model's head to its input (Clark et al., 2020), as BEiT and MAE use."""

from collections import defaultdict
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from torch import nn

from tzoo.blocks.stack import Stack
from tzoo.models.base import Model


def decayed_groups(
    groups: Iterable[dict[str, Any]], model: Model, decay: float
) -> list[dict[str, Any]]:
    """Splits groups, which name their `lr`, by how far below the head their parameters lie."""
    below, split = layers_below_the_head(model) if decay < 1 else {}, []
    for group in groups:
        alike = defaultdict(list)
        for parameter in group["params"]:
            alike[below.get(parameter, 0)].append(parameter)
        split += [(n, group | {"params": alike[n], "lr": group["lr"] * decay**n}) for n in alike]
    # The first group's rate is the one that is logged, so the head's goes first.
    return [group for _, group in sorted(split, key=itemgetter(0))]


def layers_below_the_head(model: Model) -> dict[nn.Parameter, int]:
    """The last layer lies 1 below the head, and the embeddings 1 below the first layer.

    A decoder's layers follow its encoder's, and each tower counts from its own head. The head and
    the final norm are left out.
    """
    found: dict[nn.Parameter, int] = {}
    parts = [it for name, it in model.named_children() if name not in ("head", "scaffold")]
    left = sum(len(part.blocks) for part in parts if isinstance(part, Stack))

    def note(module: nn.Module, below: int) -> None:
        for parameter in module.parameters():
            found.setdefault(parameter, below)  # a shared weight goes by its first use

    for part in parts:
        if isinstance(part, Model):
            found |= layers_below_the_head(part)
        elif isinstance(part, Stack):
            note(part.position, left + 1)
            for block in part.blocks:
                note(block, left)
                left -= 1
            note(part, left)
        elif left:
            note(part, left + 1)
    return {parameter: below for parameter, below in found.items() if below}
