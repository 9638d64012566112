"""Matches variants in parameter count, or in their budget of tokens, FLOPs or seconds."""

from bisect import bisect_left
from functools import cache
from typing import Any

from tzoo.analysis.cost.counting import Cost, count_parameters
from tzoo.comparison.changes import Changes, flatten
from tzoo.comparison.experiment import TOLERANCE, Budget
from tzoo.core.errors import TzooError
from tzoo.models.base import Family
from tzoo.training.setup import Setup

WIDEST = 2**20
LONGEST_GAP = 128
"""How many consecutive widths may be invalid, as when `heads` must divide the width."""


def matching_width(options: Family, key: str, parameters: int) -> Changes:
    """The change of `key` that brings a model within 2% of `parameters`."""
    keys = _spread(options, key)
    refusals: list[TzooError] = []

    @cache
    def next_valid(least: int, step: int) -> tuple[float, int]:
        for width in range(least, least + step * LONGEST_GAP, step):
            changes = {k.removeprefix("model."): width for k in keys}
            try:
                return count_parameters(options.changed(changes)), width
            except TzooError as refusal:
                refusals.append(refusal)
        return float("inf"), least

    for step in (8, 1):  # matrix units are fastest at multiples of 8, so timings stay fair too
        most = step
        while most < WIDEST and next_valid(most, step)[0] < parameters:
            most *= 2
        widths = range(step, most + 1, step)
        above = bisect_left(widths, float(parameters), key=lambda width: next_valid(width, step)[0])
        around = [next_valid(width, step) for width in widths[max(above - 1, 0) : above + 1]]
        size, width = min(around, key=lambda found: abs(found[0] - parameters))
        if abs(size - parameters) <= TOLERANCE * parameters:
            return dict.fromkeys(keys, width)
    if size == float("inf"):
        raise TzooError(f"match.width: {key} cannot be adjusted. {refusals[0]}")
    raise TzooError(
        f"match: no {key} gives {parameters:,} parameters within 2%; the nearest, {width}, gives "
        f"{size:,}. Name another width, as in match: {{width: model.dim}}."
    )


def given_amount(budget: Budget, baseline: Cost) -> float | None:
    """None if the budget is what the baseline's own length takes."""
    if not budget.tokens_per_parameter:
        return budget.amount
    tokens = budget.tokens_per_parameter * baseline.parameters
    return tokens * (baseline.flops_per_token if budget.unit == "flops" else 1)


def planned(unit: str, setup: Setup, cost: Cost) -> float:
    """What a stage will spend, where that is known before it runs."""
    train = setup.run.train
    if train.steps == 0:
        return 0
    if (unit == "seconds") != bool(train.seconds):
        other = "train.seconds" if unit == "seconds" else "train.steps or train.tokens"
        raise TzooError(
            f"budget: the {unit} of this run are not known before it trains. Set its length by "
            f"{other}; for a last stage, give an amount instead, as in budget: {{{unit}: 100}}."
        )
    tokens = train.tokens or (setup.steps or 0) * cost.tokens_per_step
    return train.seconds or tokens * (cost.flops_per_token if unit == "flops" else 1)


def spending(unit: str, amount: float, cost: Cost) -> dict[str, Any]:
    """The change that makes a stage spend `amount`."""
    if amount <= 0:
        raise TzooError(f"budget: no {unit} are left for the last stage. Give a larger amount.")
    if unit == "seconds":
        return {"train.seconds": amount}
    tokens = amount / cost.flops_per_token if unit == "flops" else amount
    return {"train.tokens": max(round(tokens), 1)}


def _spread(options: Family, key: str) -> list[str]:
    """Each option that `key` means: `feedforward.hidden` reaches listed blocks and experts too."""
    _, part, *rest = key.split(".")
    given = options.dump().get(part)
    blocks = {str(n): it for n, it in enumerate(given)} if isinstance(given, list) else given
    known = (name for name, _ in flatten({part: blocks}, "model"))
    return [name for name in known if rest and name.endswith(".".join(["", *rest]))] or [key]
