"""What a trained model costs to use: its size on disk, and its latency."""

from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from tzoo.analysis.cost.timing import median_seconds
from tzoo.models.storage import WEIGHTS
from tzoo.ops.hardware import keeping_freed_memory
from tzoo.ops.host import upload
from tzoo.training.choices import pick_device
from tzoo.training.setup import Setup

EXAMPLES = 8


def measure(setup: Setup, folder: Path) -> dict[str, float]:
    """Measures the size of the model in `folder`, and its latency on one held-out example."""
    device, splits = pick_device(setup.run.train), setup.data.splits
    name = "test" if "test" in splits else "val"
    model, seconds = setup.build_model().to(device).eval(), []
    for row in np.unique(np.linspace(0, len(splits[name]) - 1, EXAMPLES).astype(int))[:, None]:
        batch = {key: upload(value, device) for key, value in setup.batch(name, row, row).items()}
        with keeping_freed_memory(), torch.inference_mode():
            seconds.append(median_seconds(partial(setup.run.task.loss, model, batch, []), device))
    return {"disk_bytes": (folder / WEIGHTS).stat().st_size, "latency_seconds": fmean(seconds)}
