"""Imports the modules beside a user's registry file, and finds the files that they import."""

import ast
import hashlib
import importlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType

_PRIVATE = "tzoo_user_"
# For each folder, the modules that were imported from it, with the content of their files then.
_imported: dict[Path, dict[str, bytes]] = {}


def import_beside(name: str, folder: Path) -> ModuleType:
    """The module `name` in `folder`, or else the installed one."""
    file = folder.joinpath(*name.split(".")).with_suffix(".py")
    # A file gets a name of its own, since two registries may each have a `blocks.py`.
    private = _PRIVATE + hashlib.sha256(bytes(file)).hexdigest()[:12]
    if private in sys.modules:
        return sys.modules[private]
    known = sys.modules.get(name)
    if known and (not file.is_file() or getattr(known, "__file__", None) == str(file)):
        return known
    with _neighbours_in_reach(name, folder):
        if not file.is_file():
            return importlib.import_module(name)
        spec = importlib.util.spec_from_file_location(private, file)
        assert spec and spec.loader
        sys.modules[private] = module = importlib.util.module_from_spec(spec)
        module.__dict__["__root__"] = folder
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[private]
            raise
        return module


def forget_if_edited(folder: Path) -> None:
    """If a module that came from `folder` was edited since, all of them will be imported anew."""
    modules = _imported.get(folder, {})
    files = {name: _file_of(sys.modules.get(name)) for name in modules}
    if any(file and file.read_bytes() != modules[name] for name, file in files.items()):
        for name in _imported.pop(folder):
            sys.modules.pop(name, None)
            if file := files[name]:  # bytecode misses an edit of equal size within one second
                Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)


def own_files(module: ModuleType) -> dict[str, Path]:
    """A module's file, and the user's files that it imports, by their paths below the import root.

    The user's files are those of the same package or folder, and any other that is not installed.
    """
    file = _file_of(module)
    return _reached([(_root_of(module), file)]) if file else {}


def in_same_file(first: object, second: object) -> bool:
    """Whether one file defines both, though it may have been imported twice."""
    modules = (sys.modules.get(getattr(each, "__module__", "")) for each in (first, second))
    one, other = map(_file_of, modules)
    return bool(one and other and one.samefile(other))


def is_installed(module: ModuleType) -> bool:
    """Whether it is part of Python, of tzoo or of a package that pip has put in place."""
    file = _file_of(module)
    places = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    places.append(str(Path(__file__).parent.parent))
    return not file or any(file.is_relative_to(place) for place in places)


@contextmanager
def _neighbours_in_reach(name: str, folder: Path) -> Iterator[None]:
    """Puts `folder` on `sys.path`, and leaves it there only if an import is still to come."""
    start = [(folder, file) for file in _along(folder, name.split("."))]
    target = start[-1][1] if start else None
    neighbours = {
        ".".join(Path(path).with_suffix("").parts).removesuffix(".__init__"): file
        for path, file in _reached(start).items()
        if file != target and file.is_relative_to(folder)
    }
    for other, modules in _imported.items():
        for shared in modules.keys() & neighbours.keys() if other != folder else ():
            # Another registry imported a module of this name. Its blocks keep their reference.
            sys.modules.pop(shared, None)
            del modules[shared]
    before, added = set(sys.modules), str(folder) not in sys.path
    sys.path += [str(folder)] * added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        files = {new: _file_of(sys.modules[new]) for new in set(sys.modules) - before}
        _imported.setdefault(folder, {}).update(
            (new, file.read_bytes())
            for new, file in files.items()
            if file and (file == target or new in neighbours)
        )
        if added and neighbours.keys() <= sys.modules.keys():
            sys.path.remove(str(folder))


def _reached(pending: list[tuple[Path, Path]]) -> dict[str, Path]:
    """These files, each given after its import root, and the user's files that they import."""
    found: dict[str, Path] = {}
    pending = list(pending)
    while pending:
        root, file = pending.pop()
        if (path := file.relative_to(root).as_posix()) in found:
            continue
        found[path] = file
        package = file.relative_to(root).parts[:-1]
        for level, names in _imports_in(file.read_bytes()) if file.suffix == ".py" else ():
            steps = [*package[: len(package) - level + 1], *names] if level else list(names)
            home = root if level or steps[:1] == list(package[:1]) else _home_of(steps[0], root)
            pending += [(home, each) for each in _along(home, steps)] if home else []
    return dict(sorted(found.items()))


def _home_of(name: str, root: Path) -> Path | None:
    """The import root of a top-level module, if it is the user's."""
    if name in ("tzoo", "__main__", *sys.stdlib_module_names):
        return None
    module = sys.modules.get(name)
    if module and _file_of(module) and is_installed(module):
        return None
    roots = [root, *map(Path, sys.path)]
    homes = (home for home in roots if home.name not in ("site-packages", "dist-packages"))
    found = (home for home in homes if (home / f"{name}.py").is_file() or (home / name).is_dir())
    return next(found, None)


def _along(root: Path, steps: list[str]) -> list[Path]:
    """The files that importing a dotted name runs."""
    paths = (root.joinpath(*steps[: count + 1]) for count in range(len(steps)))
    files = (file for path in paths for file in (path / "__init__.py", path.with_suffix(".py")))
    return [file for file in files if file.is_file()]


@lru_cache(maxsize=256)
def _imports_in(source: bytes) -> list[tuple[int, list[str]]]:
    """Each import's count of leading dots and its dotted name, inside functions too."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # importing the file reports that, with its line
        return []
    found = []
    for node in nodes:
        if isinstance(node, ast.Import):
            found += [(0, alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = node.module.split(".") if node.module else []
            found += [(node.level, [*parent, alias.name]) for alias in node.names]
    return found


def _file_of(module: ModuleType | None) -> Path | None:
    name = getattr(module, "__dict__", {}).get("__file__")
    return Path(name) if name and Path(name).is_file() else None


def _root_of(module: ModuleType) -> Path:
    file = Path(str(module.__file__))
    depth = module.__name__.count(".") + (file.name == "__init__.py")
    return module.__dict__.get("__root__") or file.parents[depth]
