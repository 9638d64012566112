"""Content hashes of a run's data, starting models and code, together with its config.

Training, resuming, evaluation and comparison all check a stored result against this record.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from tzoo.core.errors import TzooError
from tzoo.core.options import parse
from tzoo.core.outputs import content_hash
from tzoo.core.registry import BUILT_IN
from tzoo.core.sources import source_digests
from tzoo.data.base import Data
from tzoo.data.cache import key_of
from tzoo.data.files import digest
from tzoo.hub.naming import fingerprint
from tzoo.training.config import Pretrained, read_run
from tzoo.training.settings import BUDGETS, Train
from tzoo.training.setup import Setup

# These change speed, memory or logging, and not what is learnt.
_FREE = (
    *("accelerator", "devices", "strategy", "accumulate", "activation_checkpointing", "compile"),
    *("workers", "checkpoint_every", "keep_every", "eval_batch_size", "loggers"),
)
_WATCHING_CALLBACKS = ("monitor", "progressbar", "summary", "checkpoint")
# The packages whose code decides a run's weights and scores.
_PACKAGES = ("ops", "blocks", "data", "models", "decoding", "hub", "tasks", "training")
_A_FILE = "a file"


@dataclass(frozen=True)
class RunRecord:
    """Whatever is None was not recorded by the release that stored the run, and is not compared."""

    run: dict[str, Any]
    """The config with every default filled in."""
    data: dict[str, str | None]
    """Hashes of the splits and of the tokenizers."""
    models: dict[str, str] | None = None
    """Hashes of the starting model and of the teacher, by the key that names each."""
    code: dict[str, str] | None = None
    """Hashes of the source of the user's own parts and of files that they name, by name."""
    release: str | None = None
    library: str | None = None
    """A hash of tzoo's own code."""

    @classmethod
    def of(cls, setup: Setup, start: str | None = None) -> Self:
        """`start` stands in for the hash of a starting model that is yet to be trained."""
        run, models = setup.run, {}
        if isinstance(run.model, Pretrained):
            models["model.from"] = start or fingerprint(run.model.source)
        if run.task.teachers:
            models["task.teacher"] = "+".join(map(fingerprint, run.task.teachers))
        data = data_hashes(setup.data)
        return cls(run.dump(), data, models, own_code(setup), version("tzoo"), _library_hash())

    @classmethod
    def stored(cls, content: Mapping[str, Any]) -> Self:
        """From a JSON object that holds its fields. Options added since take their defaults."""
        record = cls(**{key: content[key] for key in cls.__annotations__ if key in content})
        try:
            return replace(record, run=read_run(record.run).dump())
        except TzooError:  # it names a block that is not registered now, so the runs differ anyway
            return record

    @property
    def key(self) -> str:
        """A hash of everything that decides the result, apart from the seed."""
        config = _deciding(self.run)
        del config["train"]["seed"]
        return key_of(config, self.data, self.models, self.code, self.library)

    def without_budget(self) -> Self:
        """Without the budget and the settings that follow it, or that only say what is saved."""
        unset = dict.fromkeys(
            (*BUDGETS, "schedule", "eval_every", "checkpoint_every", "keep_every")
        )
        return replace(self, run=self.run | {"train": self.run["train"] | unset})

    @property
    def trunk_key(self) -> str | None:
        """Equal for runs that, under one seed, can branch from each other. None if it cannot."""
        schedule = parse(Train, self.run["train"]).schedule
        return self._family if schedule.continues and not schedule.warms_up_by_share else None

    def is_sibling(self, other: "RunRecord") -> bool:
        """Whether the two runs differ in their budgets and schedules alone."""
        same_seed = self.run["train"]["seed"] == other.run["train"]["seed"]
        return same_seed and self._family == other._family

    @property
    def _family(self) -> str:
        # With the settings of speed: a branch takes over its trunk's time, and its dropout masks.
        rest = self.without_budget()
        return key_of(rest.key, without_paths(rest.run["train"]) | {"seed": None})

    def changes(self, now: "RunRecord") -> list[str]:
        """Lists why the stored run cannot be reused for `now`, with one sentence for each cause.

        Another release may go on with a run, so tzoo's own code counts only within one release.
        """
        found = [
            f"{key}: was {old}, is now {new}"
            for key, old, new in _differences(_deciding(self.run), _deciding(now.run))
        ]
        found += self.data_changes(now.data)
        for key in _changed(self.models, now.models):
            found.append(f"{key}: this names another model now, or that model has been changed")
        found += self.code_changes(now.code)
        if self.release == now.release and self.library != now.library:
            found.append("tzoo's own code has been edited")
        return found

    def data_changes(self, now: Mapping[str, str | None]) -> list[str]:
        changed = [key for key in self.data if self.data[key] != now.get(key)]
        # Name the most specific change. A trained tokenizer changes whenever its text does.
        named = [f"its {key} split" for key in changed if key in ("train", "val", "test")]
        named = named or ["its content" if "fingerprint" in changed else "its tokenizer"]
        return [f"the data has changed, in {' and '.join(named)}"] if changed else []

    def code_changes(self, now: Mapping[str, str] | None) -> list[str]:
        return [
            f"{name} has been edited, or was not part of the run"
            for name in _changed(self.code, now)
        ]


