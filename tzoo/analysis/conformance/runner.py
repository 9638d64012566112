"""Tries each property of each block, and searches for the smallest input that fails."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import SkipTest

import torch

from tzoo.analysis.conformance import agreement, claims, coordinates, isolation
from tzoo.analysis.conformance.outcomes import ConformanceError, Outcome, Report
from tzoo.analysis.conformance.samples import Inapplicable, Unavailable, Violation, violation_in
from tzoo.analysis.conformance.subjects import BLOCK_KINDS, SHORT, Subject, subjects_of
from tzoo.analysis.memory import within_memory
from tzoo.core import registry
from tzoo.core.errors import TzooError, suggest
from tzoo.core.process import preserved

MAX_LENGTH = 4096  # the reference kernel holds all scores, in float64
SCANNED = 24  # lengths up to here are all tried; longer ones are bisected


@dataclass(frozen=True)
class Property:
    test: Callable[[Subject, int], None]
    exact: bool = False
    """It holds at every length, so short ones are tried too."""
    once: bool = False
    """The check is slow, so it runs on only one family and one short input."""
    on_gpu: bool = False


PROPERTIES = {
    "kernels": Property(agreement.kernels, exact=True),
    "reach": Property(claims.reach, exact=True),
    "future": Property(isolation.future, exact=True),
    "padding": Property(isolation.padding, exact=True),
    "packing": Property(isolation.packing, exact=True),
    "cache": Property(isolation.cache, exact=True),
    "gradients": Property(agreement.gradients),
    "checkpointing": Property(agreement.checkpointing),
    "saving": Property(agreement.saving, exact=True),
    "bf16": Property(agreement.bf16),
    "subquadratic": Property(claims.subquadratic),
    "coordinates": Property(coordinates.coordinates, once=True),
    "compile": Property(agreement.compilation, once=True),
    "cuda": Property(agreement.cuda, on_gpu=True),
}


@dataclass(frozen=True)
class Case:
    """One property of one block, in each family that takes the block."""

    block: str
    property: str
    subjects: Sequence[Subject]
    refusal: str = ""
    """Why the block could not be put into any model, if so."""

    def __str__(self) -> str:
        return f"{self.block}-{self.property}"

    def run(self) -> Outcome:
        if self.refusal:
            return Outcome(self.block, self.property, "failed", self.refusal)
        wanted, outcome = PROPERTIES[self.property], Outcome(self.block, self.property, "passed")
        checked = False
        limited = within_memory(
            f"{self.block} cannot be checked", "Try a smaller --length or size."
        )
        # CUDA reserves more address space than any cap allows.
        with preserved(), torch.enable_grad(), nullcontext() if wanted.on_gpu else limited:
            for subject in self.subjects:
                try:
                    if found := _smallest_violation(wanted, subject):
                        return self._failure(subject, *found)
                except Inapplicable:
                    continue
                except Unavailable as reason:
                    outcome = Outcome(self.block, self.property, "skipped", str(reason))
                checked = True
                if wanted.once:
                    break
        return outcome if checked else Outcome(self.block, self.property, "inapplicable")

    def verify(self) -> None:
        """Passes, fails or skips the calling test, under pytest or unittest."""
        outcome = self.run()
        if outcome.status == "failed":
            raise ConformanceError(Report([outcome]))
        if outcome.status != "passed":
            raise SkipTest(str(outcome))

    def _failure(self, subject: Subject, length: int, violation: Violation) -> Outcome:
        message, inputs, length = violation.explanation, None, violation.length or length
        if violation.sample:
            inputs = {
                name: f"randn{tuple(value.shape)}" if value.is_floating_point() else value.tolist()
                for name, value in violation.sample.arguments.items()
            }
        found = subject.sized(length), length if inputs else None, inputs
        return Outcome(self.block, self.property, "failed", message, *found)


def cases(
    name: str | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    length: int | None = None,
) -> list[Case]:
    """What `check` runs, one item for each block and property, to parametrize a test with."""
    chosen = _properties(only) or list(PROPERTIES)
    chosen = [each for each in chosen if each not in _properties(skip)]
    if not chosen:
        raise TzooError("that leaves no property to check. Skip fewer.")
    if options and name is None:
        raise TzooError("options belong to one block. Name it first.")
    if length is not None and not 2 <= length <= MAX_LENGTH:
        raise TzooError(f"length: expected 2 to {MAX_LENGTH}, got {length}.")
    found = []
    for entry in _blocks(name):
        block = f"{entry.kind}/{entry.name}"
        try:
            subjects = subjects_of(entry, options or {}, length)
        except TzooError as error:
            if name is not None:
                raise
            found.append(Case(block, "config", [], str(error)))  # the others are still checked
        else:
            found += [Case(block, each, subjects) for each in chosen]
    return found


def check(name: str | None = None, **selection: Any) -> Report:
    """Checks one block, or all; raises `ConformanceError` if a property fails.

    `options` are the block's own, `only` and `skip` name properties, and `length` is that of the
    longest input.
    """
    report = Report([case.run() for case in cases(name, **selection)])
    if not report.passed:
        raise ConformanceError(report)
    return report


def _properties(names: str | Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in (name for name in listed if name not in PROPERTIES):
        raise TzooError(f"no property named '{name}'. {suggest(name, PROPERTIES)}")
    return listed


def _blocks(name: str | None) -> list[registry.Entry]:
    if name is None:
        every = [entry for kind in BLOCK_KINDS for entry in registry.entries(kind).values()]
        return sorted(every, key=lambda entry: entry.built_in)
    if name in BLOCK_KINDS:
        return list(registry.entries(name).values())
    named = registry.find(name)
    if blocks := [entry for entry in named if entry.kind in BLOCK_KINDS]:
        return blocks
    kinds = ", ".join(BLOCK_KINDS)
    raise TzooError(
        f"{named[0].kind}/{named[0].name} is no block of a model. Name one of: {kinds}."
    )


def _smallest_violation(wanted: Property, subject: Subject) -> tuple[int, Violation] | None:
    def attempt(length: int) -> Violation | None:
        return violation_in(lambda: wanted.test(subject, length))

    if violation := violation_in(lambda: subject.longest):
        return _smallest_violation(wanted, Subject(subject.document, SHORT)) or (SHORT, violation)
    longest = min(subject.longest, SHORT) if wanted.once else subject.longest
    for length in sorted({1, min(19, longest), longest}) if wanted.exact else [longest]:
        if violation := attempt(length):
            return _shrink(attempt, length, violation, wanted.exact)
    return None


def _shrink(
    attempt: Callable[[int], Violation | None], failing: int, violation: Violation, exact: bool
) -> tuple[int, Violation]:
    passing = 0
    while passing + 1 < failing:
        length = passing + 1 if passing < SCANNED else (passing + failing) // 2
        # An inexact property may fail on very short inputs even if the block is correct.
        if (found := attempt(length)) and (exact or found.fault == violation.fault):
            failing, violation = length, found
        else:
            passing = length
    return failing, violation
