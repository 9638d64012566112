"""Finds the architecture of `transformers` that computes the same function as a model."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tzoo.blocks.heads import ClassReadout
from tzoo.core.errors import TzooError
from tzoo.hub.architectures import ARCHITECTURES
from tzoo.hub.architectures.base import Architecture, Config, FlatOptions, by_layer
from tzoo.hub.facts import flat_options
from tzoo.hub.pretrained import options_from
from tzoo.models.base import Model
from tzoo.models.dual_encoder import DualEncoder
from tzoo.models.storage import plain_weights
from tzoo.models.transfer import skeleton

# These change no output of a trained model, or show in its weights, which are compared too.
_UNCOMPARED = (
    r"(decoder\.)?(bias|position\.extend|(attention_|embedding_|feedforward\..*|head\.)?dropout)"
    r"|(head|stem|projection)\.bias|feedforward\.(balance|bias_rate)|max_length|token_types|pad"
)


class Counterpart(NamedTuple):
    architecture: Architecture
    config: dict[str, Any]
    outline: Model
    """What loading that config would build."""


def find(model: Model) -> Counterpart:
    """The model's own architecture if it still fits, and else the first that does."""
    if isinstance(model.options, DualEncoder):
        raise TzooError("a dual_encoder is not exported to transformers. Keep it with tzoo.save.")
    facts, origin = flat_options(model), model.origin and model.origin.model_type
    candidates = [each for each in ARCHITECTURES if each.constants["type"] == facts["type"]]
    misses: list[tuple[bool, bool, int, int, dict[str, Any]]] = []
    for architecture in sorted(candidates, key=lambda each: each.model_type != origin):
        faults = _differences(facts, architecture.constants, architecture.unread)
        for key, known in {**architecture.choices, "head.type": architecture.heads}.items():
            if not set(by_layer(facts, key)) <= set(known):
                faults[key] = " or ".join(known)
        other_parts = bool(faults)
        if not other_parts:
            try:
                counterpart = _round_trip(architecture, model, facts)
            except TzooError as error:  # its options fit one by one, but not together
                faults = {"config": f"refused ({error})"}
            else:
                theirs = flat_options(counterpart.outline)
                faults = _differences(facts, theirs, architecture.unread)
                if not (faults := faults or _unmatched_weight(model, counterpart.outline)):
                    return counterpart
        misses.append(
            (architecture.model_type != origin, other_parts, len(faults), len(misses), faults)
        )
        faults["architecture"] = architecture.model_type
    if not misses:
        raise TzooError(f"the family '{facts['type']}' has no counterpart in transformers.")
    faults = min(misses)[-1]
    nearest = faults.pop("architecture")
    raise TzooError(
        f"this model has no counterpart in transformers. The nearest is '{nearest}', but:\n"
        + "".join(
            f"  {key.removesuffix('.type')}: {facts.get(key, 'present')} here, {there} there\n"
            for key, there in faults.items()
        )
        + "Change those options, or keep the model in tzoo's own format with tzoo.save."
    )


def as_config(architecture: Architecture, values: Mapping[str, Any]) -> Config:
    place = f"transformers' {architecture.model_type}"
    return Config(place, {**architecture.defaults, **values}, holds=lambda name: False)


def _round_trip(architecture: Architecture, model: Model, facts: FlatOptions) -> Counterpart:
    config = architecture.config(facts)
    if isinstance(model.head, ClassReadout) and model.predicts != "spans":
        names = model.labels or [f"LABEL_{i}" for i in range(model.options.num_classes or 0)]
        config["id2label"] = {str(index): name for index, name in enumerate(names)}
        config["label2id"] = {name: index for index, name in enumerate(names)}
    options = options_from(architecture, as_config(architecture, config), facts["head.type"])
    return Counterpart(architecture, config, skeleton(options))


def _differences(ours: FlatOptions, theirs: FlatOptions, unread: str) -> dict[str, Any]:
    """Their values where ours differ. A block of another type is one difference."""
    faults: dict[str, Any] = {}
    for key, value in theirs.items():
        own = ours.get(key)
        floats = isinstance(own, float) and isinstance(value, float)
        same = math.isclose(own, value, rel_tol=1e-7) if floats else own == value  # type: ignore[arg-type]
        explained = any(key.startswith(f"{it.removesuffix('.type')}.") for it in faults)
        if not (same or explained or re.fullmatch(f"{_UNCOMPARED}|{unread}", key)):
            faults[key] = value
    return faults


def _unmatched_weight(model: Model, outline: Model) -> dict[str, str]:
    """Returns a weight that only one model has. A bias or type table that we lack is just zero."""
    ours, theirs = plain_weights(model).keys(), outline.state_dict().keys()
    needed = (name for name in theirs - ours if not name.endswith((".bias", ".types.weight")))
    strays = sorted(ours - theirs) + sorted(needed)
    return {name: "absent" if name in ours else "needed" for name in strays[:1]}
