"""Typed options, and fields that take any registered part of a kind."""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, core_schema

from tzoo.core import registry
from tzoo.core.documents import MAX_DEPTH, merge, place_of
from tzoo.core.errors import OptionError, TzooError, suggest

T = TypeVar("T")


def as_written(value: Any) -> Any:
    """A field's default in the form that a config would give it, such as a block's name."""
    return Field(value)


def _anchor(value: Any) -> Any:
    if not isinstance(value, str | Path):
        return value
    path = getattr(value, "folder", Path()) / Path(value).expanduser()
    # A link's own name is kept, since its suffix tells the format.
    return path.parent.resolve() / path.name if path.is_symlink() else path.resolve()


UserPath = Annotated[Path, BeforeValidator(_anchor)]
"""A path, relative to the file that names it, or else to the working folder."""

Probability = Annotated[float, Field(ge=0, lt=1)]


class Options(BaseModel):
    """Frozen, typed settings. The string under a field is its documentation."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and cls.model_config["extra"] == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in (key for key in given if key not in known):
                raise OptionError(key, f"no option named '{key}'. {suggest(key, known)}")
        return given

    def dump(self) -> dict[str, Any]:
        """Every option as plain values, from which the same options can be parsed again."""
        return self.model_dump(mode="json")

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with `changes`, whose keys may be dotted, merged in."""
        return parse(type(self), merge(Options.dump(self), changes))

    def parts(self) -> Iterator["Part"]:
        """Every registered part in these options, at any depth."""
        pending: list[Any] = [self]
        while pending:
            value = pending.pop(0)
            if isinstance(value, Part):
                yield value
            if isinstance(value, Options):
                pending += [field for _, field in value]
            elif isinstance(value, tuple | list | dict):
                pending += value.values() if isinstance(value, dict) else value

    @property
    def users_parts(self) -> list["Part"]:
        """Those of `parts` that do not come with tzoo."""
        return [part for part in self.parts() if not part.is_built_in]


class Part(Options):
    """Options that the registry knows by name. Each kind has one base class, which sets `kind`."""

    kind: ClassVar[str]
    adapter: ClassVar[str | None] = None
    """`module:Class` of the `Plain` part through which a plain module can be of this kind."""

    @classmethod
    def entry(cls) -> registry.Entry:
        return registry.entry_of(cls.kind, cls)

    @property
    def is_built_in(self) -> bool:
        try:
            return self.entry().built_in
        except TzooError:  # it has no name, which building it does not need
            return False

    @classmethod
    def code(cls) -> Any:
        """What its author wrote: this class, or the module that it adapts."""
        return cls

    def dump(self) -> dict[str, Any]:
        return {"type": self.entry().name, **super().dump()}


@dataclass(frozen=True)
class Choice:
    """Marks a field as a name, or a mapping with `type`: `Annotated[Norm, Choice("norm")]`."""

    kind: str
    default: str | None = None
    """The type of a mapping that names none."""
    many: bool = False
    """Takes a list too, and always gives a tuple."""
    optional: bool = False
    """The list may be empty, and is always written as a list."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        one = core_schema.no_info_plain_validator_function(self.choose)
        dump = core_schema.plain_serializer_function_ser_schema(self._dump)
        if not self.many:
            return core_schema.no_info_plain_validator_function(self.choose, serialization=dump)
        items = core_schema.tuple_schema([one], variadic_item_index=0, min_length=1 - self.optional)
        return core_schema.no_info_wrap_validator_function(self._several, items, serialization=dump)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        marks = {"x-kind": self.kind, "x-many": self.many, "x-default-type": self.default}
        return marks | {"x-fewest": 1 - self.optional}

    def choose(self, given: Any) -> Part:
        if isinstance(given, Part) and given.kind == self.kind:
            return given
        options = self.expand(given)
        entry = registry.entries(self.kind)[options.pop("type")]
        return part_class(entry).model_validate(options)

    def expand(self, given: Any) -> dict[str, Any]:
        """`given` as a mapping whose `type` names a class, with presets filled in."""
        known = registry.entries(self.kind)
        options = {"type": given} if isinstance(given, str) else given
        if not isinstance(options, Mapping) or not options.get("type", self.default):
            raise ValueError(f"expected a name, or a mapping with 'type'. {suggest('', known)}")
        options = {"type": self.default, **options}
        for _ in range(MAX_DEPTH):
            name = options["type"]
            if not isinstance(name, str) or name not in known:
                message = f"no {self.kind} named '{name}'. {registry.advice(name, known)}"
                raise (
                    ValueError(message) if isinstance(given, str) else OptionError("type", message)
                )
            if (preset := known[name].options) is None:
                return options
            del options["type"]
            options = merge(preset, options)
        raise ValueError(f"the preset '{name}' is defined by itself.")

    def _several(self, given: Any, each: Any) -> tuple[Part, ...]:
        return each(given) if isinstance(given, list | tuple) else (self.choose(given),)

    def _dump(self, value: Part | tuple[Part, ...]) -> Any:
        dumps = [part.dump() for part in (value if isinstance(value, tuple) else [value])]
        return dumps[0] if len(dumps) == 1 and not self.optional else dumps


def base_class(kind: str) -> type[Part]:
    """The class that every part of a kind derives from."""
    # Every kind is an option of a built-in part, so importing those imports its base class.
    for each in dict.fromkeys([kind, *registry.kinds()]):
        for entry in registry.entries(each).values():
            if entry.built_in and entry.target:
                entry.load()
                break
        classes = Part.__subclasses__()
        for found in classes:
            if vars(found).get("kind") == kind:
                return found
            classes += found.__subclasses__()
    raise LookupError(f"no class sets kind = '{kind}'")


def part_class(entry: registry.Entry) -> type[Part]:
    """The class of an entry's options: its target, or an adapter around a plain module."""
    target = entry.load()
    if isinstance(target, type) and issubclass(target, Part):
        if getattr(target, "kind", None) == entry.kind:
            return target
    elif callable(target) and (adapter := base_class(entry.kind).adapter):
        return pkgutil.resolve_name(adapter).around(target, entry.name, entry.place)
    base = base_class(entry.kind)
    raise TzooError(
        f"{entry.place}: {entry.target} must subclass the base class of '{entry.kind}', "
        f"{base.__module__}.{base.__name__}{', or be an nn.Module class' * bool(base.adapter)}."
    )


