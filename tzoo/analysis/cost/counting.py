"""What a model costs in parameters, FLOPs and memory, worked out without training it.

The model runs for real, so any block is counted, but on weights that take no room: each
matrix product is counted and replaced by noise, and attention by a count of its allowed pairs.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

from tzoo.blocks.attention import Attention
from tzoo.blocks.kernels.plan import AttentionPlan
from tzoo.blocks.kernels.reach import Reach
from tzoo.blocks.stack import Stack
from tzoo.models.base import Family, Model
from tzoo.models.metadata import SpecialIds
from tzoo.models.transfer import skeleton

if TYPE_CHECKING:
    from tzoo.data.base import Batch
    from tzoo.training.setup import Setup

TILE = 128
SAMPLED_ROWS = 8
FLOAT_BYTES = 4

_aten = torch.ops.aten
# For each kind of product, the arguments that are multiplied.
_FACTORS = dict.fromkeys([_aten.mm, _aten.bmm, _aten.convolution], slice(0, 2))
_FACTORS |= dict.fromkeys([_aten.addmm, _aten.baddbmm], slice(1, 3))


@dataclass
class Work:
    """What one call takes. With gradients enabled, that includes the backward pass."""

    product_flops: float = 0
    """Of linear maps and convolutions, with a multiply-add as two."""
    attention_flops: float = 0
    """Of the query-key pairs that the patterns allow."""
    saved_bytes: float = 0
    """Activations kept for the backward pass, in float32."""
    plans: list[AttentionPlan] = field(default_factory=list)
    """Each kind of self-attention in each stack, as it was applied."""

    @property
    def flops(self) -> float:
        return self.product_flops + self.attention_flops

    @property
    def amounts(self) -> np.ndarray:
        return np.array([self.product_flops, self.attention_flops, self.saved_bytes], float)


@dataclass(frozen=True)
class Cost:
    """Of a run. FLOPs are those of training, backward pass included; bytes are for float32."""

    parameters: int
    trained_parameters: int
    flops_per_token: float
    forward_flops_per_token: float
    attention_share: float
    """The part of the FLOPs that query-key pairs take."""
    tokens_per_step: float
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    """Of one pass over a whole batch, divided by `accumulate`, with nothing recomputed."""
    plans: list[AttentionPlan] = field(repr=False)

    @property
    def memory_bytes(self) -> int:
        return (
            self.weight_bytes + self.gradient_bytes + self.optimizer_bytes + self.activation_bytes
        )


def count_parameters(options: Family) -> int:
    return _size(skeleton(options).parameters())


def run_cost(setup: "Setup") -> Cost:
    """From a few examples of the run's data, so that padding counts for nothing."""
    if setup.run.task.scored is not setup.run.task:
        return _with_teachers(setup)
    model, train, hollow = setup.outline, setup.run.train, _hollow(setup.outline)
    hollow.special = SpecialIds(0, 0, 0)

    examples = _examples(setup)
    doubled = {key: torch.cat([value] * 2) for key, value in examples[0].items()}

    def per_token(backward: bool) -> tuple[np.ndarray, list[AttentionPlan]]:
        with torch.set_grad_enabled(backward):
            calls = (partial(setup.run.task.loss, hollow, it, []) for it in (doubled, *examples))
            twice, *works = (_trace(hollow, call) for call in calls)
        # What a second copy of an example does not add is spent once a step, as on merging LoRA.
        fixed = (2 * works[0].amounts - twice.amounts) * [1, 0, 1]
        total = np.sum([work.amounts - fixed for work in works], axis=0)
        return total / sum(map(setup.count_tokens, examples)), works[-1].plans

    (products, attention, saved), plans = per_token(backward=True)
    per_step = setup.tokens_per_step if "train" in setup.data.splits else 0
    trained = _size(p for p in model.parameters() if p.requires_grad)
    return Cost(
        parameters=count_parameters(setup.options),
        trained_parameters=trained,
        flops_per_token=float(products + attention),
        forward_flops_per_token=float(per_token(backward=False)[0][:2].sum()),
        attention_share=float(attention / (products + attention)),
        tokens_per_step=per_step,
        weight_bytes=FLOAT_BYTES * _size(model.parameters()),
        gradient_bytes=FLOAT_BYTES * trained,
        optimizer_bytes=FLOAT_BYTES * train.optimizer.state_size(model),
        activation_bytes=int(saved * per_step / train.accumulate),
        plans=plans,
    )


def _with_teachers(setup: "Setup") -> Cost:
    """The student's cost, and for each token that it trains on a forward pass of each teacher."""
    from tzoo.hub import sources

    run = setup.run.model_copy(update={"task": setup.run.task.scored})
    own = run_cost(replace(setup, run=run))
    train = run.train.changed({"freeze": None, "lora": None})
    whole, flops = run.model_copy(update={"train": train}), own.flops_per_token
    for teacher in setup.run.task.teachers:
        # With the task's head, which one that teaches only its inner values may lack.
        head = {"head": run.task.head, "num_classes": setup.options.num_classes}
        options = sources.options_of(teacher).changed(head | {"quantization": None})
        flops += run_cost(replace(setup, run=whole, options=options)).forward_flops_per_token
    share = own.attention_share * own.flops_per_token / flops
    return replace(own, flops_per_token=flops, attention_share=share)


