"""Tells a model whose outputs are independent labels from one that chooses a single class."""

from tzoo.core import registry
from tzoo.models.base import Model

THRESHOLD = 0.5


def label_threshold(model: Model) -> float | None:
    """The probability above which a multi-label model gives a label. None for any other model."""
    entry = registry.entries("task").get(model.task["type"]) if model.task else None
    if model.task and entry and entry.target and getattr(entry.load(), "form", "") == "label_sets":
        return model.task.get("threshold", THRESHOLD)
    return None
