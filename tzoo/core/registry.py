"""The one list of names: `registry.yaml`, users' files of the same shape, and `tzoo.register`."""

import importlib
import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache, lru_cache
from importlib.metadata import entry_points
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from tzoo.core.documents import LocatedStr, read_yaml
from tzoo.core.errors import TzooError, suggest
from tzoo.core.imports import forget_if_edited, import_beside, in_same_file
from tzoo.core.outputs import RUN
from tzoo.core.reserved import is_reserved
from tzoo.core.shipped import ROOT

BUILT_IN = ROOT / "registry.yaml"
VARIABLE = "TZOO_REGISTRY"
ENTRY_POINT_GROUP = "tzoo.registries"


@dataclass(frozen=True, eq=False)
class Entry:
    """A name for a class (`target`), or a preset: a name for another entry with `options`."""

    kind: str
    name: str
    file: Path | None
    """The registry file that lists it; None if it was registered in Python."""
    place: str
    summary: str = ""
    paper: str = ""
    target: str | None = None
    options: dict[str, Any] | None = None
    fetch: Callable[[], Any] | None = field(default=None, repr=False)
    """Gives a target that was registered in Python."""
    digests: dict[str, str] | None = field(default=None, repr=False)
    """Hashes of code that has no source file, as computed by the parent process."""

    @property
    def built_in(self) -> bool:
        return self.file == BUILT_IN

    def load(self) -> Any:
        """Imports the target: a `Part`, or a plain module that `options.part_class` adapts."""
        module, _, name = str(self.target).partition(":")
        if self.built_in:
            return getattr(importlib.import_module(module), name)
        if self.fetch:
            target = self.fetch()
        else:
            assert self.file
            try:
                target = getattr(import_beside(module, self.file.parent), name)
            except Exception as error:
                raise TzooError(
                    f"{self.place}: cannot load '{self.target}': {type(error).__name__}: {error}. "
                    "A target is module:Class, with the module beside the registry file or "
                    "installed."
                ) from error
        if isinstance(target, type):
            _loaded[target] = self.name
        return target


@dataclass(frozen=True)
class Additions:
    """What this process has added. `handover` takes it to the processes that tzoo starts."""

    files: tuple[str, ...] = ()
    entries: tuple[Entry, ...] = ()


added = Additions()
# The registered name of each loaded class, which survives rerunning the cell that defined it.
_loaded: WeakKeyDictionary[type, str] = WeakKeyDictionary()


def add_registry(file: str | Path) -> None:
    """Adds the names in `file`. Called again, it takes up edits to the file and to its modules."""
    path = Path(file).expanduser().resolve()
    _read.cache_clear()
    _catalogue.cache_clear()
    use(Additions(tuple(dict.fromkeys([*added.files, str(path)])), added.entries))
    forget_if_edited(path.parent)


def add(entry: Entry) -> None:
    """Adds an entry that was made in Python, in the place of an earlier one of its name."""
    others = (old for old in added.entries if (old.kind, old.name) != (entry.kind, entry.name))
    use(Additions(added.files, (*others, entry)))


def use(additions: Additions) -> None:
    """Replaces all that this process has added. Faulty additions are refused, and not kept."""
    global added
    _catalogue(user_files(additions), additions.entries)
    added = additions


def user_files(additions: Additions | None = None) -> tuple[str, ...]:
    listed = filter(None, os.environ.get(VARIABLE, "").split(os.pathsep))
    files = [*map(_absolute, listed), *(additions or added).files]
    return tuple(dict.fromkeys(files))


def kinds() -> list[str]:
    return list(_catalogue(user_files(), added.entries))


def entries(kind: str) -> dict[str, Entry]:
    """Every entry of one kind, by name."""
    catalogue = _catalogue(user_files(), added.entries)
    if kind not in catalogue:
        raise TzooError(f"no kind named '{kind}'. {suggest(kind, catalogue)}")
    return catalogue[kind]


def find(name: str) -> list[Entry]:
    """The entries called `name` or `kind/name`."""
    everything = [entry for kind in kinds() for entry in entries(kind).values()]
    if found := [e for e in everything if name in (e.name, f"{e.kind}/{e.name}")]:
        return found
    known = {entry.name for entry in everything}
    typed = LocatedStr.at(name, "command line", Path())
    raise TzooError(f"nothing is named '{name}'. {advice(typed, known)}")


