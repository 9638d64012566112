"""Hashes of a user's code, which tell whether it has changed since a result was stored.

Code in a module is hashed by its files. Code in a notebook, a script or a function has no file of
its own, so it is hashed by its bytecode and the values that it refers to.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tzoo.core.imports import is_installed, own_files
from tzoo.core.options import Options, Part
from tzoo.core.outputs import content_hash

# Mutable containers are hashed as first seen, since code may keep a cache or a log in one.
_first_seen: dict[int, tuple[Any, Any]] = {}
_BOOKKEEPING = ("_abc_", "__pydantic_", "__abstractmethods__", "model_config")


def source_digests(part: Part | type[Part]) -> dict[str, str]:
    """Hashes of a part's code, keyed like `blocks.py` or `class Gru`; empty if it is built in.

    They are the same wherever the project lies, and in every process.
    """
    entry = part.entry()
    if entry.built_in:
        return {}
    in_files, in_memory = digests_of(part.code())
    return dict(sorted((in_files | (entry.digests or in_memory)).items()))


def digests_of(target: Any) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the hashes of the files that `target` depends on, and of its code without a file."""
    walk = _Walk()
    described = walk.describe(target, wanted=True)
    if not isinstance(target, type | FunctionType | partial):  # such as a `Compose` of transforms
        walk.definitions[f"settings of {type(target).__name__}"] = [described]
    if isinstance(target, partial):
        walk.definitions[f"arguments of {getattr(target.func, '__name__', '')}"] = [described]
    files = {name: file for module in walk.modules for name, file in own_files(module).items()}
    in_files = {name: content_hash(file.read_bytes()) for name, file in files.items()}
    in_memory = {name: content_hash(repr(it).encode()) for name, it in walk.definitions.items()}
    return in_files, in_memory


class _Walk:
    """Describes a value in plain terms that hold no address, line number or path."""

    def __init__(self) -> None:
        self.modules: set[ModuleType] = set()
        self.definitions: dict[str, list[Any]] = {}
        self.seen: dict[int, Any] = {}

    def describe(self, value: Any, wanted: bool = False) -> Any:
        """Describes `value`. With `wanted`, installed files are hashed too, but never torch's."""
        if value is None or value is ... or isinstance(value, int | float | complex | str | bytes):
            return repr(value)
        if isinstance(value, ModuleType):
            self.note(value, wanted)
            return value.__name__
        if isinstance(value, type | FunctionType):
            return self.definition(value, wanted)
        if isinstance(value, partial):
            arguments = value.args, tuple(value.keywords.items())
            return self.describe(value.func, wanted), self.describe(arguments)
        if isinstance(value, staticmethod | classmethod | MethodType):
            return self.describe(value.__func__)
        if isinstance(value, property | cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, tuple):
            return [*map(self.describe, value)]
        if isinstance(value, frozenset):
            return sorted(map(repr, map(self.describe, value)))
        if isinstance(value, PurePath | Enum):
            return value.name
        if inspect.isroutine(value):
            return getattr(value, "__name__", ""), self.describe(getattr(value, "__wrapped__", 0))
        return self.describe(type(value)), self.describe(_content(value)) if self.first(
            value
        ) else 0

    def first(self, value: Any) -> bool:
        """Whether the walk meets this value for the first time."""
        new = id(value) not in self.seen
        self.seen[id(value)] = value
        return new

    def note(self, module: ModuleType, wanted: bool) -> None:
        library = module.__name__.partition(".")[0] in ("tzoo", "torch", "torchvision", "pydantic")
        python = module.__name__.partition(".")[0] in sys.stdlib_module_names
        if not (library or python) and (wanted or not is_installed(module)):
            self.modules.add(module)

    def definition(self, value: type | FunctionType, wanted: bool) -> str:
        name = f"{'class' if isinstance(value, type) else 'function'} {value.__qualname__}"
        if not self.first(value):
            return name
        bases = value.__bases__ if isinstance(value, type) else ()
        inherited = [self.describe(base, wanted) for base in bases]
        module = sys.modules.get(value.__module__)
        is_script = value.__module__ in ("__main__", "__mp_main__")
        if module and hasattr(module, "__spec__") and not is_script:
            nested = "<" in value.__qualname__ and not is_installed(module)
            if not nested and (module.__spec__ or is_installed(module)):
                self.note(module, wanted)
                return name
        body = _members(value) if isinstance(value, type) else _references(value)
        code = None if isinstance(value, type) else _instructions(value.__code__)
        described = [(key, self.describe(member)) for key, member in body]
        self.definitions.setdefault(name, []).append((inherited, code, described))
        return name


def _members(owner: type) -> Iterator[tuple[str, Any]]:
    for name, member in sorted(vars(owner).items()):
        special = name.startswith("__") and not isinstance(member, FunctionType)
        if not (special or name.startswith(_BOOKKEEPING) or name == "__hash__"):
            yield name, member


def _references(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its defaults, and the outer variables that it reads and does not set."""
    yield "defaults", (function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
    steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    outer = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            outer[name] = cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
    yield from ((name, outer[name]) for name in sorted(outer.keys() - assigned))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


def _instructions(code: CodeType) -> list[Any]:
    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return value.co_name
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return [code.co_varnames, *((step.opname, constant(step.argval)) for step in steps)]


def _content(value: Any) -> Any:
    """What an object held when it was first seen."""
    if id(value) not in _first_seen:
        content: Any = None
        if isinstance(value, dict):
            content = tuple(value.items())
        elif isinstance(value, list | set):
            content = tuple(value) if isinstance(value, list) else frozenset(value)
        elif isinstance(value, Options):
            content = tuple(value)
        elif hasattr(value, "tolist"):  # a tensor or an array
            content = content_hash(repr(value.tolist()).encode())
        elif type(value).__module__ == "torch":  # a dtype or a device
            content = str(value)
        else:  # such as a notebook's config object, whose settings may be changed at any time
            members = getattr(value, "__dict__", {})
            # What is called, such as a pipeline of transforms, also rests on the steps it holds.
            steps = members.get("_modules", {}) if callable(value) else {}
            public = ((k, v) for k, v in (members | steps).items() if not k.startswith("_"))
            return tuple((k, v) for k, v in public if _is_setting(v, callable(value)))
        _first_seen[id(value)] = value, content
    return _first_seen[id(value)][1]


def _is_setting(value: Any, of_callable: bool) -> bool:
    if of_callable and (callable(value) or isinstance(value, list | dict | Enum)):
        return True
    return isinstance(value, int | float | str | tuple | FunctionType)
