"""A user's task files, read as data. One that would run code is refused unless it is trusted."""

import os
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any

import yaml
from lm_eval.api.metrics import mean  # noqa: F401 (importing it fills the registry)
from lm_eval.api.registry import metric_registry
from lm_eval.tasks.manager import load_yaml

from tzoo.core.errors import TzooError
from tzoo.data.cache import cache_folder, key_of
from tzoo.data.files import digest
from tzoo.tasks.benchmarks.options import SUFFIXES

TRUST = "TZOO_TRUST_TASKS"
"""In the environment, because a config that could trust itself would be code."""
# Through each of these the harness or `datasets` loads a script, a pickle or a free template.
_CODE_KEYS = (
    *("class", "hf_evaluate", "pretrained", "storage_options", "tokenizer"),
    *("trust_remote_code", "use_prompt"),
)
_MOST_INCLUDES = 32


def require_trust(cause: str) -> None:
    if os.environ.get(TRUST) != "1":
        raise TzooError(f"{cause}. If you trust it, set {TRUST}=1 in the environment.")


@dataclass(frozen=True)
class _Function:
    """Stands in for a `!function`, which is imported only if its task is run and trusted."""

    name: str
    file: Path
    line: int


@dataclass
class TaskFile:
    path: Path
    config: dict[str, Any]
    """With the files that it includes."""

    @classmethod
    def read(cls, path: Path) -> "TaskFile":
        return cls(path, _parsed(path, _MOST_INCLUDES))

    @property
    def name(self) -> str | None:
        """None for a file that defines no task or group, such as a template or a run."""
        if "group" in self.config:
            return str(self.config["group"])
        has_data = self.config.keys() & {"dataset_path", "custom_dataset", "class"}
        return str(self.config["task"]) if has_data and "task" in self.config else None

    def refuse_code(self) -> None:
        for holder in _mappings(self.config):
            for key, value in holder.items():
                if isinstance(value, _Function):
                    require_trust(f"{value.file}:{value.line}: !function {value.name} runs Python")
                if (key in _CODE_KEYS and value) or (key, value) == ("dataset_path", "pandas"):
                    require_trust(f"{self.path}: {key}: this key can run code")
                if key == "unsafe_code" and value is not False:
                    require_trust(f"{self.path}: unsafe_code: the task runs what the model writes")
            for entry in _listed(holder.get("metric_list")):
                name = entry.get("metric") if isinstance(entry, dict) else None
                if isinstance(name, str) and name not in metric_registry:
                    require_trust(
                        f"{self.path}: the harness has no metric '{name}', so it would fetch and "
                        "run a script of that name"
                    )

    def for_harness(self) -> dict[str, Any]:
        """The config with its functions imported, and with the paths of its data made absolute."""
        self.refuse_code()
        config = load_yaml(self.path) if self._functions() else deepcopy(self.config)
        # By content, as `datasets` would take a file with the same date for the same file.
        cache = cache_folder() / "benchmarks" / key_of(self._digests())
        for holder in [*_mappings(config)]:
            if isinstance(options := holder.get("dataset_kwargs"), dict):
                for key in options.keys() & {"data_files", "data_dir"}:
                    options[key] = self._anchored(options[key])
                    options.setdefault("cache_dir", str(cache))
            if (name := holder.get("dataset_path")) and str(name).startswith("."):
                holder["dataset_path"] = self._anchored(name)
        return config

    def content(self) -> list[Any]:
        """What decides its scores: its config, and hashes of its data and its functions' files."""
        plain = [
            [(k, v) for k, v in holder.items() if not isinstance(v, _Function | dict)]
            for holder in _mappings(self.config)
        ]
        return [repr(plain), [it.name for it in self._functions()], self._digests()]

    def _digests(self) -> list[str]:
        places = [it.file.parent / "*.py" for it in self._functions()]
        for holder in _mappings(self.config):
            for key in holder.keys() & {"data_files", "data_dir", "dataset_path"}:
                paths = holder[key].values() if isinstance(holder[key], dict) else [holder[key]]
                places += [self._anchored(it) for each in paths for it in _listed(each)]
        matches = (Path(it) for place in places for it in glob(str(place), recursive=True))  # noqa: PTH207
        files = {file for it in matches for file in (it, *it.rglob("*")) if file.is_file()}
        return sorted(map(digest, files))

    def _functions(self) -> list[_Function]:
        values = (value for holder in _mappings(self.config) for value in holder.values())
        return [value for value in values if isinstance(value, _Function)]

    def _anchored(self, paths: Any) -> Any:
        """Relative to this file. The harness takes the working folder, which is tried next."""
        if isinstance(paths, dict):
            return {split: self._anchored(each) for split, each in paths.items()}
        if isinstance(paths, list):
            return [self._anchored(each) for each in paths]
        beside = str(self.path.parent / str(paths))
        return beside if glob(beside, recursive=True) else paths  # noqa: PTH207


def task_files(path: Path) -> list[TaskFile]:
    """Those in a folder, or one file and then its neighbours, which a group may name."""
    if path.is_dir():
        files = (it for it in sorted(path.rglob("*")) if it.suffix in SUFFIXES)
        shown = (it for it in files if not any(p[0] == "." for p in it.relative_to(path).parts))
        return [it for it in map(TaskFile.read, shown) if it.name]
    found = [TaskFile.read(path)]
    if not found[0].name:
        raise TzooError(f"{path}: defines no task. It needs `task` and `dataset_path`, or `group`.")
    for file in sorted(path.parent.iterdir()) if "group" in found[0].config else ():
        with suppress(TzooError):  # a neighbour may be any YAML file
            found += [TaskFile.read(file)] if file.suffix in SUFFIXES and file != path else []
    return [it for it in found if it.name]


def _parsed(path: Path, depth: int) -> dict[str, Any]:
    class Loader(yaml.SafeLoader):
        pass

    Loader.add_constructor(
        "!function", lambda _, node: _Function(str(node.value), path, node.start_mark.line + 1)
    )
    try:
        with path.open("rb") as file:
            config = yaml.load(file, Loader)
    except OSError as error:
        raise TzooError(f"{path}: cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise TzooError(f"{path}: is no valid task file: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        return {}
    if not depth:
        raise TzooError(f"{path}: include: the files include each other. Remove one include.")
    included: dict[str, Any] = {}
    for name in _listed(config.pop("include", None)):
        included |= _parsed(path.parent / str(name), depth - 1)
    return included | config


def _mappings(config: Any) -> Iterator[dict[Any, Any]]:
    """Each mapping once, since aliases may repeat one without end. Examples are only data."""
    pending, seen = [config], set()
    while pending:
        if isinstance(value := pending.pop(), dict | list) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict):
                yield value
                value = [it for key, it in value.items() if key != "samples"]
            pending += value


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
