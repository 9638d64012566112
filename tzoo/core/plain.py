"""Makes a `Part` of a plain module, with typed options from its constructor's arguments."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin
from typing import get_overloads as overloads_of

from pydantic import Field, JsonValue, TypeAdapter, ValidationError, create_model

from tzoo.core import registry
from tzoo.core.errors import TzooError
from tzoo.core.options import Part, choose

# Values that the model passes to a constructor ("facts"), each with its accepted argument names.
MODEL_ARGUMENTS = {
    "dim": ("dim", "d_model", "embed_dim", "n_embd", "model_dim"),
    "heads": ("heads", "num_heads", "n_heads", "n_head", "nhead"),
    "kv_heads": ("kv_heads", "num_kv_heads", "n_kv_heads"),
    "head_dim": ("head_dim", "dim_head", "d_head"),
    "causal": ("causal", "is_causal"),
    "layer": ("layer", "layer_idx", "layer_index", "layer_id"),
    "max_length": ("max_length", "max_len", "max_seq_len", "seq_len"),
    "patch_size": ("patch_size",),
    "channels": ("channels", "in_channels", "in_chans"),
    "size": ("size", "image_size", "img_size"),
}
# These have other meanings too, so the model fills them only where they have no default.
MODEL_ARGUMENTS_IF_REQUIRED = ("bias", "dropout", "depth")
# Other words for the width. Beside a `dim` they mean some inner width, and are options.
WIDTHS = (
    *("input_size", "hidden_size", "in_features", "out_features"),
    *("normalized_shape", "num_features", "features", "channels", "width", "d"),
    *("input_dim", "hidden_dim", "embedding_dim"),
)
FIXED = {"batch_first": True}
_LEFT_OUT = ("device", "dtype")


class Plain(Part):
    """The base of each kind's adapter. `around` derives a class from it for each plain module."""

    provides: ClassVar[tuple[str, ...]] = ()
    """The model's values, such as `dim`, that the adapter passes to `construct`."""
    wrapped: ClassVar[tuple[Callable[..., Any], str]]
    """The module's class, or a function that makes the module, and its registered name."""
    facts: ClassVar[dict[str, str]] = {}
    """Maps each constructor argument that the model fills to the value's name, such as `dim`."""
    fixed: ClassVar[dict[str, Any]] = {}

    def arguments(self, **facts: Any) -> dict[str, Any]:
        """These options, and the model's values that the constructor takes."""
        arguments = {name: facts[fact] for name, fact in self.facts.items()} | self.fixed
        for name, option in type(self).model_fields.items():
            # A default is left to the constructor, which may tell it from an equal value.
            if (value := getattr(self, name)) != option.default:
                arguments[str(option.alias)] = value
        return arguments

    def construct(self, **facts: Any) -> Any:  # type: ignore[override]
        module = self.wrapped[0](**self.arguments(**facts))
        if not hasattr(module, "named_parameters"):
            raise TzooError(
                f"{self.entry().place}: {self.entry().target} gives a {type(module).__name__}. "
                "Register an nn.Module class, or a function that returns a module."
            )
        return module

    @classmethod
    def takes(cls, fact: str) -> bool:
        return fact in cls.facts.values()

    @classmethod
    def entry(cls) -> registry.Entry:
        return registry.entries(cls.kind)[cls.wrapped[1]]

    @classmethod
    def code(cls) -> Any:
        return cls.wrapped[0]

    @classmethod
    def parameters_of(cls, target: Callable[..., Any], place: str) -> list[Parameter]:
        """The target's parameters that the model or a config may fill."""
        return _parameters(target, place)

    @classmethod
    @cache
    def around(cls, target: Callable[..., Any], name: str, place: str) -> type[Self]:
        parameters = cls.parameters_of(target, place)
        bound = target.keywords if isinstance(target, partial) else {}
        free = [each for each in parameters if each.name not in bound]
        facts = _facts_for(free, cls.provides)
        fixed = {each.name: FIXED[each.name] for each in free if each.name in FIXED}
        options: dict[str, Any] = {}
        for each in (each for each in parameters if each.name not in (*facts, *fixed, *_LEFT_OUT)):
            required = each.default is each.empty
            if shape := _type_of(each, target):
                # Under an alias, since an argument may have the name of one of Part's members.
                default: Any = ... if required else each.default
                field = Field(default, alias=each.name, validate_default=False)
                options[f"option_{each.name}"] = shape, field
            elif required:
                raise TzooError(
                    f"{place}: a config cannot give the argument '{each.name}'. Give it a "
                    "default, or bind it with functools.partial."
                )
        doc = unwrapped(target).__doc__ or ""
        title = getattr(unwrapped(target), "__name__", name)
        made = create_model(title, __base__=cls, __doc__=doc, __module__=__name__, **options)
        made.wrapped, made.facts, made.fixed = (target, name), facts, fixed
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        # The class is made at run time, so pickle could not find it by its name.
        return choose, (self.kind, self.dump())

    def __hash__(self) -> int:
        return hash(type(self))  # options may hold lists


