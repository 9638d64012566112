"""The option that makes some classes count for more in the training loss."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, NonNegativeFloat
from torch import Tensor

from tzoo.core.errors import TzooError, suggest
from tzoo.data.base import IGNORED, Split
from tzoo.data.class_names import distinct
from tzoo.data.label_column import rejoined
from tzoo.data.labels import MultiHot
from tzoo.data.table_writing import chunks
from tzoo.models.base import Model
from tzoo.ops.host import upload

ClassWeights = Annotated[
    Literal["balanced"] | dict[str, NonNegativeFloat] | None,
    BeforeValidator(lambda given: rejoined(given) if isinstance(given, Mapping) else given),
]


def class_counts(split: Split, classes: int) -> np.ndarray:
    """How many of the split's examples, or of its words, have each class."""
    labels: Any = getattr(split, "labels", None)
    if isinstance(labels, MultiHot):
        return labels.counts()
    if isinstance(labels, np.ndarray):
        return np.bincount(labels[labels != IGNORED], minlength=classes)
    counts = torch.zeros(classes, dtype=torch.long)
    for rows in map(np.array, chunks(range(len(split)), 256)):
        if (labels := split.batch(rows, rows)["labels"]).is_floating_point():
            counts += labels.sum(0).long()
        else:
            counts += labels[labels != IGNORED].bincount(minlength=classes)
    return counts.numpy()


def named_weights(weights: Mapping[str, float], labels: Sequence[str] | None) -> Tensor:
    """A weight for each class; 1 for those that are not named."""
    names = distinct(labels or ())
    for name in (name for name in weights if name not in names):
        raise TzooError(f"task.class_weights: no label '{name}'. {suggest(name, names[:50])}")
    if not (found := torch.tensor([weights.get(it, 1) for it in names], dtype=torch.float64)).any():
        raise TzooError("task.class_weights: every weight is 0, so nothing is learnt. Raise one.")
    return found


def weights_beside(logits: Tensor, model: Model) -> Tensor | None:
    """The model's class weights, on the device and in the type of `logits`."""
    weights = model.class_weights
    return None if weights is None else upload(weights.to(logits.dtype), logits.device)
