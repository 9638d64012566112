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
from tzoo.blocks.seeding import seeded
from tzoo.blocks.stack import Stack
from tzoo.models.base import Family, Model
from tzoo.ops.shards import is_sharded, sharded, wholes

Swaps = Mapping[nn.Parameter, nn.Parameter]


def build(options: Family, mesh: Any = None) -> Model:
    """`options.build()`, with the same values. With a `mesh`, each rank keeps its own rows."""
    if mesh is None:
        return options.build()
    if not options.is_built_in:  # a user's family may go on to change the layers that it has made
        return shard_layers(options.build(), mesh)
    seed, rows = torch.get_rng_state(), dict[nn.Parameter, Tensor]()

    def set_aside(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if isinstance(module, Layer):
            for weight in (it for it in module.parameters() if it not in rows):
                rows[weight] = sharded(weight, mesh)
                if options.users_parts:
                    note_values(weight)
                # Zeros that take no memory, since the stack has yet to try its layers out.
                weight.data = weight.new_zeros(()).expand(weight.shape)
        elif isinstance(module, Stack):
            swaps = stand_ins(weight for weight in module.parameters() if weight in rows)
            swap(module, swaps)
            rows.update({new: rows.pop(old) for old, new in swaps.items()})

    def initialize() -> None:
        """Fills the weights that are not on the meta device, as `options.build` would have."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(seed)
            with seeded("model"):
                options.initialize(model)

    with register_module_module_registration_hook(set_aside):
        model = options.build()
    initialize()
    with swapped(model, stand_ins(weight for weight in model.parameters() if weight not in rows)):
        for layer in model.blocks():
            weights = [weight for weight in layer.parameters() if weight.ndim]
            values = wholes([rows[weight] for weight in weights])
            made = {old: like(old, new.cpu()) for old, new in zip(weights, values, strict=True)}
            with swapped(layer, made):
                initialize()
            rows.update({weight: sharded(values, mesh) for weight, values in made.items()})
    swap(model, {weight: like(weight, values) for weight, values in rows.items()})
    return model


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
