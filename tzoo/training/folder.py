"""A run folder: one run's config, log, checkpoints, model and result."""

import csv
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tzoo.core.documents import to_yaml
from tzoo.core.errors import TzooError
from tzoo.core.outputs import RUN
from tzoo.core.storage import read_json, replacing, write_json
from tzoo.hub.naming import fingerprint
from tzoo.training.checkpoints import Checkpoints
from tzoo.training.choices import Choices
from tzoo.training.failures import RESUME
from tzoo.training.record import RunRecord
from tzoo.training.setup import Setup

FORMAT = 2


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.model = path / "model"
        self.result = path / "result.json"
        self.identity = path / RUN.marker
        self.records = path / "records"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def record(self) -> RunRecord | None:
        """The record of this folder's run, or None if it has made no progress yet."""
        if not (RUN.is_at(self.path) and self._has_work()):
            return None
        return RunRecord.stored(read_json(self.identity, FORMAT))

    def check(self, setup: Setup) -> None:
        """Refuses a folder that holds other work than this run's."""
        RUN.check(self.path)
        if (stored := self.record()) and (changes := stored.changes(RunRecord.of(setup))):
            raise TzooError(
                "\n  ".join([f"{self.path}: this folder holds a different run.", *changes])
                + "\nUndo the change to resume it, or choose another folder with --out."
            )
        if self.result.exists() and self.model_has_changed():
            raise TzooError(
                f"{self.model}: is no longer the model that {self.result.name} describes. Restore "
                f"it, or delete it and {self.result.name} to save and score the checkpoint again."
            )

    def model_has_changed(self) -> bool:
        """Whether the finished run's model is gone, or is another than the one that was scored."""
        scored = read_json(self.result, FORMAT).get("model")
        return not self.model.is_dir() or scored not in (
            None,
            fingerprint(str(self.model.absolute())),
        )

    def start(self, setup: Setup, hardware: str, choices: Choices) -> Choices:
        """Records the run. Automatic choices that were made on this hardware before stay."""
        made = read_json(self.identity, FORMAT)["choices"] if self._has_work() else {}
        earlier = Choices(**made.get(hardware, choices._asdict()))
        if setup.run.train.compile != "auto":
            earlier = earlier._replace(compile=choices.compile)
        made[hardware] = earlier._asdict()
        write_json(self.identity, asdict(RunRecord.of(setup)) | {"choices": made}, FORMAT)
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
