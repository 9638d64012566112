"""Loss, throughput and time left: a bar on a terminal, and occasional lines in a log file."""

import sys
import time
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Display

from tzoo.core.streams import SafeStream
from tzoo.training.budget import Progress
from tzoo.training.setup import Setup


class ProgressBar:
    def __init__(self, setup: Setup, start: int) -> None:
        self.setup = setup
        stream: Any = SafeStream(sys.stderr)
        self.console = Console(file=stream, highlight=False, markup=False)
        self.live = self.console.is_terminal or self.console.is_jupyter
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        self.display = Display(*columns, console=self.console, auto_refresh=False, transient=True)
        self.task = self.display.add_task("starting", total=None)
        self.shown = time.monotonic()
        self.began: tuple[int, float] | None = None
        if start:
            self.console.print(f"Resuming from step {start:,}.")

    def __enter__(self) -> "ProgressBar":
        if self.live:
            self.display.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.display.stop()

    def update(self, progress: Progress, row: dict[str, float]) -> None:
        now = time.monotonic()
        self.began = self.began or (progress.step, now)
        scores = [f"{name} {value:.4g}" for name, value in row.items() if name.startswith("val/")]
        if not scores and now - self.shown < (0.2 if self.live else 30):
            return
        self.shown = now
        steps = max(progress.step, round(progress.expected_steps(self.setup)))
        # By the wall clock, so that the time left includes validation and saving.
        pace = (now - self.began[1]) / max(1, progress.step - self.began[0])
        line = (
            f"step {progress.step:,}/{steps:,}  loss {row['train/loss']:.4f}  "
            f"{progress.tokens_per_second:,.0f} tokens/s  "
            f"{timedelta(seconds=round(pace * (steps - progress.step)))} left"
        )
        if scores or not self.live:
            self.console.print("  ".join([line, *scores[:2]]), soft_wrap=True)
        if self.live:
            self.display.update(
                self.task, description=line, completed=progress.step, total=steps, refresh=True
            )
