"""Turns running out of memory during an analysis into one message."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tzoo.core.errors import TzooError, is_out_of_memory
from tzoo.training.memory import capped


@contextmanager
def within_memory(what: str, advice: str) -> Iterator[None]:
    try:
        with capped(torch.device("cpu")):
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise TzooError(f"{what}: it needs more memory than is free. {advice}") from None
