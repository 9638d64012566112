"""Properties of what an output may depend on."""

import copy
from itertools import accumulate, cycle, pairwise, takewhile

import torch
from torch import Tensor

from tzoo.analysis.conformance.samples import (
    TOLERANCE,
    Inapplicable,
    Sample,
    packed,
    padded,
    unpadded,
)
from tzoo.analysis.conformance.subjects import Subject, in_training
from tzoo.blocks.cache import Cache
from tzoo.models.base import Model

CUTS = 7


@torch.no_grad()
def future(subject: Subject, length: int) -> None:
    """In a causal stack, changing later tokens moves no output (past the prefix, if any)."""
    first = _first_causal_token(subject)
    if first >= length:
        return
    cuts = torch.linspace(first, length - 1, CUTS).long().unique()
    later = torch.arange(length) >= cuts[:, None]
    sample = subject.sample(unpadded(length, len(cuts)))
    claim = "Changing later tokens moves an earlier output"
    _expect_unmoved(subject.model(length), sample, sample.changed(later), ~later, claim)


def padding(subject: Subject, length: int, scoring: bool = False) -> None:
    """Padding on either side changes no output, and a row of only padding stays finite."""
    model, sample = subject.model(length), subject.sample(padded(length), True)
    _expect_as_alone(model, sample, "padding or another row", scoring)
    if not scoring:
        subject.sample(torch.cat([padded(length), 0 * unpadded(length)])).differentiate(model)


def packing(subject: Subject, length: int, scoring: bool = False) -> None:
    """Each document in a packed row has the same output as when it is run alone."""
    if subject.options.images or subject.pools:
        raise Inapplicable
    sample = subject.sample(packed(length))
    _expect_as_alone(subject.model(length), sample, "another document", scoring)


@torch.no_grad()
def cache(subject: Subject, length: int) -> None:
    """Decoding from a cache, one token or several at a time, equals the full pass."""
    first, model = _first_causal_token(subject), subject.model(length)
    claim = "Decoding from a cache differs from the full pass"
    sample = subject.sample(unpadded(length))
    sample.expect(_decode(model, sample, first), sample.run(model), claim)
    for marks_globals in (False, True):
        sample = subject.sample(padded(length), marks_globals)
        decoded = _decode(model, sample, first + length // 2)
        sample.expect(decoded, sample.run(model), f"{claim}, with rows reordered as in beam search")


def _first_causal_token(subject: Subject) -> int:
    if not subject.options.causal or subject.pools:
        raise Inapplicable
    return max(subject.options.prefix_length or 0, 1)


def _decode(model: Model, sample: Sample, first: int) -> Tensor:
    """Gives `first` tokens at once and the rest in small steps, reversing the rows at each."""
    length, kept, outputs = sample.values.shape[1], Cache(), []
    steps = cycle([1, 1, 3, 1, max(length // 9, 1)])
    stops = takewhile(lambda stop: stop < length, accumulate(steps, initial=first))
    order = backwards = torch.arange(len(sample.values)).flip(0)
    for start, stop in pairwise([0, *stops, length]):
        order = order.flip(0)
        if start:
            kept.select(backwards)
        outputs.append(sample.rows(order).columns(slice(start, stop)).run(model, cache=kept)[order])
    return torch.cat(outputs, 1)


@torch.no_grad()
def _expect_as_alone(model: Model, sample: Sample, others: str, scoring: bool) -> None:
    """Checks that each document's output is the same in the batch as when it is run alone.

    `scoring` checks only what a held-out score needs: it allows random outputs, and batch
    statistics in training.
    """
    together = sample.run(model)
    noisy = scoring and not together.equal(sample.run(model))
    wanted, places = together.clone(), torch.zeros_like(sample.real(together))
    documents = [(row, d) for row, ids in enumerate(sample.segments) for d in ids.unique() if d]
    for row, document in documents:
        places = torch.zeros_like(places)
        places[row] = sample.segments[row] == document if together.ndim == 3 else True
        wanted[places] = sample.alone(row, document).run(model)[0]
    if not noisy:
        sample.expect(together, wanted, f"Beside {others}, a sequence differs from itself alone")
    changed = sample.changed_around(*documents[-1])
    claim = f"Changing {others} moves a sequence's output"
    _expect_unmoved(model, sample, changed, places, claim, training=not scoring)


def _expect_unmoved(
    model: Model, old: Sample, new: Sample, where: Tensor, claim: str, training: bool = True
) -> None:
    for mode in ["", " in training"][: 1 + training]:
        outputs = []
        for sample in (new, old):
            # A copy for each call, since a call in training may move running statistics.
            own = in_training(copy.deepcopy(model)) if mode else model
            torch.manual_seed(0)
            outputs.append(sample.run(own))
        old.expect(outputs[0], outputs[1], claim + mode, where, TOLERANCE / 10)
