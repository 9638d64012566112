"""How far a student's values are from its teacher's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tzoo.ops.activations import soft_cap
from tzoo.ops.cross_entropy import chunk_rows
from tzoo.ops.linear import linear

_NEVER = -1e4  # a logit whose probability is 0, and whose differences are finite

Distance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes student and teacher (items, width). Returns each item's summed error and term count."""


class Logits(NamedTuple):
    """Logits kept as features and an output layer, since they are too large over a vocabulary."""

    features: Tensor
    weight: Tensor | None = None
    """None where the features are the logits."""
    bias: Tensor | None = None
    cap: float | None = None

    @property
    def classes(self) -> int:
        return self.features.shape[1] if self.weight is None else len(self.weight)

    def of(self, features: Tensor) -> Tensor:
        logits = features if self.weight is None else linear(features, self.weight, self.bias)
        return soft_cap(_wide(logits), self.cap)


def soft_loss(
    student: Logits, teacher: Logits, temperature: float, multi_label: bool = False
) -> Tensor:
    """KL(teacher || student), summed over rows and multiplied by the squared temperature.

    A single output is a number, not a class, and gets the squared error instead. With
    `multi_label`, each label is a choice of its own, and the divergence is their mean.
    """
    # A vocabulary may be padded with rows that no token has, differently in each model.
    classes = min(student.classes, teacher.classes)

    def summed(own: Tensor, taught: Tensor) -> Tensor:
        ours, theirs = student.of(own)[:, :classes], teacher.of(taught)[:, :classes]
        if classes == 1:
            return (ours - theirs).square().sum()
        if multi_label:
            ours, theirs = (F.pad(logits[..., None], (0, 1)) for logits in (ours, theirs))
        ours, theirs = ((logits / temperature).log_softmax(-1) for logits in (ours, theirs))
        divergence = F.kl_div(ours, theirs, reduction="sum", log_target=True) * temperature**2
        return divergence / classes if multi_label else divergence

    if student.weight is None or len(student.features) <= (rows := chunk_rows(student.weight)):
        return summed(student.features, teacher.features)
    chunks = zip(student.features.split(rows), teacher.features.split(rows), strict=True)
    return torch.stack([checkpoint(summed, *pair, use_reentrant=False) for pair in chunks]).sum()


def span_loss(student: Logits, teacher: Logits, candidates: Tensor, temperature: float) -> Tensor:
    """`soft_loss` for a span head, whose starts and ends are each spread over a row's tokens."""

    def spread(logits: Logits) -> Tensor:
        values = logits.of(logits.features) / temperature
        rows = values.new_full((*candidates.shape, 2), _NEVER)
        return rows.masked_scatter(candidates[..., None], values).log_softmax(1)

    divergence = F.kl_div(spread(student), spread(teacher), reduction="sum", log_target=True)
    return divergence * temperature**2


def squared_error(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    errors = (_wide(student) - teacher).square().sum(-1)
    return errors, torch.full_like(errors, student.shape[-1])


def score_error(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The squared error over the pairs that both patterns allow."""
    shared = (student > -torch.inf) & (teacher > -torch.inf)
    errors = (student - teacher).where(shared, 0).square().sum(-1)
    return errors, shared.sum(-1).to(errors.dtype)


def cosine_distance(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    errors = 1 - F.cosine_similarity(_wide(student), _wide(teacher), -1)
    return errors, torch.ones_like(errors)


def row_means(errors: Tensor, terms: Tensor, counts: Tensor) -> Tensor:
    """Each row's mean error, where row r holds the next `counts[r]` items."""
    row = torch.repeat_interleave(counts, output_size=len(errors))
    sums, sizes = (x.new_zeros(len(counts)).index_add(0, row, x) for x in (errors, terms))
    return sums / sizes.clamp(min=1)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
