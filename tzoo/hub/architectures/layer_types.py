"""A config's `layer_types`, which say what each layer attends to."""

from collections.abc import Callable
from typing import Any

from tzoo.hub.architectures.base import Config, FlatOptions, by_layer, first_of, shortest_cycle

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOWS = ("dense", "sliding_window")
_THEIRS = {"dense": FULL, "sliding_window": SLIDING, "gated_delta": LINEAR}


def layer_types(config: Config, is_full: Callable[[int], bool], other: str = SLIDING) -> list[str]:
    """Each layer's type. Older configs have no list, but a rule: `is_full`."""
    usual = [FULL if is_full(layer) else other for layer in config.layers("num_hidden_layers")]
    kinds = config.get("layer_types", usual)
    if len(kinds) != len(usual) or set(kinds) - {FULL, other}:
        config.refuse("layer_types", f"{FULL} or {other} for each of the {len(usual)} layers")
    return kinds


def windowed(config: Config, kinds: list[str], window: int | None) -> Any:
    """The option `attention` for layers of these types."""
    if window is None and SLIDING in kinds:
        config.refuse("layer_types" if config.get("layer_types") else "sliding_window", "a window")
    sliding = {"type": "sliding_window", "window": window}
    return shortest_cycle([sliding if kind == SLIDING else "dense" for kind in kinds])


def types_of(facts: FlatOptions) -> list[str]:
    return [_THEIRS[kind] for kind in by_layer(facts, "attention.type")]


def window_keys(facts: FlatOptions, key: str = "sliding_window") -> dict[str, Any]:
    window = first_of(facts, "attention.window")
    return {"layer_types": types_of(facts)} | ({key: window} if window else {})
