"""A run folder: one run's config, log, checkpoints, model and result."""

import csv
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tzoo.core.documents import to_yaml
from tzoo.core.errors import TzooError
from tzoo.core.storage import read_json, replacing, write_json
from tzoo.training.checkpoints import Checkpoints
from tzoo.training.choices import Choices
from tzoo.training.failures import RESUME
from tzoo.training.setup import Setup

FORMAT = 1
# These change speed, memory or logging, and not what is learnt.
_FREE = (
    *("accelerator", "devices", "strategy", "accumulate", "activation_checkpointing", "compile"),
    *("workers", "checkpoint_every", "eval_batch_size", "loggers", "callbacks"),
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.model = path / "model"
        self.result = path / "result.json"
        self.identity = path / "run.json"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def check(self, setup: Setup) -> None:
        """Refuses a folder that holds other work than this run's."""
        if not self.identity.exists():
            ours = (self.config, self.metrics, self.model, self.result, self.checkpoints.folder)
            if taken := [path.name for path in ours if path.exists()]:
                raise TzooError(
                    f"{self.path}: this is no run folder, and a run would overwrite its "
                    f"{taken[0]}. Choose another folder with --out."
                )
        elif self._has_work() and (changes := _changes(read_json(self.identity, FORMAT), setup)):
            raise TzooError(
                "\n  ".join([f"{self.path}: this folder holds a different run.", *changes])
                + "\nUndo the change to resume it, or choose another folder with --out."
            )

    def start(self, setup: Setup, hardware: str, choices: Choices) -> Choices:
        """Records the run. Automatic choices that were made on this hardware before stay."""
        made = read_json(self.identity, FORMAT)["choices"] if self._has_work() else {}
        earlier = Choices(**made.get(hardware, choices._asdict()))
        if setup.run.train.compile != "auto":
            earlier = earlier._replace(compile=choices.compile)
        made[hardware] = earlier._asdict()
        write_json(self.identity, _identity(setup) | {"choices": made}, FORMAT)
        with replacing(self.config) as draft:
            draft.write_text(to_yaml(setup.run.dump()), encoding="utf-8")
        self.checkpoints.prune()
        for debris in self.path.glob(".model.*.partial"):  # of a kill while the model was saved
            shutil.rmtree(debris, ignore_errors=True)
        return earlier

    def _has_work(self) -> bool:
        logged = self.metrics.exists() and len(self._lines(2)) > 1
        return logged or self.result.exists() or bool(self.checkpoints.steps())

    def _lines(self, count: int) -> list[bytes]:
        with self.metrics.open("rb") as file:
            return list(itertools.islice(file, count))

    def rewind(self, setup: Setup, step: int) -> None:
        """Readies the log, cut back to a checkpoint's step so that it will hold each step once."""
        scores = [f"val/{metric.entry().name}" for metric in setup.run.task.metrics]
        self._columns = [
            "step",
            "tokens",
            "seconds",
            "lr",
            "train/loss",
            "train/grad_norm",
            *scores,
        ]
        header = ",".join(self._columns).encode() + b"\n"
        rows = self._lines(step + 1)[1:] if self.metrics.exists() else []
        kept = [row for row in rows if row.endswith(b"\n") and int(row.split(b",")[0]) <= step]
        with replacing(self.metrics) as draft:
            draft.write_bytes(b"".join([header, *kept]))

    def log(self, row: Mapping[str, float]) -> None:
        with self._appending() as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)

    def sync_log(self) -> None:
        """Puts the log on the disk, so that no checkpoint is ever ahead of it."""
        with self._appending() as file:
            os.fsync(file.fileno())

    @contextmanager
    def _appending(self) -> Iterator[Any]:
        try:
            with self.metrics.open("a", encoding="utf-8") as file:
                yield file
        except OSError as error:
            raise TzooError(f"{self.metrics}: cannot write: {error.strerror}. {RESUME}") from None


def _identity(setup: Setup) -> dict[str, Any]:
    tokenizer = setup.data.tokenizer
    data = {"fingerprint": setup.data.fingerprint, "tokenizer": tokenizer and tokenizer.fingerprint}
    return {"run": setup.run.dump(), "data": data}


def _changes(stored: dict[str, Any], setup: Setup) -> list[str]:
    now = _identity(setup)
    free = {f"train.{key}" for key in _FREE}
    if not setup.run.train.watches:
        free.add("train.eval_every")
    changes = [
        f"{key}: was {old}, is now {new}"
        for key, old, new in _differences(stored["run"], now["run"], "")
        if key not in free and not (key.startswith("data.") and _is_path(old) and _is_path(new))
    ]
    # Data may move, as to a node's own disk: its content is what counts.
    return changes + [
        f"the data has changed: its {key} was {str(old)[:12]}, is now {str(new)[:12]}"
        for key, old, new in _differences(stored["data"], now["data"], "")
    ]


def _differences(old: Any, new: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield key, old, new
    elif old.get("type") != new.get("type"):
        yield key, old.get("type"), new.get("type")
    else:
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))


def _is_path(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return bool(values) and all(isinstance(v, str) and Path(v).is_absolute() for v in values)
