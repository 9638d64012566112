"""What a registry entry is and which options it takes, read from its class."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import JsonValue
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from tzoo.core import registry
from tzoo.core.options import Choice, Options, part_class

_WORDS: dict[Any, str] = {
    bool: "true | false",
    int: "integer",
    float: "number",
    str: "text",
    Path: "path",
}
_WORDS |= {JsonValue: "any", tuple: "list", list: "list"}
_BOUNDS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}


def describe_entry(entry: registry.Entry) -> dict[str, Any]:
    """An entry as plain values. A preset's own values stand in for its class's defaults."""
    given = Choice(entry.kind).expand(entry.name)
    base = registry.entries(entry.kind)[given.pop("type")]
    target = part_class(base)
    is_preset = base is not entry
    return {
        "kind": entry.kind,
        "name": entry.name,
        "summary": entry.summary,
        "paper": entry.paper,
        "preset_of": base.name if is_preset else None,
        "doc": "" if is_preset else inspect.cleandoc(target.__doc__ or ""),
        "options": list(describe_options(target, given)),
    }


def describe_training() -> dict[str, Any]:
    """The `train` section of a run file, in the shape of an entry."""
    from tzoo.training.settings import Train

    about = {"kind": "run", "name": "train", "summary": Train.__doc__, "paper": "", "doc": ""}
    return about | {"preset_of": None, "options": list(describe_options(Train))}


def describe_options(shape: type[Options], given: Any = None) -> Iterator[dict[str, Any]]:
    """Each option's name, type, default and documentation; nested ones by their dotted key."""
    for name, field in shape.model_fields.items():
        name = field.alias or name
        preset = given if isinstance(given, dict) else {}
        required = field.is_required() and name not in preset
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        default = preset.get(name, default)
        if isinstance(default, Options):
            default = default.dump()
        yield {
            "name": name,
            "type": _type(field.annotation, field.metadata),
            "required": required,
            "default": to_jsonable_python(default),
            "doc": " ".join((field.description or "").split()),
        }
        if inner := _nested(field):
            for option in describe_options(inner, _filled_in(shape, name, default)):
                yield option | {"name": f"{name}.{option['name']}"}


def inline(value: Any) -> str:
    """A value on one line, as a config would hold it."""
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{inline(key)}: {inline(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    is_word = isinstance(value, str) and value.isidentifier()
    is_plain = is_word and value.lower() not in ("true", "false", "null")
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def _nested(field: FieldInfo) -> type[Options] | None:
    """The field's own group of options. A registered part is shown under its own name instead."""
    if any(isinstance(mark, Choice) for mark in field.metadata):
        return None
    for shape in (field.annotation, *get_args(field.annotation)):
        if isinstance(shape, type) and issubclass(shape, Options):
            return shape
    return None


def _filled_in(shape: type[Options], name: str, default: Any) -> Any:
    """The defaults of nested options, after their parent's validators (as for `augment`)."""
    group = default if isinstance(default, dict) else {}
    for validator in shape.__pydantic_decorators__.field_validators.values():
        if name in validator.info.fields and validator.info.mode == "before":
            group = validator.func(group)
    return group


def _type(shape: Any, marks: list[Any]) -> str:
    origin, members = get_origin(shape), get_args(shape)
    marks = [inner for mark in marks for inner in getattr(mark, "metadata", [mark])]
    if choice := next((mark for mark in marks if isinstance(mark, Choice)), None):
        return f"{choice.kind} or list" if choice.many else choice.kind
    if origin is Annotated:
        return _type(members[0], [*marks, *members[1:]])
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(_type(m, marks) for m in members if m is not NoneType))
    if origin is Literal:
        return " | ".join(
            member if isinstance(member, str) else inline(member) for member in members
        )
    if origin in (tuple, list):
        return f"list of {_type(members[0], [])}"
    if origin is dict or (isinstance(shape, type) and issubclass(shape, Options | dict)):
        return "mapping"
    limits = [
        f"{sign} {getattr(mark, key):,}"
        for mark in marks
        for key, sign in _BOUNDS.items()
        if getattr(mark, key, None) is not None
    ]
    word = _WORDS.get(shape, getattr(shape, "__name__", "any").lower())
    return f"{word} {', '.join(limits)}".strip()
