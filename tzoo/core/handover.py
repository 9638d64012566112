"""Passes a process's added registries and classes on to the workers that it starts.

The packed text is a pickle. Send it only to tzoo's own workers, and never store it in a model, run
or comparison.
"""

import base64
import io
import pickle
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from tzoo.core import registry
from tzoo.core.errors import TzooError
from tzoo.core.sources import digests_of


def pack() -> str:
    """ASCII text for `unpack`."""
    paths = [str(Path(entry).absolute()) for entry in sys.path]
    entries = tuple(map(_portable, registry.added.entries))
    additions = registry.Additions(registry.user_files(), entries)
    return base64.b64encode(pickle.dumps((paths, additions))).decode()


def unpack(text: str, load: bool = False) -> None:
    """Gives this worker the names that the packing process had.

    With `load` their classes are imported at once, as a pickle that holds such parts needs.
    """
    paths, additions = pickle.loads(base64.b64decode(text))
    sys.path += [path for path in paths if path not in sys.path]
    registry.use(additions)
    for kind in registry.kinds() if load else ():
        for entry in registry.entries(kind).values():
            if entry.target and not entry.built_in:
                with suppress(TzooError):  # it is raised again if the entry is used
                    entry.load()


def pickled(value: Any) -> bytes:
    """With the classes and functions of a script or a notebook, which no worker can import."""
    import cloudpickle
    from pydantic import BaseModel

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            # Up to 2.14.0, pydantic cannot unpickle a class whose validator is not built yet.
            if isinstance(obj, type) and BaseModel in obj.__mro__[1:]:
                obj.model_rebuild(raise_errors=False)  # type: ignore[attr-defined]
            return super().reducer_override(obj)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _portable(entry: registry.Entry) -> registry.Entry:
    """Each target is pickled apart, so that a faulty one stops only the runs that use it."""
    if not entry.fetch or entry.digests is not None:
        return entry
    target = entry.fetch()
    try:
        fetch = partial(_unpickled, pickled(target), entry.place)
    except Exception as error:  # a user's class may refer to anything
        fetch = partial(_refuse, entry.place, error=f"{type(error).__name__}: {error}")
    return replace(entry, fetch=fetch, digests=digests_of(target)[1])


@cache
def _unpickled(content: bytes, place: str) -> Any:
    try:
        return pickle.loads(content)
    except Exception as error:
        _refuse(place, f"{type(error).__name__}: {error}")


def _refuse(place: str, error: str) -> None:
    raise TzooError(
        f"{place}: cannot be copied to a worker process ({error}). Open files and connections "
        "in its constructor, or move the class into a module that can be imported."
    )
