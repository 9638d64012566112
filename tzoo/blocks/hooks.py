"""Named points in a forward pass, at which a value can be read or replaced."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import Tensor

F = TypeVar("F", bound=Callable[..., object])

Hook = Callable[[Tensor], Tensor]
"""Is given the value at a point, and returns the one to go on with."""

Hooks = Mapping[str, Hook]
"""By the name of their point. There are none unless `tzoo.models.recording` sets some."""


def through(hooks: Hooks, name: str, value: Tensor) -> Tensor:
    return hooks[name](value) if name in hooks else value


def under(hooks: Hooks, prefix: str) -> Hooks:
    """The hooks whose names begin with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): it for name, it in hooks.items() if name.startswith(prefix)}


def tokenwise_hook(hook: F) -> F:
    """Declares that a torch forward hook needs no values at tokens that the head does not read.

    Any other forward hook inside a stack makes it compute every token.
    """
    hook.tokenwise = True  # type: ignore[attr-defined]
    return hook
