"""Writing progress where nobody may be reading any more, without ending the work."""

import errno
import os
from collections.abc import Callable
from typing import Any, TextIO


class Lenient:
    """A stream that drops what cannot be written, as after `| head` or a lost terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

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
            if error.errno in (errno.EPIPE, errno.EIO):
                # The reader is gone for good, and Python's own flush at exit would fail too.
                with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self._stream.fileno())
