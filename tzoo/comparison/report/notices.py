"""Collects the notices of all trials, and merges those that say the same."""

import re
from dataclasses import dataclass

from tzoo.comparison.report.formats import listed
from tzoo.comparison.results import Results, Row
from tzoo.comparison.trials import Trial
from tzoo.core.notices import Notice

_DIGITS = r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?"
_NUMBER = re.compile(rf"(?<![\w'\"])({_DIGITS}(?: to {_DIGITS})?)")
"""A number, or a range of them."""


@dataclass(frozen=True)
class GroupedNotice:
    """A notice, and the trials that gave it."""

    notice: Notice
    seeds: dict[str, set[int]]
    """The seeds that gave the notice, by the name of their variant."""
    who: str

    def __str__(self) -> str:
        where = f", {self.notice.split} data" if self.notice.split else ""
        return f"{self.notice.kind} ({self.who}{where}): {self.notice.text}"


def gather(results: Results) -> list[GroupedNotice]:
    groups: dict[tuple[object, ...], list[tuple[Row, Trial, Notice]]] = {}
    for row in results.rows:
        for trial in row.finished:
            for notice in _of_trial(trial):
                if notice.kind == "trivial" and notice.split != _judged_data(results):
                    continue  # the report shows no such score
                # A notice about a score quotes it, so each trial's is another.
                key = notice.kind, notice.split, "" if notice.kind == "trivial" else notice.text
                groups.setdefault(key, []).append((row, trial, notice))
    found = []
    for group in groups.values():
        seeds: dict[str, set[int]] = {}
        for row, trial, _ in group:
            seeds.setdefault(row.name, set()).add(trial.seed)
        (row, trial, first), texts = group[0], [notice.text for *_, notice in group]
        if len(set(map(wording, texts))) == 1:
            text = with_ranges(texts)
        else:
            text = (
                "Not clearly better than a model that never reads its input. For example, "
                f"{row.name}, seed {trial.seed}: {first.text}"
            )
        found.append(
            GroupedNotice(Notice(first.kind, first.split, text), seeds, _who(results, seeds))
        )
    return found


def kinds_of_score(results: Results, shared: list[GroupedNotice], row: Row) -> list[str]:
    """The kinds of notice that affect the row's score, without the other held-out split's."""
    own = (it.notice for it in shared if row.name in it.seeds)
    judged = _judged_data(results)
    return [*dict.fromkeys(it.kind for it in own if it.split in ("", "train", judged))]


def trivial_score(results: Results, row: Row) -> float | None:
    """What a model that ignores its input gets on the judged metric."""
    metric = results.metric.partition("@")[0]
    values = [trial.outcome.result.get("baselines", {}).get(metric) for trial in row.finished]
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _judged_data(results: Results) -> str:
    """The split, or the benchmark's task, that the judged metric is of."""
    return results.metric.partition("/")[0]


def _of_trial(trial: Trial) -> list[Notice]:
    """The last stage's notices, and earlier stages' notices about their training data."""
    *earlier, last = ([Notice(**it) for it in o.result.get("notices", [])] for o in trial.outcomes)
    return last + [
        Notice(notice.kind, notice.split, f"In stage {number}: {notice.text}")
        for number, notices in enumerate(earlier, 1)
        for notice in notices
        if notice.split == "train" and notice not in last
    ]


def _who(results: Results, seeds: dict[str, set[int]]) -> str:
    scored = {row.name: len(row.finished) for row in results.rows if row.finished}
    if len(results.rows) > 1 and {name: len(its) for name, its in seeds.items()} == scored:
        return "every variant" if len(scored) == len(results.rows) else "every scored variant"
    if all(len(its) == scored[name] for name, its in seeds.items()):
        return listed(seeds)
    return listed(f"{name} on {len(its)} of {scored[name]} seeds" for name, its in seeds.items())


def wording(text: str) -> tuple[str, ...]:
    """A text without its numbers."""
    return tuple(_NUMBER.split(text)[::2])


def with_ranges(texts: list[str]) -> str:
    """Merges texts that differ only in their numbers, writing each as a range."""
    merged = []
    for parts in zip(*map(_NUMBER.split, texts), strict=True):
        if len(set(parts)) == 1:
            merged.append(parts[0])
        else:
            numbers = (number for part in parts for number in part.split(" to "))
            ordered = sorted(numbers, key=lambda number: float(number.replace(",", "")))
            merged.append(f"{ordered[0]} to {ordered[-1]}")
    return "".join(merged)