def parse(shape: type[T], document: Any, source: object = None) -> T:
    """`document` validated as `shape`, or one error with the file, line and key at fault."""
    try:
        return TypeAdapter(shape).validate_python(document)
    except ValidationError as error:
        path, message = first_fault(error, document)
        parts = [place_of(document, path) or source, ".".join(map(str, path)), message]
        ending = "" if message.endswith((".", "?")) else "."
        raise TzooError(": ".join(str(part) for part in parts if part) + ending) from None


def with_types(shape: type[Options], document: Mapping[str, Any]) -> dict[str, Any]:
    """`document` with each default `type` written out, so that an override can see it change."""
    typed = dict(document)
    for name, field in shape.model_fields.items():
        name = field.alias or name
        value, inner = document.get(name), field.annotation
        if not isinstance(value, Mapping):
            continue
        for choice in (mark for mark in field.metadata if isinstance(mark, Choice)):
            value = {"type": choice.default, **value} if choice.default else value
            entry = registry.entries(choice.kind).get(str(value.get("type")))
            # A preset or a trained model supplies its own types, so do not descend into it.
            inner = part_class(entry) if entry and entry.target else None
        nested = isinstance(inner, type) and issubclass(inner, Options)
        typed[name] = with_types(inner, value) if nested else value  # type: ignore[arg-type]
    return typed


def choose(kind: str, given: Any, source: object = None) -> Any:
    """The part of `kind` that a name or mapping describes."""
    return parse(Annotated[Part, Choice(kind)], given, source)  # type: ignore[arg-type]


def first_fault(error: ValidationError, document: Any) -> tuple[list[str | int], str]:
    """The keys that lead to the first fault in `document`, and what is wrong there."""
    # A union fails once for each member; the deepest failure is the member that was meant.
    located = [(_key_path(fault, document), fault) for fault in error.errors()]
    first = located[0][0]
    path = max((path for path, _ in located if path[: len(first)] == first), key=len)
    messages = dict.fromkeys(_message(fault) for at, fault in located if at == path)
    return path, ", or ".join(messages)


def _key_path(error: ErrorDetails, document: Any) -> list[str | int]:
    """The error's location without the steps that pydantic adds for members of a union."""
    path: list[str | int] = []
    for step in error["loc"]:
        steps = range(len(document)) if isinstance(document, list | tuple) else document
        if isinstance(steps, Mapping | range) and step in steps:
            document = document[step]
        elif error["type"] != "missing" or step != error["loc"][-1]:
            continue
        path.append(step)
    cause = error.get("ctx", {}).get("error")
    return path + (list(str(cause.key).split(".")) if isinstance(cause, OptionError) else [])


def _message(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "this key is required; add it"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    wanted = error["msg"].replace("Input should be", "expected")
    if error["type"] == "model_type":
        wanted = "expected a mapping of options"
    return f"{wanted[0].lower()}{wanted[1:]} (got {str(error['input'])[:60]!r})"