def advice(name: object, known: Collection[str]) -> str:
    """Advice for an unknown name. A near match counts as a typo only if a user wrote the name."""
    for kind in (kind for kind in kinds() if isinstance(name, str) and name in entries(kind)):
        return f"'{name}' is of the kind {kind}. {suggest(name, known)}"
    written = isinstance(name, LocatedStr) and not RUN.is_at(name.folder)
    if written and get_close_matches(str(name).lower(), known):
        return suggest(name, known)
    return (
        f"{suggest(name, known)} If it is a user's own, its registry was not given: pass "
        "--registry FILE, or call tzoo.add_registry or tzoo.register first."
    )


def entry_of(kind: str, target: type) -> Entry:
    """The entry that names a class."""
    known = entries(kind)
    for entry in known.values():
        if str(entry.target).endswith(f":{target.__name__}") and _names(entry, target):
            return entry
    if _loaded.get(target) in known:
        return known[_loaded[target]]
    raise TzooError(
        f"{target.__name__} has no name. Give it one with "
        f"tzoo.register('{kind}', NAME, {target.__name__}), or in a registry file."
    )


def _names(entry: Entry, target: type) -> bool:
    """A registry's module that the user imports too may be loaded twice, under two names."""
    loaded = entry.load()
    return loaded is target or (not entry.fetch and in_same_file(loaded, target))


@cache
def _absolute(file: str) -> str:
    return str(Path(file).expanduser().resolve())


@lru_cache(maxsize=4)
def _catalogue(files: tuple[str, ...], made: tuple[Entry, ...]) -> dict[str, dict[str, Entry]]:
    catalogue: dict[str, dict[str, Entry]] = {kind: {} for kind in _built_in()}
    paths = dict.fromkeys([*_installed_files(), *map(Path, files)])
    listed = (named for file in [_built_in(), *map(_read, paths)] for named in file.values())
    for entry in chain(*listed, made):
        known = catalogue[entry.kind]
        held = known.get(entry.name)
        if held and held.built_in and not is_reserved(entry.kind, entry.name):
            _say_replaced(entry.place, entry.kind, entry.name)
        elif held:
            raise TzooError(
                f"{entry.place}: '{entry.name}' is taken at {held.place}. Rename yours."
            )
        known[entry.name] = entry
    return catalogue


@cache
def _say_replaced(place: str, kind: str, name: str) -> None:
    logging.getLogger("tzoo").warning(
        f"{place}: your '{name}' replaces the built-in {kind} of that name, also in presets and "
        "checkpoints. Rename yours to have both."
    )


@cache
def _built_in() -> dict[str, list[Entry]]:
    return _read(BUILT_IN)


@cache
def _read(file: Path) -> dict[str, list[Entry]]:
    found = {}
    for kind, named in read_yaml(file).items():
        place = getattr(kind, "place", file)
        if file != BUILT_IN and kind not in _built_in():
            raise TzooError(f"{place}: no kind named '{kind}'. {suggest(kind, _built_in())}")
        if not isinstance(named, dict):
            raise TzooError(f"{place}: expected names under '{kind}', each with its target.")
        found[str(kind)] = [_entry(str(kind), name, it, file) for name, it in named.items()]
    return found


def _entry(kind: str, name: Any, fields: Any, file: Path) -> Entry:
    if not isinstance(fields, dict) or ("target" in fields) == ("options" in fields):
        raise TzooError(f"{name.place}: give '{name}' either 'target: module:Class' or 'options'.")
    allowed = ("target", "options", "summary", "paper")
    for key in fields.keys() - set(allowed):
        raise TzooError(f"{key.place}: no key named '{key}'. {suggest(key, allowed)}")
    options = fields.get("options")
    if "options" in fields and not (isinstance(options, dict) and "type" in options):
        raise TzooError(f"{name.place}: the options of '{name}' must be a mapping with a 'type'.")
    words: dict[str, Any] = {
        str(key): str(value) for key, value in fields.items() if key != "options"
    }
    return Entry(kind, str(name), file, name.place, options=options, **words)


@cache
def _installed_files() -> list[Path]:
    """Each entry point names a package with a `registry.yaml` inside."""
    points = entry_points(group=ENTRY_POINT_GROUP)
    return [Path(point.load().__file__).with_name("registry.yaml") for point in points]
