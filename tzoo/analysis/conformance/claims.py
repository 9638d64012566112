"""Properties that test what a block says about itself."""

from collections import Counter
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tzoo.analysis.conformance.samples import (
    Inapplicable,
    Sample,
    Unavailable,
    Violation,
    unpadded,
)
from tzoo.analysis.conformance.subjects import Subject
from tzoo.analysis.cost.operators import formula_of
from tzoo.blocks.patterns.base import Span
from tzoo.ops.attention.plan import AttentionPlan

LEAST_LENGTH = 1024
GROWTH = 2.5  # from one doubling to the next, added work grows 2x if linear and 4x if quadratic


def reach(subject: Subject, length: int) -> None:
    """Every pair that a pattern allows lies within its `reach` and its `spans`."""
    if not subject.patterns:
        raise Inapplicable
    for sample in subject.variety(length):
        for plan in subject.plans(sample, length):
            _expect_within_claims(plan, sample)


def subquadratic(subject: Subject, length: int) -> None:
    """A block that claims to be subquadratic does linear work, forward and backward."""
    crosses = len(subject.options.stacks) > 1  # cross-attention is always dense
    if crosses or subject.shrunk or not all(mixer.subquadratic for mixer in subject.mixers):
        raise Inapplicable
    lengths = [max(length, LEAST_LENGTH) * factor for factor in (1, 2, 4)]
    causal = subject.options.causal
    widest = max((pattern.reach(causal) or 0 for pattern in subject.patterns), default=0)
    if widest > lengths[0]:
        raise Unavailable(f"a reach of {widest} needs smaller options or a larger length.")
    counts = [_work(subject, each) for each in lengths]
    for what in counts[-1]:
        small, middle, large = (count[what] for count in counts)
        if large - middle > GROWTH * (middle - small):
            raise Violation(
                f"At lengths {', '.join(map(str, lengths))}, a training step has {small:,}, "
                f"{middle:,} and {large:,} {what}: that is not linear.",
                _long_sample(subject, lengths[-1]),
                lengths[-1],
            )


def _expect_within_claims(plan: AttentionPlan, sample: Sample) -> None:
    pattern, q, k = plan.pattern, plan.queries.as_queries(), plan.keys.as_keys()
    assert pattern
    allowed = plan.mask & q.real
    if "is_global" in q.marks:
        allowed = allowed & ~(q["is_global"] | k["is_global"])
    offset, faults = k.position - q.position, {}
    if (farthest := pattern.reach(plan.causal)) is not None:
        faults[f"beyond its reach of {farthest}"] = offset.abs() > farthest
    if plan.spans is not None:
        faults["outside its spans"] = ~reduce(or_, (_within(offset, span) for span in plan.spans))
    if pattern.allows_all:
        faults["by `allows_all`, but not by `allows`"] = ~pattern.allows(q, k, plan.causal)
    for fault, pairs in faults.items():
        if len(found := (allowed & pairs).nonzero()):
            row, _, query, key = found[0].tolist()
            raise Violation(f"In row {row}, query {query} may see key {key}, {fault}.", sample)


def _within(offset: Tensor, span: Span) -> Tensor:
    first, last = (torch.as_tensor(end)[..., None] for end in span)
    return (first <= offset) & (offset <= last)


def _long_sample(subject: Subject, length: int) -> Sample:
    """Pads one token, since the attention plans of unpadded inputs are cached and go uncounted."""
    return subject.sample(unpadded(length) * (torch.arange(length) > 0))


def _work(subject: Subject, length: int) -> Counter[str]:
    # In float64, since large float32 products go to operators whose FLOPs torch does not know.
    model, sample = subject.model(length), _long_sample(subject, length)
    with _Counting() as counting:
        sample.differentiate(model.train())
    return counting.work


class _Counting(TorchDispatchMode):
    """Counts rather than times, so that a busy machine gives the same verdict."""

    def __init__(self) -> None:
        super().__init__()
        self.work: Counter[str] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing the compiler would take longer than the count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if "scaled_dot_product" in func.__name__:
            q, k = args[1:3] if "backward" in func.__name__ else args[:2]
            self.work["FLOPs"] += 4 * q.numel() * k.shape[-2]
        elif known := formula_of(func.overloadpacket):
            self.work["FLOPs"] += int(known[0](*args, **kwargs or {}, out_val=output))
        if not any(result.alias_info for result in func._schema.returns):
            new = (leaf.numel() for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
            self.work["allocated values"] += sum(new)
        return output
