"""What a model costs in parameters, FLOPs and memory, worked out without training it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from tzoo.analysis.cost.tracing import Work, trace, with_placeholder_weights
from tzoo.blocks.cache import Cache
from tzoo.core.errors import TzooError
from tzoo.models.base import Family, Model
from tzoo.models.metadata import SpecialIds
from tzoo.models.transfer import skeleton
from tzoo.ops.attention.plan import AttentionPlan

if TYPE_CHECKING:
    from tzoo.data.base import Batch
    from tzoo.training.setup import Setup

SAMPLED_ROWS = 8
FLOAT_BYTES = 4


@dataclass(frozen=True)
class Cost:
    """The cost of a run. FLOPs include the backward pass, and bytes are for float32."""

    parameters: int
    trained_parameters: int
    flops_per_token: float
    """Training FLOPs per real token. Every command and report uses this definition."""
    forward_flops_per_token: float
    """What the model would add to a student's cost as its teacher."""
    attention_share: float
    """The part of the FLOPs that query-key pairs take."""
    tokens_per_step: float
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    """Activations of one micro-batch (the batch over `accumulate`), without checkpointing."""
    plans: list[AttentionPlan] = field(repr=False)
    uncounted: tuple[str, ...] = ()
    """Operators whose FLOPs are not known. If there are any, the FLOPs are a lower bound."""

    def require_counted(self) -> None:
        """Raises `TzooError` unless all FLOPs were counted, as a budget of FLOPs needs."""
        if self.uncounted:
            raise TzooError(
                f"budget: the FLOPs of {', '.join(self.uncounted)} cannot be counted. Use a budget "
                "of tokens or seconds, or give the operator a formula with "
                "torch.utils.flop_counter.register_flop_formula."
            )

    @property
    def memory_bytes(self) -> int:
        return (
            self.weight_bytes + self.gradient_bytes + self.optimizer_bytes + self.activation_bytes
        )


def count_parameters(options: Family) -> int:
    return _size(skeleton(options).parameters())


def run_cost(setup: "Setup") -> Cost:
    """Counts a run's cost on a few single examples of its data, so that padding is excluded."""
    if setup.run.task.scored is not setup.run.task:
        return _with_teachers(setup)
    model, train, hollow = setup.outline, setup.run.train, with_placeholder_weights(setup.outline)
    hollow.special = SpecialIds(0, 0, 0)
    with torch.device("meta"):
        scaffold = setup.run.task.scaffold(model.options)
    hollow.scaffold = scaffold and with_placeholder_weights(scaffold)
    further = _size(scaffold.parameters()) if scaffold else 0

    examples = _examples(setup)
    doubled = {key: torch.cat([value] * 2) for key, value in examples[0].items()}
    longest = max(_longest(model, it) for it in examples)
    uncounted: set[str] = set()

    def per_token(backward: bool) -> tuple[np.ndarray, list[AttentionPlan]]:
        with torch.set_grad_enabled(backward):
            calls = (partial(setup.run.task.loss, hollow, it, []) for it in (doubled, *examples))
            twice, *works = (trace(hollow, call, longest, hurried=False) for call in calls)
        uncounted.update(*(work.uncounted for work in works))
        # Work that does not double with the batch, such as merging LoRA, is done once a step.
        fixed = (2 * works[0].amounts - twice.amounts) * [1, 0, 1]
        total = np.sum([work.amounts - fixed for work in works], axis=0)
        return total / sum(map(setup.count_tokens, examples)), works[-1].plans

    (products, attention, saved), plans = per_token(backward=True)
    per_step = setup.tokens_per_step if "train" in setup.data.splits else 0
    trained = further + _size(p for p in model.parameters() if p.requires_grad)
    return Cost(
        parameters=count_parameters(setup.options),
        trained_parameters=trained,
        flops_per_token=float(products + attention),
        forward_flops_per_token=float(per_token(backward=False)[0][:2].sum()),
        attention_share=float(attention / (products + attention)),
        tokens_per_step=per_step,
        weight_bytes=FLOAT_BYTES * (further + _size(model.parameters())),
        gradient_bytes=FLOAT_BYTES * trained,
        optimizer_bytes=FLOAT_BYTES * train.optimizer.state_size(model),
        activation_bytes=int(saved * per_step / train.accumulate),
        plans=plans,
        uncounted=tuple(sorted(uncounted)),
    )


def _with_teachers(setup: "Setup") -> Cost:
    """The student's cost, and for each token that it trains on a forward pass of each teacher."""
    from tzoo.hub import sources

    run = setup.run.model_copy(update={"task": setup.run.task.scored})
    own = run_cost(replace(setup, run=run))
    train = run.train.changed({"freeze": None, "lora": None})
    whole, flops = run.model_copy(update={"train": train}), own.flops_per_token
    for teacher in setup.run.task.teachers:
        # Give the teacher the task's head. It may have none if only its hidden states are used.
        head = {"head": run.task.head, "num_classes": setup.options.num_classes}
        options = sources.options_of(teacher).changed(head | {"quantization": None})
        taught = run_cost(replace(setup, run=whole, options=options))
        flops += taught.forward_flops_per_token
        own = replace(own, uncounted=tuple(sorted({*own.uncounted, *taught.uncounted})))
    share = own.attention_share * own.flops_per_token / flops
    return replace(own, flops_per_token=flops, attention_share=share)


def call_cost(model: Model, **inputs: Any) -> Work:
    """The cost of `model(**inputs)`. The model may be on the meta device, the inputs on the CPU."""
    hollow = with_placeholder_weights(model)
    return trace(hollow, lambda: hollow(**inputs), _longest(model, inputs), hurried=True)


@torch.no_grad()
def state_bytes(model: Model, length: int) -> int:
    """What a decoder must remember of a text of `length` tokens, to continue it, in float32."""
    hollow, cache = with_placeholder_weights(model), Cache()
    ids = torch.zeros(1, 1, dtype=torch.long)
    repeats = trace(hollow, lambda: hollow(ids, cache=cache), 1, hurried=False).repeats
    numbers = [(layer, it.numel()) for (layer, _), held in cache.states.items() for it in held]
    for history in cache.histories.values():
        tokens = length if history.reach is None else min(length, history.reach)
        buffers: dict[Any, Tensor] = history.buffers
        numbers += [(key[0], it[:, :, 0].numel() * tokens) for key, it in buffers.items()]
    return FLOAT_BYTES * sum(count * (1 + repeats[layer]) for layer, count in numbers)


def _examples(setup: "Setup") -> "list[Batch]":
    """Batches of one row, spread evenly from the shortest to the longest."""
    name, split = next(iter(setup.data.splits.items()))
    order = np.arange(len(split)) if split.lengths is None else split.lengths.argsort(kind="stable")
    rows = order[((np.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * len(order)).astype(int)]
    batches = [setup.batch(name, row, row) for row in np.unique(rows)[:, None]]
    batches.sort(key=setup.count_tokens)
    return batches[-1:] if split.lengths is None and "segment_ids" not in batches[0] else batches


def _longest(model: Model, inputs: "Batch") -> int:
    ids = (x for x in inputs.values() if isinstance(x, Tensor) and x.ndim == 2)
    patches = (getattr(stack, "patches", 0) for stack in model.options.stacks)
    return max(*patches, *(x.shape[1] for x in ids), 0)


def _size(parameters: Iterator[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)