def call_cost(model: Model, **inputs: Any) -> Work:
    """Of `model(**inputs)`. The model may be on the meta device; the inputs are on the CPU."""
    hollow = _hollow(model)
    return _trace(hollow, lambda: hollow(**inputs))


def allowed_pairs(plan: AttentionPlan) -> float:
    """How many query-key pairs the pattern's definition allows, on average in a row and head."""
    queries, keys = len(plan.queries), len(plan.keys)
    if not plan.needs_mask:
        return queries * keys - (queries * (queries - 1) // 2 if plan.causal else 0)
    pairs = 0.0
    for part in plan.rounds or [plan]:
        reach = Reach(part)
        for rows in np.split(np.arange(queries), np.arange(TILE, queries, TILE)):
            near = (reach.blocks(rows, TILE)[:, None] * TILE + np.arange(TILE)).ravel()
            q, k = torch.from_numpy(rows), torch.from_numpy(near[near < keys])
            allowed = part.allows(part.queries.as_queries(q), part.keys.as_keys(k))
            pairs += int(allowed.count_nonzero()) / allowed.shape[:2].numel()
    return pairs


def _examples(setup: "Setup") -> "list[Batch]":
    """Batches of one row, spread evenly from the shortest to the longest."""
    name, split = next(iter(setup.data.splits.items()))
    order = np.arange(len(split)) if split.lengths is None else split.lengths.argsort(kind="stable")
    rows = order[((np.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * len(order)).astype(int)]
    batches = [setup.batch(name, row, row) for row in np.unique(rows)[:, None]]
    batches.sort(key=setup.count_tokens)
    return batches[-1:] if split.lengths is None and "segment_ids" not in batches[0] else batches


def _hollow(model: Model) -> Model:
    """A copy in which each weight is one zero, broadcast to its shape.

    It is in float64, where no fast path hides a product inside an operator of its own.
    """
    zero = torch.zeros((), dtype=torch.float64)
    stand_ins: dict[int, Any] = {id(b): torch.zeros_like(b, device="cpu") for b in model.buffers()}
    for weight in model.parameters():
        stand_ins[id(weight)] = nn.Parameter(zero.expand(weight.shape), weight.requires_grad)
    return copy.deepcopy(model, stand_ins).double().train()


def _trace(model: Model, call: Callable[[], object]) -> Work:
    work, kept = Work(), WeakSet(p.untyped_storage() for p in model.parameters())

    def keep(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in kept:
            kept.add(storage)
            work.saved_bytes += storage.nbytes() / (2 if tensor.dtype == torch.float64 else 1)

    def attend(q: Tensor, k: Tensor, v: Tensor, plan: AttentionPlan, bias: object) -> Tensor:
        output = q + k[:, :1, :1] + v[:, :1, :1]  # of the right shape, and joined to all three
        pairs = q.shape[:2].numel() * plan.derive("pairs", partial(allowed_pairs, plan))
        work.attention_flops += 4 * pairs * q.shape[-1] * (3 if output.requires_grad else 1)
        for tensor in (q, k, v, output) if output.requires_grad else ():
            keep(tensor)
        if plan.pattern and plan.aligned:
            work.plans.append(plan)
        return output

    def once(known: dict[Any, np.ndarray], kind: Any, block: Any, x: Tensor, *more: Any) -> Tensor:
        """Blocks that are alike cost alike, so the time taken does not grow with depth."""
        kind = kind, x.requires_grad, *(p.requires_grad for p in block.parameters())
        if kind not in known:
            before, x = work.amounts, block.branches(x, *more)
            known[kind] = work.amounts - before
            return x
        work.product_flops, work.attention_flops, work.saved_bytes = work.amounts + known[kind]
        return x

    for module in model.modules():
        if isinstance(module, Attention):
            module.kernel = attend  # type: ignore[method-assign, assignment]
        elif isinstance(module, Stack):
            known: dict[Any, np.ndarray] = {}
            for index, block in enumerate(module.blocks):
                kind = (
                    index % len(module.options.attention),
                    index % len(module.options.feedforward),
                )
                block.forward = partial(once, known, kind, block)
    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing)
    with torch.random.fork_rng(devices=[]), hooks, _CountedProducts(work):
        torch.default_generator.manual_seed(0)
        call()
    return work


class _CountedProducts(TorchDispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing the compiler takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = func.overloadpacket, kwargs or {}
        if kind not in _FACTORS:
            return func(*args, **kwargs)
        shaped = kind(*tree_map_only(Tensor, partial(torch.empty_like, device="meta"), args))
        # The backward pass repeats a product for each of its factors that needs a gradient.
        gradients = sum(x.requires_grad for x in args[_FACTORS[kind]]) * torch.is_grad_enabled()
        self.work.product_flops += flop_registry[kind](*args, out_val=shaped) * (1 + gradients)
        output = kwargs["out"] if "out" in kwargs else torch.empty_like(shaped, device="cpu")
        return output.uniform_(-1, 1)


def _size(parameters: Iterator[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)
