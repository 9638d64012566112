"""The coordinate check of muP (Yang et al., 2022): no activation grows with width or depth."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tzoo.analysis.conformance.samples import Inapplicable, Unavailable, Violation, unpadded
from tzoo.analysis.conformance.subjects import Subject, in_training
from tzoo.blocks.layers.base import Layer
from tzoo.blocks.parametrization import MuP
from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.models.base import Model
from tzoo.training.optimizers import AdamW

FACTOR = 8  # between the small and the large model, in width and in depth
# A wrong rule makes values grow by that factor, or by its root of 2.8.
GROWTH = 2.2
STEPS = 2
LENGTH = 12
_NEGLIGIBLE = 1e-7
_ADVICE = {
    "dim": "Leave first values to `init` or scale them by fan-in, and average over channels "
    "rather than summing",
    "depth": "Pass each update through the layer's `drop`, which scales it",
}


def coordinates(subject: Subject, length: int) -> None:
    """Under muP, activations and their changes in training keep their size in a larger model."""
    document = subject.sized(LENGTH)
    if "parametrization" not in document:
        # The base is the small model, so that attention is neither flat nor saturated.
        bases = {"base_dim": subject.options.dim, "base_head_dim": subject.options.head_width}
        document["parametrization"] = {"type": MuP.entry().name, **bases}
    if not choose("model", document).parametrization.transfers_rates:
        raise Inapplicable
    small = _sizes(subject, document)
    for key, advice in _ADVICE.items():
        size = getattr(subject.options, key)
        large = _sizes(subject, document | {key: FACTOR * size})
        for what in small:
            # Each branch of a deep model is a different draw; only their sum must keep its size.
            compared = key == "dim" or what[1] == "the residual stream"
            if compared and large[what] > GROWTH * max(small[what], _NEGLIGIBLE):
                raise Violation(
                    f"Under muP, {' '.join(what)} grows from {small[what]:.2g} at {key} {size} to "
                    f"{large[what]:.2g} at {FACTOR * size}, so a tuned rate will not transfer. "
                    f"{advice}. If you do not use muP, skip this property."
                )


def _sizes(subject: Subject, document: dict[str, Any]) -> dict[tuple[str, str], float]:
    """The root mean square of each activation at the start, and of its change after some steps."""
    torch.manual_seed(0)
    try:
        model = in_training(choose("model", document).build())
    except TzooError as error:
        raise Unavailable(f"the model cannot be made larger: {error}") from None
    sample, seen = subject.sample(unpadded(LENGTH, rows=2)), _watch(model)
    optimizer = AdamW(lr=1e-3, weight_decay=0).build(model)
    history = []
    for step in range(STEPS + 1):
        seen.clear()
        if step < STEPS:
            output, _ = sample.differentiate(model)
            optimizer.step()
        else:
            with torch.no_grad():
                output = sample.run(model)
        history.append({**seen, "the output": [output]})
    first, last = (
        {key: torch.cat([it.flatten() for it in values]) for key, values in at.items()}
        for at in (history[0], history[-1])
    )
    changes = {key: last[key] - first[key] for key in first if last[key].shape == first[key].shape}
    measured = {"the first size of": first, "the change of": changes}
    return {
        (kind, key): float(values.square().mean().sqrt())
        for kind, found in measured.items()
        for key, values in found.items()
    }


def _watch(model: Model) -> dict[str, list[Tensor]]:
    """Collects what each kind of branch gives, and what the last layer does."""
    seen: dict[str, list[Tensor]] = {}

    def note(name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
        seen.setdefault(name, []).append(output.detach().clone())

    layers: list[Layer] = list(model.blocks())
    for layer in layers:
        for name in layer.branch_names:
            getattr(layer, name).register_forward_hook(partial(note, f"the {name}'s output"))
    layers[-1].register_forward_hook(partial(note, "the residual stream"))
    return seen