def unwrapped(target: Any) -> Any:
    return unwrapped(target.func) if isinstance(target, partial) else target


def _parameters(target: Callable[..., Any], place: str) -> list[Parameter]:
    """The constructor's parameters that can be passed by keyword."""
    if hasattr(target, "named_parameters") and not isinstance(target, type):
        raise TzooError(
            f"{place}: each layer builds a module of its own. Register the class, "
            f"{type(target).__name__}, and not an instance of it."
        )
    named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    found = [each for each in inspect.signature(target).parameters.values() if each.kind in named]
    inner = unwrapped(target)
    # torch's recurrent layers take `*args`, and state their arguments in an overload.
    if isinstance(inner, type) and inspect.isfunction(init := inner.__init__):  # type: ignore[misc]
        for overload in overloads_of(init)[:1]:
            stated = list(inspect.signature(overload).parameters.values())[1:]
            found = [each for each in stated if each.kind in named]
            bound = target.keywords if isinstance(target, partial) else {}
            found = [each.replace(default=bound.get(each.name, each.default)) for each in found]
    return found


def _facts_for(parameters: list[Parameter], provided: tuple[str, ...]) -> dict[str, str]:
    named = {name: fact for fact in provided for name in MODEL_ARGUMENTS.get(fact, ())}
    facts = {each.name: named[each.name] for each in parameters if each.name in named}
    required = [each.name for each in parameters if each.default is each.empty]
    if "dim" not in facts.values():
        facts |= {name: "dim" for name in required if name in WIDTHS and name not in facts}
    facts |= {name: name for name in required if name in MODEL_ARGUMENTS_IF_REQUIRED}
    return {name: fact for name, fact in facts.items() if fact in provided}


def _type_of(parameter: Parameter, target: Any) -> Any:
    """The option's type, or None if a config cannot hold such a value."""
    shape, default = parameter.annotation, parameter.default
    if parameter.name == "type" or not (default is parameter.empty or _is_plain(default)):
        return None
    if isinstance(shape, str):
        scope = getattr(sys.modules.get(unwrapped(target).__module__), "__dict__", {})
        shape = parameter.empty
        with suppress(Exception):  # it may name what is imported only for type checkers
            shape = eval(parameter.annotation, dict(scope))
    if shape not in (parameter.empty, Any):
        if not _is_plain_type(shape):
            return None
        shape = shape | None if default is None else shape
        with suppress(ValidationError):  # as in `dropout: int = 0.1`, which Python allows
            if default is not parameter.empty:
                TypeAdapter(shape).validate_python(default, strict=True)
            return shape
    # `dropout=0` is often meant to take 0.1 as well.
    guesses = {bool: bool, int: int | float, float: float, str: str, tuple: tuple}
    return guesses.get(type(default), JsonValue)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain([*value, *value.values()])
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    finite = not isinstance(value, float) or abs(value) < float("inf")
    return type(value) in (bool, int, float, str, NoneType) and finite


def _is_plain_type(shape: Any) -> bool:
    origin, members = get_origin(shape), get_args(shape)
    if origin is Annotated:
        return _is_plain_type(members[0])
    if origin in (Union, UnionType, tuple, list, dict):
        return all(member is ... or _is_plain_type(member) for member in members)
    return origin is Literal or shape in (bool, int, float, str, NoneType, tuple, list, dict)
