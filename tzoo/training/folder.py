"""A run folder: one run's config, log, checkpoints, model and result."""

import csv
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from tzoo.core.documents import to_yaml
from tzoo.core.errors import TzooError
from tzoo.core.outputs import RUN
from tzoo.core.storage import read_json, replacing, write_json
from tzoo.hub.naming import fingerprint
from tzoo.training.budget import Progress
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
        self.adapter = path / "adapter"
        self.result = path / "result.json"
        self.identity = path / RUN.marker
        self.records = path / "records"
        self.checkpoints = Checkpoints(path / "checkpoints")

    @classmethod
    def of_checkpoint(cls, path: Path) -> Self | None:
        """The run that `path` is a checkpoint of, if it is one."""
        run = cls(path.resolve().parent.parent)
        return run if run.checkpoints.step_of(path.resolve()) and RUN.is_at(run.path) else None

    def record(self) -> RunRecord | None:
        """The record of this folder's run, or None if it has made no progress yet."""
        if not (RUN.is_at(self.path) and self.has_work()):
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

    def choices_on(self, hardware: str) -> Choices | None:
        """The automatic choices, if the run has been on this hardware."""
        made = read_json(self.identity, FORMAT)["choices"] if RUN.is_at(self.path) else {}
        return Choices(**made[hardware]) if hardware in made else None

    @property
    def continued_from(self) -> int:
        """The steps that it took over from a run with another budget."""
        return read_json(self.identity, FORMAT).get("continued_from", 0)

    def start(self, setup: Setup, hardware: str, choices: Choices, fork: int | None) -> Choices:
        """Records the run. Automatic choices that were made on this hardware before stay.

        `fork` is the step from which it is about to go on under a new budget, if it is.
        """
        before = read_json(self.identity, FORMAT) if self.has_work() else {"choices": {}}
        made, fork = before["choices"], before.get("continued_from", 0) if fork is None else fork
        earlier = Choices(**made.get(hardware, choices._asdict()))
        if setup.run.train.compile != "auto":
            earlier = earlier._replace(compile=choices.compile)
        made[hardware] = earlier._asdict()
        notes = {"choices": made, "continued_from": fork}
        write_json(self.identity, asdict(RunRecord.of(setup)) | notes, FORMAT)
        with replacing(self.config) as draft:
            draft.write_text(to_yaml(setup.run.dump()), encoding="utf-8")
        self.checkpoints.prune()
        # What a kill leaves while the model or its adapter is saved.
        for debris in (*self.path.glob(".model.*.partial"), *self.path.glob(".adapter.*.partial")):
            shutil.rmtree(debris, ignore_errors=True)
        return earlier

    def go_back(self, step: int) -> None:
        """Goes back to a checkpoint. The run as it stands is first kept whole, in `earlier/`."""
        later = [each for each in self.checkpoints.steps() if each > step]
        if not (later or self.result.exists()):
            return
        name = self.checkpoints.path(self.checkpoints.latest().step).name
        places = (self.path / "earlier" / f"{name}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
        finished = [it for it in (self.model, self.adapter, self.records) if it.exists()]
        with replacing(next(place for place in places if not place.exists())) as draft:
            draft.mkdir()
            for file in filter(
                Path.exists, (self.identity, self.config, self.metrics, self.result)
            ):
                shutil.copy2(file, draft)
            for folder in filter(Path.exists, (*finished, self.checkpoints.folder)):
                shutil.copytree(folder, draft / folder.name, copy_function=_link)
        self.result.unlink(missing_ok=True)
        for folder in finished:
            shutil.rmtree(folder)
        self.checkpoints.remove(later)

    def take_over(self, trunk: "RunFolder", step: int, setup: Setup) -> None:
        """Takes another run's log, and its checkpoint of `step` with those that it needs."""
        with replacing(self.metrics) as draft:
            shutil.copyfile(trunk.metrics, draft)
        needed = trunk.checkpoints.progress(step).under(setup).needed()
        for each in filter(needed.__contains__, trunk.checkpoints.steps()):
            with replacing(self.checkpoints.path(each)) as draft:
                shutil.copytree(trunk.checkpoints.path(each), draft, copy_function=_link)

    def has_work(self) -> bool:
        logged = self.metrics.exists() and len(self._lines(2)) > 1
        return logged or self.result.exists() or bool(self.checkpoints.steps())

    def _lines(self, count: int) -> list[bytes]:
        with self.metrics.open("rb") as file:
            return list(itertools.islice(file, count))

    def rows(self) -> Iterator[dict[str, str]]:
        """The whole rows of the log."""
        if self.metrics.exists():
            with self.metrics.open(encoding="utf-8") as file:
                yield from csv.DictReader(line for line in file if line.endswith("\n"))

    def rewind(self, setup: Setup, progress: Progress) -> None:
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
        step = progress.step
        rows = self._lines(step + 1)[1:] if self.metrics.exists() else []
        kept = [row for row in rows if row.endswith(b"\n") and int(row.split(b",")[0]) <= step]
        goes_on = kept and step == self.continued_from and not progress.finished(setup)
        if goes_on and step % setup.eval_every:  # it was validated only for being the last step
            cells = kept[-1].rstrip().split(b",")[: -len(scores)]
            kept[-1] = b",".join(cells) + b"," * len(scores) + b"\n"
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


def _link(source: str, target: str) -> None:
    """Copies a file that is never changed in place, without using space where the disk can."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
