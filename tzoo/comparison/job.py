"""One run of a comparison, with all that a worker process needs to carry it out."""

import math
import sys
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

from tzoo.comparison import deployment, identity
from tzoo.comparison.assessing import assess_trial, benchmark_trial, keep_errors
from tzoo.comparison.devices import seconds_queued
from tzoo.comparison.samples import draw_samples
from tzoo.comparison.trials import Outcome
from tzoo.core import handover
from tzoo.core.errors import TzooError
from tzoo.core.storage import read_json
from tzoo.training import runner
from tzoo.training.benchmarking import stored_key
from tzoo.training.choices import Choices
from tzoo.training.config import Run, read_run
from tzoo.training.failures import Diverged
from tzoo.training.folder import FORMAT, RunFolder
from tzoo.training.record import RunRecord
from tzoo.training.setup import prepare


@dataclass(frozen=True)
class Job:
    title: str
    config: dict[str, Any]
    folder: str
    log: str
    devices: int
    lengths: list[int]
    """Further lengths to score the model at."""
    prompts: list[str] | None
    """None for no samples; empty for samples from the held-out data."""
    timed: bool = False
    """Measures the model's size and latency too."""
    shares_gpu: bool = False
    paced: bool = False
    """Only times a few steps of a trial that has finished."""
    benchmarks: str | None = None
    """The hash of the run's benchmarks, if this trial is scored on them."""
    steps: int | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    """Hashes of the planned data, models and code. The job fails if they have changed."""
    follows_a_stage: bool = False
    trunk: str | None = None
    """The same for jobs that can go on from each other, which therefore run in turn."""
    registry: str = field(default_factory=handover.pack, repr=False, compare=False)
    """The user's own parts, which the worker cannot import by their names."""

    @property
    def outcome(self) -> Outcome:
        return Outcome.read(Path(self.folder))

    @property
    def stage(self) -> str:
        """What the jobs that differ only in their seed have in common."""
        return Path(self.folder).name.rpartition("-seed")[0]

    @property
    def done(self) -> bool:
        """Whether nothing is left to do. A diverged run is done, but a failed one is retried."""
        outcome = self.outcome
        scored = {"", *map(str, self.lengths)} <= {*outcome.assessed, *outcome.unscored}
        scored = scored and bool(outcome.deployment or not self.timed)
        scored = scored and self.benchmarks in (None, stored_key(outcome.result))
        whole = outcome.status == "finished" and scored and self.prompts in (None, outcome.prompts)
        return whole or outcome.status == "diverged"

    def open_log(self) -> TextIO:
        Path(self.log).parent.mkdir(parents=True, exist_ok=True)
        return Path(self.log).open("a", encoding="utf-8", buffering=1)

    def __call__(self) -> None:
        """Leaves an outcome in the folder, unless the process is stopped."""
        with self.open_log() as log, redirect_stdout(log), redirect_stderr(log):
            print(f"{self.title}: started")
            try:
                handover.unpack(self.registry)
                outcome = self._paced() if self.paced else self._work()
            except Exception as error:
                traceback.print_exc()
                if self.paced:  # the trial's scores still stand
                    return
                status: Any = "diverged" if isinstance(error, Diverged) else "failed"
                kind = "" if isinstance(error, TzooError) else f"{type(error).__name__}: "
                outcome = replace(
                    self.outcome, status=status, message=f"{kind}{error}"[:1000], result={}
                )
        outcome.write(Path(self.folder))

    def _work(self) -> Outcome:
        run, folder, outcome = read_run(self.config), RunFolder(Path(self.folder)), self.outcome
        unscored = run.model_copy(update={"benchmarks": ()})
        self._refuse_other_inputs(RunRecord.of(setup := prepare(unscored)))
        if not folder.result.exists():
            if self.shares_gpu:  # noted at once, as it may finish alone after a stop
                outcome.shared_gpu = True
                outcome.write(folder.path)
            began, queued = time.monotonic(), seconds_queued()
            siblings = sorted(folder.path.parent.glob(f"*-seed{run.train.seed}"))
            runner.train(unscored, folder.path, progress=False, trunks=siblings, setup=setup)
            outcome.queued = (seconds_queued() - queued) / (time.monotonic() - began)
        # Workers on several devices read the files themselves, a moment after they were checked.
        if (trained := folder.record()) and not outcome.inherited and trained.library:
            self._refuse_other_inputs(trained)
        outcome.status, outcome.message = "finished", ""
        outcome.result = outcome.result or read_json(folder.result, FORMAT)
        if not math.isfinite(outcome.result["metrics"].get("val/loss", 0)):
            raise Diverged("the validation loss is not finite.")
        if self.prompts not in (None, outcome.prompts):
            outcome.prompts, outcome.samples = self.prompts, self._samples(run)
        if self.timed and not outcome.deployment:
            outcome.deployment = deployment.measure(prepare(self._scoring(run)), folder.model)
        if self.benchmarks not in (None, stored_key(outcome.result)):
            benchmark_trial(folder, outcome, run, self.benchmarks)
        assess_trial(folder.path, outcome, self.lengths)
        keep_errors(folder.path, setup)
        if self.lengths:  # scoring at each length read the data again
            self._refuse_other_inputs(RunRecord.of(prepare(run)), outcome)
        return outcome

    def _paced(self) -> Outcome:
        from tzoo.training.pace import tokens_per_second  # only now, since Lightning takes seconds

        outcome = self.outcome
        choices = Choices(*(outcome.result["choices"][key] for key in Choices._fields))
        pace = tokens_per_second(prepare(read_run(self.config)), choices)
        return replace(outcome, pace=pace, queued=0)

    def _refuse_other_inputs(self, now: RunRecord, scored: Outcome | None = None) -> None:
        if changes := identity.changed_inputs(self.inputs, now, self.follows_a_stage):
            if scored:
                replace(scored, lengths={}, assessed=[]).write(Path(self.folder))
            raise TzooError(
                f"since the comparison began, {'; '.join(changes)}. Run the command again: it "
                "uses only trials of the inputs as they are then."
            )

    def _samples(self, run: Run) -> list[dict[str, str]]:
        try:
            return draw_samples(prepare(self._scoring(run)), self.prompts or [])
        except TzooError as error:  # such as a prompt that is too long: the score still stands
            print(error, file=sys.stderr)
            return [{"input": "", "output": f"No samples: {error}", "expected": "", "image": ""}]

    def _scoring(self, run: Run) -> Run:
        """The run that reads the trained model and trains no further."""
        return read_run(run.dump() | {"model": {"from": self.folder}, "train": {"steps": 0}})
