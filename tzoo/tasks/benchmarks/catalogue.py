"""Finds the tasks that a benchmark names, among the user's files and the harness's own."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks.manager import Entry, Kind, TaskIndex, TaskManager, load_yaml

from tzoo.core.errors import TzooError
from tzoo.data.cache import cached_json
from tzoo.tasks.benchmarks.examples import FIELDS
from tzoo.tasks.benchmarks.options import Benchmark
from tzoo.tasks.benchmarks.task_files import TaskFile, require_trust, task_files


class Selection:
    """All that one benchmark needs, found and checked without running any of it."""

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark
        files = task_files(benchmark.path) if benchmark.path else []
        self.files: dict[str | None, TaskFile] = {}
        self.own: dict[str, Entry] = {}
        for file in files:
            if (other := self.files.setdefault(file.name, file)) is not file:
                raise TzooError(f"{file.path}: {other.path} defines '{file.name}' too. Rename one.")
            TaskIndex.process_cfg(file.config, file.path, self.own)
        self.names = [benchmark.name] if benchmark.name else self._all_of_path()
        self.entries: dict[str, Entry] = {}
        for name in self.names:
            self._add(name, ())

    def load(self) -> Any:
        """The harness's tasks and groups. This reads their data, and may download it."""
        manager = TaskManager(include_defaults=False)
        for name, entry in self.entries.items():
            if file := self.files.get(name):
                entry = Entry(name, entry.kind, None, file.for_harness())
            manager.task_index[name] = entry
        return manager.load(self.names)

    def is_own(self, name: str) -> bool:
        """Whether a loaded task is the user's. One that a group defines in place has no entry."""
        return name in self.own or (bool(self.files) and name not in self.entries)

    def content(self) -> list[Any]:
        """Whatever decides the scores, apart from the model."""
        used = [self.files[name].content() for name in self.entries if name in self.files]
        return [self.benchmark.dump() | {"path": None}, lm_eval.__version__, used]

    def _all_of_path(self) -> list[str]:
        path, names = self.benchmark.path, [name for name in self.files if name]
        if not names:
            raise self.benchmark.fault(f"{path} holds no task file, ending in .yaml.")
        if path and path.is_file():
            return names[:1]
        inner = {it for name in names for it in _members(self.own[name].cfg or {})}
        tagged = {it for name in inner & self.own.keys() for it in self.own[name].tags}
        return [name for name in names if name not in inner | tagged] or names

    def _add(self, name: str, above: tuple[str, ...]) -> None:
        if name in above:
            raise self.benchmark.fault(f"the group '{name}' holds itself. Remove it from there.")
        if name in self.entries:
            return
        entry = self.entries[name] = self.own.get(name) or self._shipped(name, above)
        if file := self.files.get(name):
            file.refuse_code()
            # A group may give its tasks these keys, and a class needs none.
            lacking = [key for key in FIELDS if file.config.get(key) is None]
            if lacking and not (above or file.config.keys() & {"group", "class"}):
                raise TzooError(
                    f"{file.path}: {lacking[0]}: is missing. Give a column or a template."
                )
        config = entry.cfg or (entry.yaml_path and load_yaml(entry.yaml_path, resolve_func=False))
        if config and config.get("unsafe_code"):
            require_trust(f"benchmarks: '{name}' runs the code that the model writes")
        if entry.kind is Kind.TAG:
            members = sorted(entry.tags)
        else:
            members = [*_members(config or {}, self._is_known)]
        for member in members:
            self._add(member, (*above, name))

    def _is_known(self, name: str) -> bool:
        return name in self.own or (name in _shipped_index() and not self.files)

    def _shipped(self, name: str, above: tuple[str, ...]) -> Entry:
        if name not in (index := _shipped_index()):
            known: Mapping[str, Any] = ChainMap(self.own, index)
            close = get_close_matches(name, known, 1, 0.7)
            advice = f"Did you mean '{close[0]}'?" if close else "`lm-eval ls tasks` lists them."
            advice = f"For the folder, write {name}/." if Path(name).is_dir() else advice
            within = f", which the group '{above[-1]}' lists" if above else ""
            raise self.benchmark.fault(f"no task named '{name}'{within}. {advice}")
        kind, file, tags = index[name]
        return Entry(name, Kind[kind], file and Path(file), None, set(tags))


def _members(config: dict[str, Any], is_known: Callable[[str], bool] = bool) -> Iterator[str]:
    """The names in a group. An item that brings its own data or members needs no known name."""
    items = config.get("task", []) if "group" in config else []
    for item in items if isinstance(items, list) else [items]:
        if not isinstance(item, dict):
            yield str(item)
            continue
        name = str(item.get("group") or item.get("task"))
        defines = "task" in item if "group" in item else "dataset_path" in item | config
        if not defines or is_known(name):
            yield name
        yield from _members(item, is_known)


@cache
def _shipped_index() -> dict[str, Any]:
    """Kept on disk, because the harness parses some 14,000 files to make it."""

    def index() -> dict[str, Any]:
        entries = TaskManager().task_index.items()
        return {
            name: [it.kind.name, it.yaml_path and str(it.yaml_path), sorted(it.tags)]
            for name, it in entries
        }

    return cached_json("harness", [lm_eval.__version__, lm_eval.__file__], index)
