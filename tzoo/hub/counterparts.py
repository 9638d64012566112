"""Finds the architecture of `transformers` that computes the same function as a model."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tzoo.blocks.heads import ClassReadout
from tzoo.blocks.options import StackOptions
from tzoo.blocks.patterns.dense import Dense
from tzoo.blocks.stack import Stack
from tzoo.core.errors import TzooError
from tzoo.core.options import Options
from tzoo.hub.architectures import ARCHITECTURES
from tzoo.hub.architectures.base import Architecture, Config, FlatOptions
from tzoo.hub.pretrained import options_from
from tzoo.models.base import Model
from tzoo.models.dual_encoder import DualEncoder
from tzoo.models.encoder import Encoder
from tzoo.models.storage import plain_weights
from tzoo.models.text import TextFamily
from tzoo.models.transfer import skeleton
from tzoo.models.vit import Vit

# These change no output of a trained model, or show in its weights, which are compared too.
_UNCOMPARED = (
    r"(decoder\.)?(bias|position\.extend|(attention_|embedding_|feedforward\.|head\.)?dropout)"
    r"|(head|stem)\.bias|max_length|token_types|pad"
)
# Options that `flat_options` spells out itself, or that matter only in training or to speed.
# Any other is compared as it is written, so that a new option is never dropped unseen.
_ACCOUNTED_FOR = {
    *("dim", "depth", "heads", "kv_heads", "head_dim", "attention", "positions", "feedforward"),
    *("norm", "final_norm", "attention_scale", "attention_dropout", "layer_groups"),
    *("head", "num_classes", "encoder", "decoder", "cls_token", "stem", "image_size", "channels"),
    *("patch_size", "max_length", "embedding_dim", "embedding_projection", "embedding_scale"),
    *("embedding_dropout", "init", "kernel", "stochastic_depth"),
}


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
    misses: list[tuple[bool, int, int, dict[str, Any]]] = []
    for architecture in sorted(candidates, key=lambda each: each.model_type != origin):
        faults = _differences(facts, architecture.constants)
        if facts["head.type"] not in architecture.heads:
            faults["head.type"] = " or ".join(architecture.heads)
        if not faults:
            counterpart = _round_trip(architecture, model, facts)
            faults = _differences(facts, flat_options(counterpart.outline))
            faults = faults or _unmatched_weight(model, counterpart.outline)
        if not faults:
            return counterpart
        misses.append((architecture.model_type != origin, len(faults), len(misses), faults))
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


def flat_options(model: Model) -> FlatOptions:
    """The options that decide the outputs, made explicit so that equal models compare equal."""
    options = model.options
    stacks = [module for module in model.children() if isinstance(module, Stack)]
    facts: dict[str, Any] = {"type": options.entry().name, "pad": model.special.pad}
    in_stacks = StackOptions.model_fields.keys()
    facts |= {key: value for key, value in _as_written(options).items() if key not in in_stacks}
    facts |= _stack_facts(stacks[0])
    for stack in stacks[1:]:
        facts |= _dotted("decoder", _stack_facts(stack))
    facts |= _dotted("head", options.head.dump())
    if isinstance(model.head, ClassReadout):
        facts |= {"head.pooling": model.head.pooling, "head.dropout": model.head.dropout.p}
    if isinstance(options, Vit):
        height, width = options.image_shape
        return facts | {
            "stem.type": options.stem.entry().name,
            "cls_token": options.has_cls,
            "image_size": height if height == width else (height, width),
            "patch_size": options.patch_size,
            "channels": options.channels or 3,
        }
    if isinstance(options, Encoder):
        sparse = not all(isinstance(mixer, Dense) for mixer in options.attention)
        facts["cls_token"] = options.has_cls and sparse
    if isinstance(options, TextFamily):
        embedding: Any = model.get_submodule("embedding")
        facts |= {
            "max_length": options.length_limit or options.max_length,
            "target_vocab_size": getattr(options, "target_vocab_size", None),
            "embedding_dim": options.embedding_width,
            "embedding_projection": embedding.projection is not None,
            "embedding_scale": any(map(options.scales_embeddings, stacks)),
            "embedding_dropout": embedding.dropout.p,
        }
    return facts


def _stack_facts(stack: Stack) -> dict[str, Any]:
    options = stack.options
    written = {k: v for k, v in _as_written(options).items() if k in StackOptions.model_fields}
    modules: list[Any] = [getattr(block, "feedforward", None) for block in stack.blocks]
    feedforwards = [
        part.dump() | ({"hidden": module.down.in_features} if hasattr(module, "down") else {})
        for part, module in zip(options.cycled(options.feedforward), modules, strict=True)
    ]
    return {
        **written,
        **{key: getattr(options, key) for key in ("dim", "depth", "heads")},
        **_by_layer("attention", [mixer.dump() for mixer in options.cycled(options.attention)]),
        **_by_layer("feedforward", feedforwards),
        **_by_layer("position", [part.dump() for part in options.cycled(options.positions)]),
        **_dotted("norm", options.norm.dump()),
        "kv_heads": options.key_heads,
        "head_dim": options.head_width,
        "layer_groups": options.distinct_layers,
        "final_norm": any(True for _ in stack.norm.parameters()),
        "attention_scale": options.attention_scale or options.head_width**-0.5,
        "attention_dropout": options.dropout_of_weights,
    }


def _as_written(options: Options) -> dict[str, Any]:
    return options.model_dump(mode="json", exclude=_ACCOUNTED_FOR)


def _dotted(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in options.items()}


def _by_layer(name: str, layers: list[dict[str, Any]]) -> dict[str, Any]:
    """One value where all layers agree, and else a list."""
    columns = {key: [layer.get(key) for layer in layers] for key in layers[0]}
    return _dotted(name, {k: v[0] if v == v[:1] * len(v) else v for k, v in columns.items()})


def _round_trip(architecture: Architecture, model: Model, facts: FlatOptions) -> Counterpart:
    config = architecture.config(facts)
    if isinstance(model.head, ClassReadout):
        names = model.labels or [f"LABEL_{i}" for i in range(model.options.num_classes or 0)]
        config["id2label"] = {str(index): name for index, name in enumerate(names)}
        config["label2id"] = {name: index for index, name in enumerate(names)}
    options = options_from(architecture, as_config(architecture, config), facts["head.type"])
    return Counterpart(architecture, config, skeleton(options))


def _differences(ours: FlatOptions, theirs: FlatOptions) -> dict[str, Any]:
    """Their values where ours differ. A block of another type is one difference."""
    faults = {}
    for key, value in theirs.items():
        own = ours.get(key)
        floats = isinstance(own, float) and isinstance(value, float)
        same = math.isclose(own, value, rel_tol=1e-7) if floats else own == value  # type: ignore[arg-type]
        block = f"{key.rpartition('.')[0]}.type"
        if not (same or re.fullmatch(_UNCOMPARED, key) or block in faults):
            faults[key] = value
    return faults


def _unmatched_weight(model: Model, outline: Model) -> dict[str, str]:
    """Returns a weight that only one model has. A bias or type table that we lack is just zero."""
    ours, theirs = plain_weights(model).keys(), outline.state_dict().keys()
    needed = (name for name in theirs - ours if not name.endswith((".bias", ".types.weight")))
    strays = sorted(ours - theirs) + sorted(needed)
    return {name: "absent" if name in ours else "needed" for name in strays[:1]}
