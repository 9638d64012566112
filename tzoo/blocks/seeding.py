"""Random numbers by name, so that a part's first values do not depend on the other parts."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_scope: ContextVar[str | None] = ContextVar("seed_scope", default=None)


@contextmanager
def seeded(name: str) -> Iterator[None]:
    """Inside, torch draws numbers that depend only on the names of the open scopes and one seed.

    The outermost scope takes that seed from torch's generator, so `torch.manual_seed` decides it.
    """
    device = torch.get_default_device()
    if device.type == "meta":
        yield
        return
    scope = f"{_scope.get() or int(torch.randint(2**62, (), device='cpu'))}/{name}"
    seed = int.from_bytes(hashlib.sha256(scope.encode()).digest()[:7], "little")
    token = _scope.set(scope)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index or 0].manual_seed(seed)
            yield
    finally:
        _scope.reset(token)
