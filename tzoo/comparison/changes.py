"""Changes to a run by dotted key: walking them, combining them and naming them."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tzoo.core.documents import LocatedStr

Changes = dict[Any, Any]
"""Dotted keys of a run with their values. Typed `Any` so that keys keep their file and line."""


def flatten(changes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no mapping, under its whole dotted key."""
    for key, value in changes.items():
        dotted = f"{prefix}.{key}" if prefix else key
        if isinstance(key, LocatedStr):
            dotted = LocatedStr.at(dotted, key.place, key.folder)
        if isinstance(value, Mapping) and value:
            yield from flatten(value, dotted)
        else:
            yield dotted, value


def combinations(factors: Mapping[str, list[Any]]) -> list[Changes]:
    return [dict(zip(factors, each, strict=True)) for each in itertools.product(*factors.values())]


def describe(point: Mapping[str, Any]) -> str:
    """A point of a grid in few words: `position=rotary lr=0.01`."""
    short = [key.removesuffix(".type").rsplit(".", 1)[-1] for key in point]
    names = short if len(set(short)) == len(short) else list(point)
    return " ".join(f"{name}={label(v)}" for name, v in zip(names, point.values(), strict=True))


def label(value: Any) -> str:
    """A value of a config on one line."""
    if isinstance(value, Mapping):
        options = ", ".join(f"{key}={label(v)}" for key, v in value.items() if key != "type")
        return f"{value.get('type', '')}({options})" if options else str(value.get("type", "{}"))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(label, value))}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
