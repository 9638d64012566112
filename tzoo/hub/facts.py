"""The options that decide a model's outputs, in a form in which two models can be compared."""

from collections.abc import Mapping
from typing import Any

from tzoo.blocks.heads import ClassReadout
from tzoo.blocks.options import StackOptions
from tzoo.blocks.patterns.dense import Dense
from tzoo.blocks.positions.scaled_rotary import PartlySlowed
from tzoo.blocks.stack import Stack
from tzoo.core.options import Options
from tzoo.hub.architectures.base import FlatOptions
from tzoo.models.base import Model
from tzoo.models.encoder import Encoder
from tzoo.models.text import TextFamily
from tzoo.models.vit import Vit

# Options that `flat_options` spells out itself, or that matter only in training or to speed.
# Any other is compared as it is written, so that a new option is never dropped unseen.
_ACCOUNTED_FOR = {
    *("dim", "depth", "heads", "kv_heads", "head_dim", "attention", "positions", "feedforward"),
    *("norm", "final_norm", "attention_scale", "attention_dropout", "layer_groups"),
    *("head", "num_classes", "encoder", "decoder", "cls_token", "stem", "image_size", "channels"),
    *("patch_size", "max_length", "embedding_dim", "embedding_projection", "embedding_scale"),
    *("embedding_dropout", "init", "kernel", "stochastic_depth"),
    *("block", "projection", "modifiers"),
}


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
    if not options.num_classes:  # any other head is given its target
        facts.pop("decoder_reads_source", None)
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
            "max_length": options.length_limit or options.max_length or _scaled_length(options),
            "target_vocab_size": getattr(options, "target_vocab_size", None),
            "embedding_dim": options.embedding_width,
            "embedding_projection": embedding.projection is not None,
            "embedding_scale": any(map(options.scales_embeddings, stacks)),
            "embedding_dropout": embedding.dropout.p,
        }
    return facts


def _scaled_length(options: StackOptions) -> int | None:
    """The length that its rotary positions are scaled for, which a config must not contradict."""
    scaled = (it for it in options.positions if isinstance(it, PartlySlowed))
    return max((round(it.original_length * it.factor) for it in scaled), default=None)


def _stack_facts(stack: Stack) -> dict[str, Any]:
    options = stack.options
    written = {k: v for k, v in _as_written(options).items() if k in StackOptions.model_fields}
    mixers, feedforwards = (
        [
            _spelt_out(part.dump(), getattr(block, name, None))
            for part, block in zip(
                options.cycled(getattr(options, name)), stack.blocks, strict=True
            )
        ]
        for name in ("attention", "feedforward")
    )
    maps = (block.attention.qkv for block in stack.blocks if hasattr(block.attention, "qkv"))
    modifiers = [modifier.dump() for modifier in options.modifiers]
    return {
        **written,
        **{key: getattr(options, key) for key in ("dim", "depth", "heads")},
        **_by_layer("attention", mixers),
        **_by_layer("feedforward", feedforwards),
        **_by_layer("position", [part.dump() for part in options.cycled(options.positions)]),
        **_dotted("norm", options.norm.dump()),
        **_dotted("block", options.block.dump()),
        **_dotted("projection", _spelt_out(options.projection.dump(), next(maps, None))),
        "modifiers": " and ".join(it["type"] for it in modifiers) or "none",
        **_dotted("modifiers", {it["type"]: it for it in modifiers}),
        "kv_heads": options.key_heads,
        "head_dim": options.head_width,
        "layer_groups": options.distinct_layers,
        "final_norm": any(True for _ in stack.norm.parameters()),
        "attention_scale": options.score_scale,
        "attention_dropout": options.dropout_of_weights,
    }


def _spelt_out(part: dict[str, Any], module: Any) -> dict[str, Any]:
    """A part's options, with the values that its module took for those that were unset."""
    match part["type"]:
        case "mlp" | "gated" | "clamped_gated":
            return part | {"hidden": module.down.in_features}
        case "moe":
            inner = {"expert": module.experts[0], "shared": module.shared}
            own = {key: _spelt_out(part[key], it) for key, it in inner.items() if part[key]}
            return part | own | {"normalize": module.normalizes}
        case "gated_delta":
            (keys, _, values), (width, _, value_width) = module.input.sections, module.widths
            heads = {"heads": values // value_width, "key_heads": keys // width}
            return part | heads | {"head_dim": width, "value_dim": value_width}
        case "mamba2":
            return part | {"head_dim": module.widths[0]}
        case "latent" if hasattr(module, "down"):
            rank, rotated = module.down.sections
            return part | {"rank": rank, "rotary_dim": rotated, "value_dim": module.own_widths[1]}
    return part


def _as_written(options: Options) -> dict[str, Any]:
    return options.model_dump(mode="json", exclude=_ACCOUNTED_FOR)


def _dotted(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for key, value in options.items():
        dotted = f"{name}.{key}"
        facts |= _dotted(dotted, value) if isinstance(value, Mapping) else {dotted: value}
    return facts


def _by_layer(name: str, layers: list[dict[str, Any]]) -> dict[str, Any]:
    """One value where all layers agree, and else a list."""
    rows = [
        {key: tuple(it) if isinstance(it, list) else it for key, it in _dotted(name, layer).items()}
        for layer in layers
    ]
    columns = {key: [it.get(key) for it in rows] for key in {k: 0 for row in rows for k in row}}
    return {key: it[0] if it == it[:1] * len(it) else it for key, it in columns.items()}
