"""Errors that a user can mend."""

import errno
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class TzooError(Exception):
    """Says where, what and how to mend it. The command line prints it and exits with 2."""


class CutOff(UserWarning):
    """The length limit came before these constrained `results` were finished."""

    def __init__(self, results: Iterable[int]) -> None:
        self.results = sorted(results)
        super().__init__(self.results)

    def __str__(self) -> str:
        listed = ", ".join(map(str, self.results[:20])) + ", ..." * (len(self.results) > 20)
        return (
            f"the length limit cut off result {listed} (counted from 0), which may not match. "
            "Raise max_new_tokens, or bound the lengths that the constraint allows."
        )

    def warn(self, stacklevel: int = 1) -> None:
        """Warns every time. `warnings.warn` would keep a repeat from the same line silent."""
        frame = sys._getframe(1)
        for _ in range(stacklevel - 1):
            frame = frame.f_back or frame
        module = frame.f_globals.get("__name__", "<string>")
        warnings.warn_explicit(self, CutOff, frame.f_code.co_filename, frame.f_lineno, module)


class OptionError(ValueError):
    """Raised in a validator to blame one option, by its dotted key below the validated mapping."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


_OS_FIXES = {
    errno.EACCES: " Check the permissions of it and of the folders above it.",
    errno.ENOSPC: " Free some disk space.",
    errno.EDQUOT: " Free some disk space.",
    errno.EROFS: " Choose a place that can be written.",
    errno.EMFILE: " Raise the limit with `ulimit -n`.",
}


@contextmanager
def reporting_os_errors() -> Iterator[None]:
    """Turns an OSError into a TzooError. It also works as a decorator."""
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        cause = str(error.strerror or error).rstrip(".")
        raise TzooError(f"{place}{cause}.{_OS_FIXES.get(error.errno or 0, '')}") from error


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports a failed allocation as a RuntimeError, which only its text tells apart."""
    signs = ("can't allocate memory", "std::bad_alloc", "out of memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence naming the closest known word, or all of them."""
    names = sorted(known)
    if close := get_close_matches(str(word).lower(), names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
