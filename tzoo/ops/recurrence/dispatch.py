"""Picks the way to compute a recurrence. All give the same result."""

import torch
from torch import Tensor

from tzoo.ops.exporting import is_exporting
from tzoo.ops.recurrence import fla
from tzoo.ops.recurrence.chunked import chunked
from tzoo.ops.recurrence.definition import Recurrence, step, stepwise


def recur(inputs: Recurrence, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The outputs, shaped as the values, and the last state: (batch, heads, key, value width)."""
    state = inputs.empty_state() if state is None else state
    if is_exporting():
        return stepwise(inputs, state)
    with torch.autocast("cpu" if state.is_meta else state.device.type, enabled=False):
        if inputs.v.shape[1] == 1:
            return step(inputs, state)
        return (fla.scan if fla.takes(inputs) else chunked)(inputs, state)