def data_hashes(data: Data) -> dict[str, str | None]:
    tokenizers = {"tokenizer": data.tokenizer, "target_tokenizer": data.target_tokenizer}
    hashes = {name: each.fingerprint if each else None for name, each in tokenizers.items()}
    return {"fingerprint": data.fingerprint, **data.fingerprints, **hashes}


def own_code(setup: Setup) -> dict[str, str]:
    """The source of each part of the user's own, and any file that its options name."""
    found: dict[str, str] = {}
    for part in (*setup.run.parts(), *setup.options.parts()):
        if not part.entry().built_in:
            found |= source_digests(part)
            found[f"the class behind '{part.entry().name}'"] = type(part).__qualname__
            files = (value for _, value in part if isinstance(value, Path) and value.is_file())
            found |= {file.name: digest(file) for file in files if part.kind != "data"}
    return found


@cache
def _library_hash() -> str:
    root = Path(__file__).parents[1]
    files = [
        BUILT_IN,
        *(file for name in _PACKAGES for file in sorted(root.glob(f"{name}/**/*.py"))),
    ]
    # Without carriage returns, which a checkout on Windows may add.
    return content_hash(b"\0".join(file.read_bytes().replace(b"\r", b"") for file in files))[:32]


def _deciding(run: Mapping[str, Any]) -> dict[str, Any]:
    """The config without paths, whose content is hashed instead, and without the free settings."""
    config = without_paths({key: it for key, it in run.items() if key != "benchmarks"})
    train = config["train"] = {k: v for k, v in config["train"].items() if k not in _FREE}
    train["callbacks"] = [
        each
        for each in train["callbacks"]
        if not each["type"].lower().replace("_", "").endswith(_WATCHING_CALLBACKS)
    ]
    if not (train["keep_best"] or train["early_stopping"] or train["callbacks"]):
        del train["eval_every"]
    if "from" in config["model"]:
        config["model"]["from"] = "a trained model"
    return config


def without_paths(value: Any) -> Any:
    """Plain values in which every path, or list of paths, looks the same."""
    if isinstance(value, Mapping):
        return {key: without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        items = [without_paths(each) for each in value]
        return _A_FILE if items and all(item == _A_FILE for item in items) else items
    is_path = isinstance(value, str) and Path(value.removeprefix("hf:")).is_absolute()
    return _A_FILE if is_path else value


def _changed(old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> list[str]:
    """The names in `new` whose content `old` lacks. A file that was only renamed is no change."""
    if old is None or new is None:
        return []
    return [name for name, content in new.items() if content not in old.values()]


def _differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield key, old, new
    elif old.get("type") != new.get("type"):
        yield key, old.get("type"), new.get("type")
    else:
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
