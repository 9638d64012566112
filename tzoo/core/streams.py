"""Writing where nobody may be reading any more, without ending the work."""

import errno
import os
from collections.abc import Callable
from typing import Any, TextIO


class SafeStream:
    """A stream that drops what cannot be written, as after `| head` or a lost terminal.

    One that holds `results` still raises any other failure, such as a full disk, once.
    """

    def __init__(self, stream: TextIO, results: bool = False) -> None:
        self._stream, self._results = stream, results

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            lost = error.errno in (errno.EPIPE, errno.ECONNRESET) or (
                error.errno == errno.EIO and not self._results  # from a terminal, not a disk
            )
            if lost or self._results:
                # This also protects native code, later child processes and the flush at exit.
                with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._results and not lost:
                raise
