"""A key-value cache whose contents are the inputs and outputs of a graph."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tzoo.blocks.cache import Cache, Memory
from tzoo.blocks.modifiers.base import module_name
from tzoo.blocks.stack import Stack
from tzoo.core.errors import TzooError
from tzoo.ops.tokens import Tokens

Axes = tuple[str | int, ...]
"""A name for each axis that varies, and the size of each other."""

_SIDES = {"k": "key", "v": "value"}


class CacheLayout:
    """What a causal stack keeps, found by letting it `read` one token into a real cache."""

    def __init__(self, stack: Stack, read: Callable[[Tensor, Cache], object]) -> None:
        probe = Cache()
        with torch.no_grad():
            read(torch.zeros(1, 1, dtype=torch.long), probe)
        self.patterns = list(probe.histories)
        self.past: dict[str, Axes] = {}
        self.present: dict[str, Axes] = {}
        self.cross: dict[str, Axes] = {}
        held: dict[Any, Tensor] = {
            key: it for each in probe.histories.values() for key, it in each.buffers.items()
        }
        self.keys = sorted(held)
        for key in self.keys:
            _, heads, _, width = held[key].shape
            self.past[_name("past_key_values", *key)] = "batch", heads, "past", width
            self.present[_name("present", *key)] = "batch", heads, "total", width
        self.crossing = []
        for key, state in probe.states.items():
            layer, kind = key if isinstance(key, tuple) else (None, key)
            if layer is None or kind != "cross":
                raise TzooError(
                    f"{_suspects(stack, layer, kind)} keeps a state that is no keys and values, "
                    "so it cannot be exported with a cache. Export it without one."
                )
            self.crossing.append(layer)
            for side, part in zip(_SIDES, state, strict=True):
                axes = "batch", part.shape[1], "sequence", part.shape[3]
                self.cross[_name("cross", layer, "", side)] = axes

    def others(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: it for name, it in given.items() if name not in self.past | self.cross}

    def cache(
        self,
        given: Mapping[str, Tensor],
        mask: Tensor | None,
        ids: Tensor,
        source_mask: Tensor | None = None,
    ) -> "ExportedCache":
        """`mask` covers the past and the new `ids`."""
        past = {key: given[name] for key, name in zip(self.keys, self.past, strict=True)}
        before = next(iter(past.values())).shape[2]
        if mask is None:
            mask = ids.new_ones(ids.shape[0], before + ids.shape[1])
        torch._check(mask.shape[1] == before + ids.shape[1])
        cache = ExportedCache(Tokens.of(mask, mask), past)
        cache.histories = dict.fromkeys(self.patterns, cache)  # type: ignore[arg-type]
        for layer in self.crossing:
            names = (_name("cross", layer, "", side) for side in _SIDES)
            cache.states[layer, "cross"] = tuple(given[name] for name in names)
        if source_mask is not None:  # its states are in the keys and values already
            cache.memory = Memory(torch.empty(0), Tokens.of(source_mask, source_mask))
        return cache


class ExportedCache(Cache):
    """Also serves as the history of every pattern: it keeps all tokens, whatever their reach."""

    def __init__(self, tokens: Tokens, past: dict[Any, Tensor]) -> None:
        super().__init__()
        self.tokens, self.present = tokens, dict(past)

    def place(self, tokens: Tokens) -> Tokens:
        return self.tokens.last(tokens.length)

    def extend(self, new: Tokens) -> None:
        """Does nothing, since `tokens` already includes the new ones."""

    def store(self, key: Any, new: Tensor) -> Tensor:
        self.present[key] = torch.cat([self.present[key], new], 2)
        return self.present[key]


def _suspects(stack: Stack, layer: int | None, key: object) -> str:
    """The parts that may have put a state into the cache at that layer, or at any."""
    options = stack.options
    # A module that keeps its state under itself is found by its path.
    path = next((path for path, module in stack.named_modules() if module is key), "").split(".")
    named = [it for it in options.modifiers if "modifiers" in path and module_name(it) in path]
    mixers = options.cycled(options.attention)
    mixers = mixers if layer is None else [mixers[options.block_of(layer)]]
    parts = named or (*mixers, *options.modifiers)
    return " or ".join(dict.fromkeys(f"{part.kind} '{part.entry().name}'" for part in parts))


def _name(prefix: str, layer: int, kind: str, side: str) -> str:
    return ".".join(filter(None, [prefix, str(layer), kind, _SIDES[side]]))
