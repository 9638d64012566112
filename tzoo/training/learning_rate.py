"""The learning rate of a run that names none. docs/figures.md has the measurements behind it."""

import math

from tzoo.models.base import Family, Model

_HIGHEST = 1e-3
# The widest new model that bears the highest rate, and the power by which it falls beyond.
_FROM_SCRATCH = {"pre": (320, 1), "post": (256, 2)}
_FINE_TUNING = 0.12  # over the width and the root of the depth
_FINE_TUNING_AT_ANY_SIZE = 2.3e-4  # that rule at muP's base sizes
# T5 and GPT-2 start with larger weights than BERT, so that the same step changes them less.
# Pythia and DINOv2 are damaged by steps that suit other checkpoints of their size.
_BY_ARCHITECTURE = {"t5": 5, "gpt2": 1.5, "gpt_neox": 0.2, "dinov2": 0.05}
_SHORT_RUN = 100  # steps
_MOST_HASTE = 4


def from_scratch_rate(options: Family) -> float:
    """AdamW's rate for a new model. Wide ones bear less, and so do those that normalize last."""
    if options.parametrization.transfers_rates:
        return _HIGHEST
    rules = ((*_FROM_SCRATCH[stack.norm_position], stack.dim) for stack in options.stacks)
    return _rounded(_HIGHEST * min((widest / dim) ** power for widest, power, dim in rules))


def fine_tuning_rate(
    model: Model, origin: str | None, new_classes: int, steps: int | None
) -> float | None:
    """AdamW's rate for a trained model, or None where the optimizer's usual one suits.

    `model` is on the meta device, with the run's frozen parameters already frozen.
    """
    matrices = (
        parameter
        for block in model.blocks()
        for name, parameter in block.named_parameters()
        if parameter.ndim > 1 and ".lora." not in name
    )
    if not any(matrix.requires_grad for matrix in matrices):
        return None  # all that learns is new or small: a head, biases, LoRA's updates
    if model.options.parametrization.transfers_rates:
        return _FINE_TUNING_AT_ANY_SIZE
    stack = model.options.stacks[0]
    rate = _FINE_TUNING / (stack.dim * math.sqrt(stack.depth))
    rate *= _BY_ARCHITECTURE.get(origin or "", 1)
    # A new output layer with many classes has far to go, and a short run gives it little time.
    haste = math.sqrt(new_classes / 2 * min(1, _SHORT_RUN / (steps or math.inf)))
    return _rounded(rate * min(max(haste, 1), _MOST_HASTE))


def _rounded(rate: float) -> float:
    return float(f"{min(rate, _HIGHEST):.1e}")
