"""The held-out examples that two variants answer differently."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from tzoo.comparison.results import Results, Row
from tzoo.comparison.trials import errors_file
from tzoo.core.errors import TzooError
from tzoo.tasks.records import load_records

Error = dict[str, Any]
"""What a trial stored of an example that it got wrong."""


class Vote(NamedTuple):
    """The answer that most of a variant's seeds give."""

    error: Error | None
    """None if it is the right one."""
    seeds: int
    loss: float
    """The mean over the seeds, in which those that are right count as 0."""


@dataclass(frozen=True)
class Disagreement:
    example: Error
    first: Vote
    second: Vote
    seeds: int
    """How many both variants have."""

    @property
    def firmness(self) -> tuple[int, float]:
        return self.first.seeds + self.second.seeds, abs(self.first.loss - self.second.loss)

    @property
    def winner(self) -> int | None:
        """0 or 1 for the variant that is right, or None if neither is."""
        return 0 if self.first.error is None else 1 if self.second.error is None else None


def disagreements(results: Results, first: Row, second: Row) -> list[Disagreement]:
    """The firmest first. Examples that neither gets wrong are not stored, and need not be."""
    split = results.plan.split
    if any(first.recipe.scoring[key] != second.recipe.scoring[key] for key in ("task", split)):
        raise TzooError(f"'{first.name}' and '{second.name}' are not asked the same examples.")
    files = [
        {
            trial.seed: file
            for trial in row.finished
            if (file := errors_file(results.folder / trial.folder, split)).exists()
        }
        for row in (first, second)
    ]
    if not (seeds := [seed for seed in files[0] if seed in files[1]]):
        raise TzooError(
            f"'{first.name}' and '{second.name}' share no seed whose answers are kept. Those are "
            "kept for finished trials that answer with labels or texts."
        )
    errors: dict[int, tuple[list[Error], list[Error]]] = defaultdict(lambda: ([], []))
    for side, own in enumerate(files):
        for error in (error for seed in seeds for error in load_records(own[seed]).records):
            errors[error["example"]][side].append(error)
    found = []
    for _, sides in sorted(errors.items()):
        a, b = (_vote(side, len(seeds)) for side in sides)
        if _answer(a.error) != _answer(b.error):
            example = max([*sides[0], *sides[1]], key=lambda error: bool(error["image"]))
            found.append(Disagreement(example, a, b, len(seeds)))
    return sorted(found, key=lambda it: it.firmness, reverse=True)


def _answer(error: Error | None) -> str | None:
    return None if error is None else repr(error["prediction"])


def _vote(errors: list[Error], seeds: int) -> Vote:
    """A tie goes to the right answer, and among wrong ones to the earliest seed."""
    answers: list[Error | None] = [*[None] * (seeds - len(errors)), *errors]
    commonest, count = Counter(map(_answer, answers)).most_common(1)[0]
    chosen = next(it for it in answers if _answer(it) == commonest)
    return Vote(chosen, count, fmean(it["loss"] if it else 0 for it in answers))
