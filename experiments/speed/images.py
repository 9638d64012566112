"""How many cached images one worker hands to the trainer."""

import time
from collections.abc import Iterator
from itertools import islice

from figures import Figure, Settings
from workload import Workload

from tzoo.training.config import read_run
from tzoo.training.loaders import StepDataset, TrainingLoader
from tzoo.training.setup import prepare

_BATCHES = 20


def images(settings: Settings) -> Iterator[Figure]:
    """Images of 224 pixels a second from one worker, in batches of 128."""
    work = settings.sized(Workload("vit", length=224, batch=128))
    setup = prepare(read_run(work.run(settings.scratch), {"data.augment": True}))
    batches = iter(TrainingLoader(StepDataset(setup, 0, 1, 1), lambda: 0, workers=1, pinned=False))
    place = next(batches).batch["pixel_values"].clone()
    rates = []
    for _ in range(settings.turns or 5):
        began = time.perf_counter()
        for micro_batch in islice(batches, _BATCHES):
            place.copy_(micro_batch.batch["pixel_values"])  # as into pinned memory, before a GPU
        rates.append(_BATCHES * work.batch / (time.perf_counter() - began))
    yield Figure(f"images of {work.length} px from one worker", "", rates, 3000, unit="/s")
