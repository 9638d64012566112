import io
import os
import pty
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

from tzoo.comparison import progress as module
from tzoo.comparison.progress import Progress
from tzoo.comparison.trials import Outcome


@dataclass
class Job:
    """Leaves in its folder what a trial would."""

    title: str
    folder: str
    log: str
    steps: int | None = 100
    config: dict = field(default_factory=lambda: {"model": {}, "train": {}})
    outcome: Outcome = field(default_factory=Outcome)
    timed: bool = False
    done: bool = False

    def start(self):
        Path(self.folder).mkdir(exist_ok=True)
        with Path(self.log).open("a") as log:
            print("started", file=log)

    def reach(self, step):
        rows = "".join(f"{n},{10 * n},{n / 2}\n" for n in range(1, step + 1))
        Path(self.folder, "metrics.csv").write_text(f"step,tokens,seconds\n{rows}99")

    def finish(self, progress):
        self.outcome = Outcome("finished", result={"metrics": {"val/loss": 1.25}})
        progress.ended(self)


@pytest.fixture
def job(tmp_path):
    def make(name, seed, **fields):
        folder = str(tmp_path / f"{name}-seed{seed}")
        return Job(f"{name}, seed {seed}", folder, f"{folder}.log", **fields)

    return make


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)
    return clock


def test_the_time_left_follows_each_variants_own_pace(job, clock, capsys):
    jobs = [job(name, seed) for seed in range(3) for name in ("quick", "slow")]
    quick, slow, second = jobs[:3]
    progress = Progress("val/loss")
    progress.expect(jobs)
    quick.start(), slow.start()
    head, *running = progress.status()
    assert head == "0 of 6 trials done in 0 s"
    assert running == ["quick, seed 0: starting", "slow, seed 0: starting"]
    for clock.now in (60, 300):  # 10 and 50 minutes for the whole
        quick.reach(clock.now // 6), slow.reach(clock.now // 30)
        head, *running = progress.status()
    assert running == ["quick, seed 0: 50%", "slow, seed 0: 10%"]
    # One place runs quick, quick, slow until minute 70; the other slow, quick, slow until 110.
    assert head == "0 of 6 trials done in 5 min, about 1 h 45 min left"
    clock.now = 600
    quick.finish(progress), second.start(), slow.reach(20)
    assert progress.status()[0] == "1 of 6 trials done in 10 min, about 1 h 40 min left"
    assert capsys.readouterr().err == "[1/6] quick, seed 0: val/loss 1.25\n"


def test_an_open_number_of_trials_gives_a_range(job, clock, capsys):
    progress, (first, second) = Progress("val/loss"), (job("a", seed) for seed in range(2))
    progress.expect([first, second, job("a", 2, done=True)], later=1, possible=6)
    first.start(), progress.status()
    clock.now = 120
    first.finish(progress)
    assert progress.status() == [
        "1 of 3 (up to 9) trials done in 2 min, about 4 min to 16 min left"
    ]
    assert capsys.readouterr().err.startswith("[1/3+] ")


@pytest.mark.parametrize(("train", "shown"), [({"tokens": 1000}, "30%"), ({"seconds": 20}, "75%")])
def test_a_budget_of_tokens_or_seconds_has_its_share_too(job, train, shown):
    progress, only = Progress("val/loss"), job("a", 0, config={"model": {}, "train": train})
    progress.expect([only])
    only.start(), only.reach(30)
    assert progress.status()[1] == f"a, seed 0: {shown}"


def test_the_files_of_an_interrupted_trial_do_not_make_it_run(job):
    progress, only = Progress("val/loss"), job("a", 0)
    only.start(), only.reach(40)
    progress.expect([only])
    assert progress.status()[1:] == []
    only.start()
    assert progress.status()[1:] == ["a, seed 0: 40%"]


def test_the_stages_after_a_failure_are_no_longer_awaited(job, capsys):
    chain = [job("first", 0, outcome=Outcome("failed", "no\nmemory"))]
    for name in ("second", "third"):
        chain.append(job(name, 0, config={"model": {"from": chain[-1].folder}, "train": {}}))
    progress = Progress("val/loss")
    progress.expect([*chain, job("other", 0)])
    progress.ended(chain[0])
    assert capsys.readouterr().err == "[1/2] first, seed 0: failed: no memory\n"


@pytest.mark.parametrize("terminal", [False, True])
def test_running_trials_are_shown_in_a_file_and_on_a_terminal(job, monkeypatch, terminal):
    seen = threading.Event()

    class Stream(io.StringIO):
        def isatty(self):
            return terminal

        def write(self, text):
            if "[b]:smile:, seed 0: 25%" in text:
                seen.set()
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(module, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(module, "SECONDS_BETWEEN_LINES", (0, 0))
    monkeypatch.setenv("TERM", "xterm")
    threads = threading.active_count()
    with Progress("val/loss") as progress:
        progress.expect([only := job("[b]:smile:", 0)])
        only.start(), only.reach(25)
        assert seen.wait(20)
    assert ("\x1b" in stream.getvalue()) == terminal
    assert threading.active_count() == threads


def test_without_a_metric_nothing_is_shown(job, capsys):
    with Progress(None) as progress:
        progress.say("Comparing")
        progress.expect([only := job("a", 0)])
        only.finish(progress)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("make", [os.pipe, pty.openpty])
def test_a_closed_pipe_or_terminal_stops_nothing(make, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    script = """
from tzoo.comparison.progress import Progress
with Progress("val/loss") as progress:
    progress.say("one"), progress.say("two")
print("went on")
"""
    reading, writing = make()
    os.close(reading)
    command = [sys.executable, "-c", script]
    ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=writing, text=True, check=False)
    os.close(writing)
    assert (ran.returncode, ran.stdout) == (0, "went on\n")
