"""Restores the caller's global state, and sets up the processes that tzoo itself starts."""

import os
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from tzoo.core.streams import SafeStream


@contextmanager
def preserved() -> Iterator[None]:
    """Puts back the environment, the warning settings and every global random state.

    Importing Lightning, torch's compiler or SciPy changes these, so open it before the imports.
    It also works as a decorator: `@preserved()`.
    """
    with ExitStack() as restore:
        restore.callback(_set_environment, dict(os.environ))
        restore.enter_context(warnings.catch_warnings())
        restore.callback(setattr, warnings, "formatwarning", warnings.formatwarning)
        restore.callback(random.setstate, random.getstate())
        # A library that is not imported yet has no state to keep, and importing it takes seconds.
        if numpy := sys.modules.get("numpy"):
            restore.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            restore.enter_context(torch.random.fork_rng(gpus))
            restore.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        yield


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables while it is open."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update({name: it for name, it in variables.items() if os.environ.get(name) != it})


def survive_closed_pipes() -> None:
    """From now on, output that nobody reads is dropped. Only for processes of tzoo's own."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__") and stream and not stream.isatty():
            setattr(sys, name, SafeStream(stream, results=True))
