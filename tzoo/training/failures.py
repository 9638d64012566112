"""The ways that a run ends early, each as one clear message."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tzoo.core.errors import TzooError, is_out_of_memory

RESUME = "The last checkpoint is intact; the same command resumes from it."


class Diverged(TzooError):
    """The loss or its gradient is not finite."""

    @classmethod
    def at(cls, step: int, loss: float, norm: float) -> "Diverged":
        return cls(
            f"step {step}: training diverged with a non-finite loss or gradient (loss {loss:.4g}, "
            f"gradient norm {norm:.4g}). Nothing from this step was saved. In a new folder, try a "
            "lower train.optimizer.lr, a longer train.schedule.warmup or train.precision=32-true."
        )

    @classmethod
    def overflowing(cls, step: int, skipped: int) -> "Diverged":
        return cls(
            f"step {step}: training diverged: the gradient overflows float16 although the loss "
            f"scale keeps falling, and {skipped} steps have been skipped. In a new folder, try "
            "train.precision=bf16-mixed or 32-true, or a lower train.optimizer.lr."
        )


class Interrupted(Exception):
    """A signal asked for a stop, and the run is saved. Its arguments are the signal and step."""


@contextmanager
def explained() -> Iterator[None]:
    """Turns the errors that a machine causes, rather than a bug, into a TzooError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        text = str(error)
        if isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error):
            raise TzooError(
                "out of memory. Raise train.accumulate, or set train.activation_checkpointing=true "
                f"or train.strategy=fsdp; none changes the gradient. {RESUME}"
            ) from None
        if isinstance(error, torch.distributed.DistError) or "gloo/transport" in text:
            raise TzooError(
                f"lost contact with another rank, which may have been killed. {RESUME}\n"
                + text.splitlines()[0]
            ) from None
        raise


@contextmanager
def noting_signals(noted: list[int]) -> Iterator[None]:
    """Appends to `noted` the signals that ask for a stop. A second Ctrl-C stops at once."""

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in noted:
            raise KeyboardInterrupt
        noted.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    # A closed terminal, unless the process was told to outlive it, as by nohup.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    if hasattr(signal, "SIGUSR2"):  # how submitit has Slurm announce the end of a job's time
        numbers.append(signal.SIGUSR2)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
