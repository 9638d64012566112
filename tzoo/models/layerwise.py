"""Models whose layers are sharded over the ranks of a mesh, and are only whole one at a time.

Such a model is a plain one, except that its layers' parameters are `DTensor`s.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from tzoo.blocks.initialization.authored import note_values
from tzoo.blocks.layers.base import Layer
from tzoo.blocks.stack import Stack
from tzoo.models.base import Family, Model, initializer
from tzoo.ops.shards import is_sharded, sharded, wholes

Swaps = Mapping[nn.Parameter, nn.Parameter]


def build(options: Family, mesh: Any = None) -> Model:
    """`options.build()`, with the same values. With a `mesh`, each rank keeps its own rows."""
    if mesh is None:
        return options.build()
    # A user's family may go on to change the layers that it has made.
    if any(part.kind == "model" for part in options.users_parts):
        return shard_layers(options.build(), mesh)
    builder = _Builder(mesh, bool(options.users_parts))
    token = initializer.set(builder.initialize)
    try:
        with register_module_module_registration_hook(builder.set_aside):
            model = options.build()
    finally:
        initializer.reset(token)
    swap(model, {weight: like(weight, rows) for weight, rows in builder.rows.items()})
    return shard_layers(model, mesh)


class _Builder:
    """Lets every constructor run as on one device, and takes each layer's values away at once."""

    def __init__(self, mesh: Any, has_authors: bool) -> None:
        self.mesh, self.has_authors = mesh, has_authors
        self.rows: dict[nn.Parameter, Tensor] = {}
        """The sharded values, by the empty parameter that stands in the layer."""

    def set_aside(self, parent: nn.Module, name: str, module: nn.Module | None) -> None:
        """Is told of each module once it is made."""
        if isinstance(module, Layer):
            for weight in (it for it in module.parameters() if it.ndim and it not in self.rows):
                self.rows[weight] = sharded(weight, self.mesh)
                if self.has_authors:
                    note_values(weight)
                # Zeros that take no memory, since the stack has yet to try its layers out.
                weight.data = weight.new_zeros(()).expand(weight.shape)
        elif isinstance(module, Stack):
            swaps = stand_ins(self._set_aside_in(module))
            swap(module, swaps)
            self.rows |= {new: self.rows.pop(old) for old, new in swaps.items()}

    def initialize(self, options: Family, model: Model) -> None:
        """First all that is whole, then each layer. An `init` skips what is on the meta device."""
        options.initialize(model)
        with swapped(model, stand_ins(it for it in model.parameters() if it not in self.rows)):
            for layer in model.blocks():
                weights = self._set_aside_in(layer)
                values = wholes([self.rows[weight] for weight in weights])
                made = {old: like(old, new.cpu()) for old, new in zip(weights, values, strict=True)}
                with swapped(layer, made):
                    options.initialize(model)
                self.rows |= {weight: sharded(it, self.mesh) for weight, it in made.items()}

    def _set_aside_in(self, module: nn.Module) -> list[nn.Parameter]:
        return [weight for weight in module.parameters() if weight in self.rows]


def shard_layers(model: Model, mesh: Any) -> Model:
    """Shards, in place, the parameters of layers that are still whole."""
    for layer in model.blocks():
        weights = (weight for weight in layer.parameters() if not is_sharded(weight))
        swap(model, {weight: like(weight, sharded(weight, mesh)) for weight in weights})
    return model


def in_layers(model: Model) -> set[nn.Parameter]:
    return {weight for layer in model.blocks() for weight in layer.parameters()}


def like(weight: nn.Parameter, values: Tensor) -> nn.Parameter:
    """A parameter with other values, and with what else has been noted on `weight`."""
    made = nn.Parameter(values.detach(), weight.requires_grad)
    if not (is_sharded(weight) or is_sharded(values)):
        vars(made).update(vars(weight))
    return made


def stand_ins(weights: Iterable[nn.Parameter]) -> dict[nn.Parameter, nn.Parameter]:
    """For each, one of its shape on the meta device."""
    return {it: like(it, torch.empty(it.shape, dtype=it.dtype, device="meta")) for it in weights}


def swap(module: nn.Module, swaps: Swaps) -> None:
    """Replaces parameters under all of their names, so that tied ones stay tied."""
    for inner in module.modules():
        for name, weight in list(inner.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in swaps:
                setattr(inner, name, swaps[weight])


@contextmanager
def swapped(module: nn.Module, swaps: Swaps) -> Iterator[None]:
    swap(module, swaps)
    try:
        yield
    finally:
        swap(module, {new: old for old, new in swaps.items()})
