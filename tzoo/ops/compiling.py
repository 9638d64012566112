"""Compiles functions where that is possible, and says once why where it is not."""

import logging
import os
import platform
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch._functorch.config

T = TypeVar("T")

_MOST_VARIANTS = 256  # of one function; past its limit torch silently stops compiling


class Compiler:
    """Runs functions compiled. With `fallback` it runs them as they are once compiling fails."""

    def __init__(self, what: str, fallback: bool) -> None:
        self.what, self.fallback, self.failed = what, fallback, False

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        if not self.failed:
            # torch would compile the backward pass at its first run, too late to fall back.
            early = _setting(
                torch._functorch.config, "force_non_lazy_backward_lowering", self.fallback
            )
            try:
                with early:
                    return compiled(function)(*arguments)
            except Exception as error:
                if not (self.fallback and is_compiler_error(error)):
                    raise
                self.failed = True
                notice(self.what, cause(error))
        return function(*arguments)


@cache
def compiled(function: Callable[..., T], fullgraph: bool = False) -> Callable[..., T]:
    """All callers share the result, so that all layers of a kind are compiled once."""
    optimized = torch.compile(function, fullgraph=fullgraph)

    def call(*arguments: Any) -> T:
        config = torch._dynamo.config
        # Under DDP torch would cut a layer's graph after each bucket of gradients. Layers are
        # compiled apart, so their gradients already travel while others are computed.
        with (
            _setting(config, "recompile_limit", _MOST_VARIANTS),
            _setting(config, "optimize_ddp", False),
        ):
            return optimized(*arguments)

    return call


@contextmanager
def _setting(config: Any, name: str, value: object) -> Iterator[None]:
    """torch's `config.patch` leaks if it is made for each call, and fails if threads share it."""
    before = getattr(config, name)
    setattr(config, name, value)
    try:
        yield
    finally:
        setattr(config, name, before)


def eagerly(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function outside of any compiled graph, which is cut in two for it."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_call)(function, *arguments)
    return function(*arguments)


def missing_tool(device: torch.device) -> str | None:
    """What this machine lacks to compile for `device`, if anything."""
    if device.type == "cuda":
        if not find_spec("triton"):
            return "Triton is not installed"
        if not any(
            map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])
        ):
            return "no C compiler was found"
    elif not shutil.which(os.getenv("CXX", "clang++" if platform.system() == "Darwin" else "g++")):
        return "no C++ compiler was found"
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    if not any(Path(folder, "Python.h").exists() for folder in folders if folder):
        return "Python.h, from Python's development package, was not found"
    return None


@cache
def notice(what: str, reason: str) -> None:
    """Tells the user, once, that something runs more slowly than it could."""
    text = "%s could not be compiled, so a slower way is used: %s."
    logging.getLogger("tzoo").warning(text, what, reason)


def is_compiler_error(error: Exception) -> bool:
    kinds = torch._dynamo.exc
    return isinstance(error, kinds.TorchDynamoException | kinds.FailOnRecompileLimitHit)


def cause(error: Exception) -> str:
    """The first line of what the compiler complained of."""
    error = getattr(error, "inner_exception", error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}"


def _call(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)
