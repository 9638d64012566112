"""Which results a limit has shortened, and how the caller is told."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tzoo.core.errors import CutOff
from tzoo.decoding.options import LIMITS, Generation, as_list
from tzoo.decoding.prompts import Prompts, has_source
from tzoo.models.base import Model


@dataclass(frozen=True)
class Completion:
    """One generated text, and whether it or its prompt was truncated."""

    text: str
    """Empty where only ids were asked for."""
    cut_off: bool
    """The length limit ended it, and not the model."""
    cropped: bool = False
    """The text outgrew `context`, so some of it was written without the prompt's start."""
    unknown: list[str] = field(default_factory=list)
    """What the prompt holds that the vocabulary cannot spell."""

    @classmethod
    def of(
        cls, text: str, prompts: Prompts, row: int, new: list[int], options: Generation
    ) -> "Completion":
        read = prompts.sizes[row] + len(new) - 1
        cropped = options.context is not None and read > options.context
        return cls(text, _is_cut_off(prompts, row, new, options), cropped)


class Unfinished(CutOff):
    """The length limit came before the model ended these `results`."""

    def __str__(self) -> str:
        return (
            f"the length limit cut off {_listed(self.results)} before the model ended it. "
            "Raise max_new_tokens."
        )


class Cropped(UserWarning):
    """The model did not read all of a prompt."""


def losses(
    model: Model,
    results: Mapping[int, Completion],
    options: Generation,
    given: Mapping[str, Any],
) -> list[UserWarning]:
    """Returns the warnings for the numbered `results`. `given` holds the caller's own options."""
    found: list[UserWarning] = []
    if cut_off := [number for number, result in results.items() if result.cut_off]:
        if options.regex is not None or options.json_schema is not None:
            found.append(CutOff(cut_off))
        # To ask a decoder for some number of tokens is the usual way to stop it.
        elif has_source(model) or all(given.get(key) is None for key in LIMITS):
            found.append(Unfinished(cut_off))
    if cropped := [number for number, result in results.items() if result.cropped]:
        advice = "Raise context to let it read more"
        if options.context == model.options.length_limit:
            advice = "Its positions allow no more"
        elif options.context == model.trained_length and not model.origin:
            advice = "It was trained on no longer texts"
        found.append(
            Cropped(
                f"the text of {_listed(cropped)} outgrew the context of {options.context} tokens, "
                f"so the model wrote without the start of the prompt. {advice}."
            )
        )
    if unknown := {number: result.unknown for number, result in results.items() if result.unknown}:
        parts = list(dict.fromkeys(repr(part[:20]) for each in unknown.values() for part in each))
        found.append(
            Cropped(
                f"the prompt of {_listed(unknown)} holds {_first(parts)}, "
                "which the model's vocabulary lacks and reads as one unknown token."
            )
        )
    return found


def warn(found: Iterable[UserWarning]) -> None:
    for warning in found:
        if isinstance(warning, CutOff):
            warning.warn(stacklevel=3)
        else:
            warnings.warn(warning, stacklevel=3)


def _is_cut_off(prompts: Prompts, row: int, new: list[int], options: Generation) -> bool:
    if prompts.grammar:
        return not prompts.grammar.finishes(new)
    limit = prompts.limits[row]
    # Without an end token, or with an exact length, the limit is the only way to end.
    if len(new) < limit or not prompts.ends or options.min_new_tokens == limit:
        return False
    return new[-1] not in prompts.ends or new[-1] in as_list(options.forced_eos_token_id)


def _listed(numbers: Iterable[int]) -> str:
    return f"result {_first([str(number) for number in sorted(numbers)])} (counted from 0)"


def _first(items: Sequence[str], most: int = 20) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)
