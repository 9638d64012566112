"""The one list of names, read from `registry.yaml` and from users' files of the same shape."""

import hashlib
import importlib
import importlib.util
import os
import sys
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from tzoo.core.documents import read_yaml
from tzoo.core.errors import TzooError, suggest
from tzoo.core.shipped import ROOT

BUILT_IN = ROOT / "registry.yaml"
# Users' registries live in the environment so that every worker process inherits them.
VARIABLE = "TZOO_REGISTRY"
ENTRY_POINT_GROUP = "tzoo.registries"


@dataclass(frozen=True, eq=False)
class Entry:
    """A name for a class (`target`), or a preset: a name for another entry with `options`."""

    kind: str
    name: str
    file: Path
    place: str
    summary: str = ""
    paper: str = ""
    target: str | None = None
    options: dict[str, Any] | None = None

    @property
    def built_in(self) -> bool:
        return self.file == BUILT_IN

    def load(self) -> type:
        """Imports the target."""
        module, _, name = str(self.target).partition(":")
        try:
            return getattr(_import(module, self.file.parent, self.built_in), name)
        except Exception as error:
            if self.built_in:
                raise
            raise TzooError(
                f"{self.place}: cannot load '{self.target}': {type(error).__name__}: {error}. "
                "A target is module:Class, with the module beside the registry file or installed."
            ) from error


def add_registry(file: str | Path) -> None:
    """Adds the names in `file`, for this process and those that it starts."""
    files = tuple(dict.fromkeys([*_user_files(), str(Path(file).expanduser().resolve())]))
    _catalogue(files)  # a faulty file is refused before it is kept
    os.environ[VARIABLE] = os.pathsep.join(files)


def kinds() -> list[str]:
    return list(_catalogue(_user_files()))


def entries(kind: str) -> dict[str, Entry]:
    """Every entry of one kind, by name."""
    catalogue = _catalogue(_user_files())
    if kind not in catalogue:
        raise TzooError(f"no kind named '{kind}'. {suggest(kind, catalogue)}")
    return catalogue[kind]


def find(name: str) -> list[Entry]:
    """The entries called `name` or `kind/name`."""
    everything = [entry for kind in kinds() for entry in entries(kind).values()]
    if found := [e for e in everything if name in (e.name, f"{e.kind}/{e.name}")]:
        return found
    raise TzooError(f"nothing is named '{name}'. {suggest(name, {e.name for e in everything})}")


def entry_of(kind: str, target: type) -> Entry:
    """The entry that names a class."""
    for entry in entries(kind).values():
        if str(entry.target).endswith(f":{target.__name__}") and entry.load() is target:
            return entry
    raise TzooError(
        f"{target.__name__} has no name. List it under '{kind}' in a registry file, "
        "and pass that file to tzoo.add_registry or --registry."
    )


def _user_files() -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)))


@cache
def _catalogue(user_files: tuple[str, ...]) -> dict[str, dict[str, Entry]]:
    catalogue: dict[str, dict[str, Entry]] = {}
    for file in [BUILT_IN, *_installed_files(), *map(Path, user_files)]:
        for kind, named in read_yaml(file).items():
            place = getattr(kind, "place", file)
            if file != BUILT_IN and kind not in catalogue:
                raise TzooError(f"{place}: no kind named '{kind}'. {suggest(kind, catalogue)}")
            if not isinstance(named, dict):
                raise TzooError(f"{place}: expected names under '{kind}', each with its target.")
            known = catalogue.setdefault(str(kind), {})
            for name, fields in named.items():
                if name in known:
                    raise TzooError(
                        f"{name.place}: '{name}' is taken at {known[name].place}. Rename yours."
                    )
                known[str(name)] = _entry(str(kind), name, fields, file)
    return catalogue


def _entry(kind: str, name: Any, fields: Any, file: Path) -> Entry:
    if not isinstance(fields, dict) or ("target" in fields) == ("options" in fields):
        raise TzooError(f"{name.place}: give '{name}' either 'target: module:Class' or 'options'.")
    allowed = ("target", "options", "summary", "paper")
    for key in fields.keys() - set(allowed):
        raise TzooError(f"{key.place}: no key named '{key}'. {suggest(key, allowed)}")
    options = fields.get("options")
    if "options" in fields and not (isinstance(options, dict) and "type" in options):
        raise TzooError(f"{name.place}: the options of '{name}' must be a mapping with a 'type'.")
    words = {str(key): str(value) for key, value in fields.items() if key != "options"}
    return Entry(kind, str(name), file, name.place, options=options, **words)


@cache
def _installed_files() -> list[Path]:
    """Each entry point names a package with a `registry.yaml` inside."""
    points = entry_points(group=ENTRY_POINT_GROUP)
    return [Path(point.load().__file__).with_name("registry.yaml") for point in points]


@cache
def _import(module: str, folder: Path, built_in: bool) -> ModuleType:
    file = folder.joinpath(*module.split(".")).with_suffix(".py")
    if not built_in and str(folder) not in sys.path:
        sys.path.append(str(folder))  # lets a user's block import its neighbours
    if built_in or not file.is_file():
        return importlib.import_module(module)
    if getattr(sys.modules.get(module), "__file__", None) == str(file):
        return sys.modules[module]
    # Under a name of its own: two registries may each have a `blocks.py`.
    name = f"tzoo_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded
