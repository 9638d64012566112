"""Shows a comparison's running trials and its time left, on a terminal or in a log file.

It learns what runs from the trials' own files, so it works alike under every launcher.
"""

import heapq
import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Self, TextIO, cast

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tzoo.comparison.report.formats import one_line
from tzoo.core.streams import SafeStream

if TYPE_CHECKING:
    from tzoo.comparison.job import Job

POLL_SECONDS = 0.5
# A log file gets a status line after each tenth of the time so far, within these bounds.
SECONDS_BETWEEN_LINES = 15, 300
MOST_SHOWN = 8
TAIL_BYTES = 4096


@dataclass
class _Watched:
    """A job that has not ended."""

    job: "Job"
    log_bytes: int
    """The size of its log when it was queued. The log grows once the job starts."""
    started: float | None = None
    share: float = 0
    """How much of its training is done."""
    first: tuple[float, float] | None = None
    """The time and the share when it was first seen to advance."""
    resumed_at: float = 0

    @property
    def kind(self) -> tuple[str, bool]:
        """Jobs of one kind differ only in their seed, and so take about equally long."""
        return Path(self.job.folder).name.rpartition("-seed")[0], self.job.timed

    def look(self, now: float) -> None:
        if self.started is None and _size(self.job.log) != self.log_bytes:
            self.started = now
        if self.started is not None:
            self.share = _share_done(self.job)
            if not self.first and self.share > self.resumed_at:
                self.first = now, self.share

    def training_left(self, now: float) -> float | None:
        """The seconds left at the pace so far, which excludes start-up and includes validation."""
        if not self.first or self.share <= self.first[1]:
            return None
        return (1 - self.share) * (now - self.first[0]) / (self.share - self.first[1])


class Progress:
    """Prints each trial's `metric` as it ends. With None for a metric it prints nothing."""

    def __init__(self, metric: str | None) -> None:
        self.metric = metric
        stream = cast(TextIO, SafeStream(sys.stderr))
        self._console = Console(
            file=stream, quiet=not metric, highlight=False, markup=False, force_jupyter=False
        )
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._due: dict[str, _Watched] = {}
        self._seconds: dict[tuple[str, bool], list[float]] = {}
        self._ended = self._later = self._possible = 0
        self._at_once = 1
        self._began = self._said = time.monotonic()
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if self.metric:
            if self._console.is_interactive:
                self._live.start()
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self.metric:
            self._thread.join()
            self._live.stop()

    def expect(self, jobs: "Iterable[Job]", later: int = 0, possible: int = 0) -> None:
        """The jobs now due; `later` more trials will follow, and `possible` more may."""
        due = {
            job.folder: _Watched(job, _size(job.log), resumed_at=_share_done(job))
            for job in jobs
            if self.metric and not job.done
        }
        with self._lock:
            self._due, self._later, self._possible = due, later, possible

    def ended(self, job: "Job") -> None:
        outcome = job.outcome
        with self._lock:
            watched = self._due.pop(job.folder, None)
            self._ended += 1
            # A trial that failed or resumed says nothing of how long a whole one takes.
            whole = (
                watched and outcome.status == "finished" and (job.timed or not watched.resumed_at)
            )
            if watched and whole:
                now = time.monotonic()
                took = POLL_SECONDS if watched.started is None else now - watched.started
                self._seconds.setdefault(watched.kind, []).append(took)
            if outcome.status != "finished":
                summary = f"{outcome.status}: {outcome.message}"
                self._drop_stages_after(job)
            elif self.metric in outcome.metrics:
                summary = f"{self.metric} {outcome.metrics[self.metric]:.5g}"
            else:
                summary = "finished"
            total = f"{self._total}{'+' if self._possible else ''}"
            self.say(f"[{self._ended}/{total}] {job.title}: {summary}")

    def say(self, line: str) -> None:
        with self._lock:
            self._console.print(one_line(line), soft_wrap=True, emoji=False)

    def status(self) -> list[str]:
        """The count with the time left, and then each running trial."""
        with self._lock:
            now = time.monotonic()
            for watched in self._due.values():
                watched.look(now)
            running = [it for it in self._due.values() if it.started is not None]
            self._at_once = max(self._at_once, len(running))
            more = f" (up to {self._total + self._possible})" if self._possible else ""
            head = (
                f"{self._ended} of {self._total}{more} trials done in {_clock(now - self._began)}"
            )
            lines = [f"{one_line(it.job.title)}: {_state(it.share)}" for it in running[:MOST_SHOWN]]
            if len(running) > MOST_SHOWN:
                lines.append(f"and {len(running) - MOST_SHOWN} more")
            return [head + self._time_left(now), *lines]

    @property
    def _total(self) -> int:
        return self._ended + len(self._due) + self._later

    def _drop_stages_after(self, failed: "Job") -> None:
        for job in [watched.job for watched in self._due.values()]:
            if job.config["model"].get("from") == failed.folder:
                del self._due[job.folder]
                self._drop_stages_after(job)

    def _time_left(self, now: float) -> str:
        """Estimates the time left by giving each job, in order, to the first free worker."""
        running = [(it, now - it.started) for it in self._due.values() if it.started is not None]
        seconds = {kind: fmean(values) for kind, values in self._seconds.items()}
        for watched, spent in running:
            if (left := watched.training_left(now)) is not None:
                seconds.setdefault(watched.kind, (spent + left) / (1 - watched.resumed_at))
        if not seconds:
            return ""
        usual = fmean(seconds.values())
        free = [0.0] * (self._at_once - len(running))
        for watched, spent in running:
            by_others = seconds.get(watched.kind, usual) * (1 - watched.resumed_at) - spent
            free.append(max(by_others, watched.training_left(now) or 0))
        heapq.heapify(free)
        waiting = [
            seconds.get(it.kind, usual) * (1 if it.job.timed else 1 - it.resumed_at)
            for it in self._due.values()
            if it.started is None
        ]
        for duration in [*waiting, *[usual] * self._later]:
            heapq.heapreplace(free, free[0] + duration)
        least = max(free)
        if not self._possible:
            return f", about {_clock(least)} left"
        most = least + usual * self._possible / self._at_once
        return f", about {_clock(least)} to {_clock(most)} left"

    def _watch(self) -> None:
        shortest, longest = SECONDS_BETWEEN_LINES
        pause = POLL_SECONDS
        while not self._closed.wait(pause):
            with self._lock:
                if not self._due:
                    self._live.update("", refresh=self._live.is_started)
                    continue
                before = time.monotonic()
                head, *running = self.status()
                now = time.monotonic()
                # Thousands of jobs on a cluster's shared disk take a while to look at.
                pause = max(POLL_SECONDS, 10 * (now - before))
                if self._live.is_started:
                    text = Text("\n  ".join([head, *running]), no_wrap=True, overflow="ellipsis")
                    self._live.update(text, refresh=True)
                elif now - self._said >= min(max((now - self._began) / 10, shortest), longest):
                    self._said = now
                    self.say(f"{head}. Running: {'; '.join(running) or 'none yet'}")


def _size(path: str) -> int:
    with suppress(OSError):
        return Path(path).stat().st_size
    return 0


def _share_done(job: "Job") -> float:
    """The fraction of its budget that the job has spent, from the last line of metrics.csv."""
    with (
        suppress(OSError, ValueError, IndexError),
        Path(job.folder, "metrics.csv").open("rb") as log,
    ):
        header = log.readline().decode().strip().split(",")
        log.seek(max(log.tell(), log.seek(0, os.SEEK_END) - TAIL_BYTES))
        last = dict(zip(header, log.read().split(b"\n")[-2].split(b","), strict=True))
        train = job.config["train"]
        budgets = {
            "tokens": train.get("tokens"),
            "seconds": train.get("seconds"),
            "step": job.steps,
        }
        return min(1, next((float(last[key]) / n for key, n in budgets.items() if n), 0))
    return 0


def _state(share: float) -> str:
    return "starting" if not share else "scoring" if share == 1 else f"{min(share, 0.99):.0%}"


def _clock(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"
