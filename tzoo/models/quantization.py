"""Which weights of a model are held in int8, and the swap to and fro."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from torch import nn

from tzoo.blocks.linear import Linear
from tzoo.blocks.stack import Stack
from tzoo.core.errors import TzooError
from tzoo.ops.int8 import Int8Weight

M = TypeVar("M", bound=nn.Module)


def to_int8(model: M) -> M:
    """In place. A weight that several modules share stays shared."""
    made: dict[nn.Parameter, Int8Weight] = {}
    for name, module, table in list(_holders(model)):
        weight = module.weight
        if not (weight.is_meta or weight.sum().isfinite() or weight.isfinite().all()):
            raise TzooError(f"{name}.weight: is not finite, so it cannot be quantized.")
        if weight not in made:
            made[weight] = Int8Weight.of(weight, table).train(module.training)
        del module.weight
        module.weight = made[weight]
    for stack in (module for module in model.modules() if isinstance(module, Stack)):
        stack.skips_padding = True  # sentences in a batch are often half padding
    return model


def to_float(model: M) -> M:
    """In place. The weights keep their rounding errors."""
    for module in list(model.modules()):
        if isinstance(weight := getattr(module, "weight", None), Int8Weight):
            del module.weight
            module.weight = nn.Parameter(weight[:])
    return model


def _holders(model: nn.Module) -> Iterator[tuple[str, Any, bool]]:
    """Each module whose weight is rounded, and whether that weight is a table.

    A module names the children that are its `tables`, and those that it `keeps_float`.
    """
    for path, parent in model.named_modules():
        for name, module in parent.named_children():
            weight = getattr(module, "weight", None)
            if not (isinstance(weight, nn.Parameter) and weight.is_floating_point()):
                continue
            place = f"{path}.{name}".removeprefix(".")
            if name in _named(parent, "tables"):
                yield place, module, True
            elif name in _named(parent, "keeps_float"):
                continue
            elif isinstance(module, Linear) or type(module) in (nn.Linear, nn.Conv2d):
                yield place, module, False


def _named(module: nn.Module, declaration: str) -> Sequence[str]:
    names = getattr(module, declaration, ())
    return names if isinstance(names, tuple | list) else ()  # a user's `tables` may be its weights
