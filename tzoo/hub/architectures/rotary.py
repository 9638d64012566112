"""Rotary positions, as a config's `rope_parameters` or its older keys describe them."""

import math
from collections.abc import Mapping
from typing import Any

from tzoo.hub.architectures.base import Config, FlatOptions, part_at

_SCALED = {"factor": "factor", "original_length": "original_max_position_embeddings"}
# For each `rope_type`: our scheme, and its options with their keys.
_SCHEMES: dict[str, tuple[str, dict[str, str]]] = {
    "default": ("rotary", {}),
    "linear": ("rotary_linear", {"factor": "factor"}),
    "llama3": ("rotary_llama3", _SCALED | {k: k for k in ("low_freq_factor", "high_freq_factor")}),
    "yarn": (
        "rotary_yarn",
        _SCALED | {k: k for k in ("beta_fast", "beta_slow", "truncate", "attention_factor")},
    ),
}
_IN_ALL = ("type", "rope_type", "rope_theta", "partial_rotary_factor")
SCHEMES = tuple(ours for ours, _ in _SCHEMES.values())


def given_rope(config: Config) -> tuple[str, Mapping[str, Any]]:
    """The key that `transformers` reads, and its value."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    return key, config.get(key, {})


def rotary(config: Config, base: float, fraction: float | None = None) -> dict[str, Any]:
    """The position of all layers. Without a `fraction`, the architecture rotates whole heads."""
    key, rope = given_rope(config)
    if length := config.get("original_max_position_embeddings"):
        rope = {**rope, _SCALED["original_length"]: length}
    position = scheme(config, key, rope, base, fraction)
    # Beside `rope_scaling`, `transformers` drops all of `rope_parameters`, and so loses its base.
    if config.get("rope_parameters", {}).get("rope_theta") not in (None, position["base"]):
        config.refuse(key, "this key or rope_parameters; move it into the latter")
    return position


def rotary_by_layer_type(
    config: Config, bases: Mapping[str, float], scaled: tuple[str, ...]
) -> dict[str, dict[str, Any]]:
    """The position of each layer type in `bases`. The old `rope_scaling` covers those `scaled`."""
    given, positions = config.get("rope_parameters", {}), {}
    if given.keys() - bases.keys():
        config.refuse("rope_parameters", f"an entry for each of {' and '.join(bases)}")
    for kind, base in bases.items():
        older = config.get("rope_scaling", {}) if kind in scaled else {}
        key, rope = "rope_scaling" if older else "rope_parameters", (given.get(kind) or {}) | older
        # `transformers` overlooks both of these where layer types have their own positions.
        if ("rope_type" not in rope and "type" in older) or not rope.get("truncate", True):
            config.refuse(key, "a scaling that is named by rope_type, and has no truncate")
        positions[kind] = scheme(config, key, rope, base)
    return positions


def scheme(
    config: Config, key: str, rope: Mapping[str, Any], base: float, fraction: float | None = None
) -> dict[str, Any]:
    rope = {name: value for name, value in rope.items() if value is not None}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _SCHEMES:
        config.refuse(key, f"a rope_type of {', '.join(_SCHEMES)}")
    name, fields = _SCHEMES[kind]
    known = {*_IN_ALL, *fields.values(), _SCALED["original_length"]}
    if strays := rope.keys() - known - ({"mscale", "mscale_all_dim"} if kind == "yarn" else set()):
        config.refuse(key, f"'{kind}' without {', '.join(sorted(strays))}")
    if fraction is None and rope.get("partial_rotary_factor", 1) != 1:
        config.refuse(key, "a partial_rotary_factor of 1")
    rope.setdefault(_SCALED["original_length"], config["max_position_embeddings"])
    if kind == "yarn":
        rope.setdefault(
            "factor", config["max_position_embeddings"] / rope[fields["original_length"]]
        )
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            over, under = (mscale(rope["factor"], rope[k]) for k in ("mscale", "mscale_all_dim"))
            rope.setdefault("attention_factor", over / under)
    elif missing := [it for it in fields.values() if it not in rope]:
        config.refuse(key, f"'{kind}' with {', '.join(missing)}")
    return {
        "type": name,
        "base": rope.get("rope_theta", base),
        "fraction": rope.get("partial_rotary_factor", fraction or 1.0),
        **{ours: rope[theirs] for ours, theirs in fields.items() if theirs in rope},
    }


def mscale(factor: float, weight: float) -> float:
    """By how much YaRN lengthens queries and keys."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rope_keys(facts: FlatOptions, layer: int = 0) -> dict[str, Any]:
    """A layer's position in the older spelling, which every version of `transformers` reads."""
    position = part_at(facts, "position", layer)
    kind = next(theirs for theirs, (ours, _) in _SCHEMES.items() if ours == position["type"])
    scaling = {
        theirs: position[ours] for ours, theirs in _SCHEMES[kind][1].items() if ours in position
    }
    return {
        "rope_theta": float(position["base"]),
        "rope_scaling": {"rope_type": kind, **scaling} if scaling else None,
    }


def rope_keys_by_layer_type(
    facts: FlatOptions, kinds: list[str], base_keys: Mapping[str, str], scaled: tuple[str, ...]
) -> dict[str, Any]:
    """The inverse of `rotary_by_layer_type`, in both spellings where the older one can say it."""
    keys: dict[str, Any] = {"rope_parameters": {}}
    scalings = {}
    for kind, base_key in base_keys.items():
        rope = rope_keys(facts, kinds.index(kind) if kind in kinds else 0)
        keys[base_key], scalings[kind] = rope["rope_theta"], rope["rope_scaling"]
        keys["rope_parameters"][kind] = {"rope_theta": keys[base_key]} | (
            scalings[kind] or {"rope_type": "default"}
        )
    if all(scalings[kind] == scalings[scaled[0]] for kind in scaled):
        keys["rope_scaling"] = scalings[scaled[0]]
    return keys
