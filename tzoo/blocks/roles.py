"""What each parameter is for. Initialization, weight decay, Muon and muP go by it."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Literal, get_args

from torch import nn

from tzoo.core.errors import TzooError

Role = Literal["embedding", "hidden", "output", "other"]
_HEAD = re.compile(r"(\w+\.)?head")  # the model's, or a tower's


def roles(model: nn.Module) -> dict[str, Role]:
    """The role of each parameter, in the order of `named_parameters`.

    Vectors, biases and complex numbers are `other`, the table of an `nn.Embedding` is `embedding`,
    and any other matrix is `hidden`. A module overrules this for the matrices inside it with an
    attribute such as `roles = {"gate.*": "other"}`. The innermost one that names a matrix decides.
    """
    found = dict(_walk(model, "", []))
    return {name: found[name] for name, _ in model.named_parameters()}


def output_layers(model: nn.Module) -> set[nn.Module]:
    """The last map of each head: its child named `output`."""
    heads = (module for name, module in model.named_modules() if _HEAD.fullmatch(name))
    return {layer for head in heads for name, layer in head.named_children() if name == "output"}


def _walk(
    module: nn.Module, path: str, declared: list[tuple[str, Role]]
) -> Iterator[tuple[str, Role]]:
    own = getattr(module, "roles", None)
    for pattern, role in own.items() if isinstance(own, dict) else ():
        if role not in get_args(Role):
            known = ", ".join(get_args(Role))
            raise TzooError(f"{type(module).__name__}.roles: '{role}' is none of {known}.")
        declared = [(path + pattern, role), *declared]
    for name, parameter in module.named_parameters(recurse=False):
        default: Role = "embedding" if isinstance(module, nn.Embedding) else "hidden"
        named = (role for pattern, role in declared if fnmatchcase(path + name, pattern))
        is_matrix = parameter.ndim > 1 and "bias" not in name and not parameter.is_complex()
        yield path + name, next(named, default) if is_matrix else "other"
    for name, child in module.named_children():
        yield from _walk(child, f"{path}{name}.", declared)
