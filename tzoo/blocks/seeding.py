"""Random numbers by name, so that a part's first values do not depend on the other parts."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch


class _Scope(NamedTuple):
    path: str
    opened: Counter[str]


_scope: ContextVar[_Scope | None] = ContextVar("seed_scope", default=None)


@contextmanager
def seeded(name: str) -> Iterator[None]:
    """Inside, torch draws numbers that depend only on the names of the open scopes and one seed.

    The outermost scope takes that seed from torch's generator, so `torch.manual_seed` decides it.
    """
    device = torch.get_default_device()
    if device.type == "meta":
        yield
        return
    parent = _scope.get() or _Scope(str(int(torch.randint(2**62, (), device="cpu"))), Counter())
    parent.opened[name] += 1  # a name that is used twice must not repeat its numbers
    path = f"{parent.path}/{name}#{parent.opened[name]}"
    seed = int.from_bytes(hashlib.sha256(path.encode()).digest()[:7], "little")
    token = _scope.set(_Scope(path, Counter()))
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index or 0].manual_seed(seed)
            yield
    finally:
        _scope.reset(token)
