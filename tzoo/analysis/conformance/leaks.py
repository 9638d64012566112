"""The quick checks for leaks that users' parts pass before they are trained."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch

from tzoo.analysis.conformance import isolation
from tzoo.analysis.conformance.samples import VOCABULARY, Inapplicable, Violation, violation_in
from tzoo.analysis.conformance.subjects import SHORT, Subject
from tzoo.analysis.memory import within_memory
from tzoo.core.errors import TzooError
from tzoo.core.options import Part
from tzoo.core.process import preserved
from tzoo.models.base import Family

Test = Callable[[Subject, int], None]

LEAKS: dict[str, tuple[Test, str]] = {
    "future": (isolation.future, "sees later tokens"),
    "padding": (partial(isolation.padding, scoring=True), "depends on padding or on other rows"),
    "packing": (partial(isolation.packing, scoring=True), "sees other documents of its row"),
}
NARROW = {"dim": 32, "heads": 2, "kv_heads": 2, "head_dim": 16, "embedding_dim": 16}
MOST_LAYERS = 4
LONG = 150  # more than a chunk of 128
# The keys under which a family keeps the options of one of its stacks.
SIDES = ("encoder", "decoder", "image", "text")


def refuse_leaks(options: Family, tolerated: Collection[str] = ()) -> list[str]:
    """Raises `TzooError` if a user's part makes this model read what it may not.

    For the `tolerated` ones of `LEAKS`, it returns the message instead. The model is made small,
    and keeps all of its parts and their options.
    """
    own = options.users_parts
    if not own:
        return []
    with preserved(), within_memory(f"{_names(own)} cannot be checked", "Make it smaller."):
        for subject in _small_models(options):
            leaks, crashes = _try(own, subject, tolerated)
            if not crashes:
                return leaks
    name, crash = next(iter(crashes.items()))
    if isinstance(crash.__cause__, TzooError) and name not in tolerated:
        raise crash.__cause__
    message = (
        f"{_names(own)} cannot be checked for leaks ({', '.join(crashes)}). {crash.explanation}. "
        "Mend it, and try it with `tzoo check`."
    )
    # The checks run on the CPU, where a part with a CUDA kernel of its own cannot.
    if name in tolerated or (tolerated and torch.cuda.is_available()):
        return [*leaks, message]
    raise TzooError(message)


def _try(
    own: list[Part], subject: Subject, tolerated: Collection[str]
) -> tuple[list[str], dict[str, Violation]]:
    """Raises at a leak that is not tolerated. Gives the others, and the checks that crashed."""
    leaks, crashes = [], {}
    past_prefix = (subject.options.prefix_length or 0) + SHORT
    lengths = sorted({past_prefix, max(past_prefix, subject.longest)})
    for name, (test, _) in LEAKS.items():
        for length in [SHORT] if subject.options.images else lengths:
            if not (violation := _violation(test, subject, length)):
                continue
            if violation.__cause__:
                crashes[name] = violation
                break
            if message := _blame(own, subject, length, name, violation):
                if name not in tolerated:
                    raise TzooError(message)
                leaks.append(message)
                break
    return leaks, crashes


def _small_models(options: Family) -> Iterator[Subject]:
    """Yields ever larger test models, since a part may need the real width or float32."""
    whole = options.dump() | {"quantization": None}
    if whole.get("target_vocab_size"):
        whole["target_vocab_size"] = VOCABULARY
    listed = (len(value) for stack in options.stacks for _, value in stack if type(value) is tuple)
    shallow = {"depth": max(MOST_LAYERS, *listed)}
    for limits, length in [(NARROW | shallow, LONG), (shallow, SHORT), ({}, SHORT)]:
        for dtype in (torch.float64, torch.float32):
            try:
                subject = Subject(_within(whole, limits), length, dtype=dtype)
            except TzooError:
                break
            yield subject


def _within(document: dict[str, Any], limits: dict[str, int]) -> dict[str, Any]:
    sizes = {key: min(document[key], most) for key, most in limits.items() if document.get(key)}
    sides = (key for key in SIDES if isinstance(document.get(key), dict))
    return document | sizes | {side: _within(document[side], limits) for side in sides}


def _violation(test: Test, subject: Subject, length: int) -> Violation | None:
    try:
        return violation_in(partial(test, subject, length))
    except Inapplicable:
        return None


def _blame(
    own: list[Part], subject: Subject, length: int, name: str, violation: Violation
) -> str | None:
    """Names the guilty, unless built-in parts do the same by design, as hops between rows do."""
    test, fault = LEAKS[name]

    def leaks_without(parts: list[Part]) -> bool:
        try:
            rest = Subject(_without(subject.document, parts), subject.length, dtype=subject.dtype)
        except TzooError:
            return False
        found = _violation(test, rest, length)
        return bool(found and not found.__cause__)

    family = [part for part in own if isinstance(part, Family)]
    inner = [part for part in own if not isinstance(part, Family)]
    if not inner or leaks_without(inner):
        guilty: list[Part] = [*family]
    else:
        alone = (p for p in inner if leaks_without([q for q in inner if q.entry() != p.entry()]))
        guilty = list(alone) or inner
    if not guilty:
        return None
    return (
        f"{_names(guilty)} {fault} in this model, which makes its scores wrong. {violation} "
        f"Mend it, and try it with `tzoo check {guilty[0].entry().name} --only {name}`."
    )


def _without(document: Any, parts: list[Part]) -> Any:
    """Removes `parts` from a config, so that the default or the rest of a list applies."""
    names = [part.entry().name for part in parts]

    def kept(value: Any) -> bool:
        if isinstance(value, list) and value:
            return any(map(kept, value))
        return (value.get("type") if isinstance(value, dict) else value) not in names

    if isinstance(document, list):
        return [_without(item, parts) for item in document if kept(item)]
    if isinstance(document, dict):
        return {key: _without(it, parts) for key, it in document.items() if kept(it)}
    return document


def _names(parts: list[Part]) -> str:
    return " and ".join(dict.fromkeys(f"{part.kind} '{part.entry().name}'" for part in parts))
