"""Calls a new stack once, so that a mistake in a user's module is reported with its part's name."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.layers.base import Layer
from tzoo.blocks.modifiers.base import module_name
from tzoo.core.errors import TzooError, is_out_of_memory
from tzoo.core.options import Part
from tzoo.ops.attention import dense
from tzoo.ops.attention.dispatch import intercept

_ARGUMENTS = {
    "qkv": "q, k, v, context",
    "scores": "scores, q, k, head",
    "heads": "heads, x, context",
}


class Watched(NamedTuple):
    module: nn.Module
    part: Part
    arguments: str = "x, context"
    point: str = ""

    def __str__(self) -> str:
        at = f" at {self.point}" if self.point else ""
        return f"{self.part.kind} '{self.part.entry().name}'{at}"


def users_modules(layer: Layer, options: LayerOptions) -> list[Watched]:
    return [each for each in _modules(layer, options) if not each.part.is_built_in]


def try_out(watched: list[Watched], run: Callable[[], object]) -> None:
    """Raises if, during `run`, one of these modules is called wrongly or returns a wrong shape."""
    if found := failure(watched, run):
        _blame(*found)


@torch.no_grad()
def failure(
    watched: list[Watched], run: Callable[[], object]
) -> tuple[Watched, Tensor, Exception] | None:
    """The one of these modules that fails during `run`, with its input and its error."""
    running: list[tuple[Watched, Tensor]] = []

    def enter(each: Watched, module: nn.Module, given: tuple[Any, ...]) -> None:
        running.append((each, given[0]))

    def leave(each: Watched, module: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        wanted, found = (
            _described(given[:3] if each.point == "qkv" else given[0]),
            _described(output),
        )
        if found != wanted:
            raise TzooError(f"{each} returns {found}. Make it return {wanted}, as it was given.")
        running.pop()

    with ExitStack() as undo:
        # This kernel takes every call and compiles nothing, and no outer handler sees the trial.
        undo.enter_context(intercept(lambda call, _: dense.attend(*call[1:])))
        for each in watched:
            undo.enter_context(each.module.register_forward_pre_hook(partial(enter, each)))
            undo.enter_context(each.module.register_forward_hook(partial(leave, each)))
        try:
            run()
        except Exception as error:  # a user's module may raise anything
            if running and not is_out_of_memory(error):
                return *running[-1], error
    return None


def _blame(each: Watched, x: Tensor, error: Exception) -> None:
    """Raises, unless the module may need another length or a GPU, which a real call would give."""
    if isinstance(error, TzooError):
        raise error
    takes_any_input = each.part.kind in ("norm", "modifier") and not torch.cuda.is_available()
    if isinstance(error, TypeError) or takes_any_input:
        arguments = "x" if hasattr(each.part, "wrapped") else each.arguments
        raise TzooError(
            f"{each} raised {type(error).__name__}: {str(error).rstrip('.')}. Make it take "
            f"({arguments}), where {arguments.partition(',')[0]} has a shape such as "
            f"{tuple(x.shape)}{', with the channels last' * arguments.startswith('x')}."
        ) from error


def _modules(layer: Layer, options: LayerOptions) -> Iterator[Watched]:
    yield Watched(layer, options.block)
    yield Watched(layer.attention, options.mixer)
    yield Watched(layer.feedforward, options.feedforward_part)
    for name in layer.branch_names:
        yield Watched(layer.norm(name), options.norm, "x")
    for path, module in layer.named_modules():
        for part in options.modifiers:
            at = re.search(rf"modifiers\.(\w+)\.{re.escape(module_name(part))}_*$", path)
            if at and at[1] != "sinks":  # which are given no input to compare their output with
                yield Watched(module, part, _ARGUMENTS.get(at[1], "x, context"), at[1])


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_described, value))})"
    return "None" if value is None else f"a {type(value).__name__}"
