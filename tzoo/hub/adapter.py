"""LoRA's updates as an adapter, which `peft` loads onto the checkpoint that they change."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.core.storage import replacing
from tzoo.hub import counterparts, sources, tokenizer_export
from tzoo.hub.export import unscaled_head
from tzoo.hub.facts import flat_options
from tzoo.models.base import Model
from tzoo.models.storage import write_weights
from tzoo.ops.shards import whole

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# An adapter brings its own head, and none of the rest changes what a trained model computes.
_FREE = r"head\..*|num_classes|decoder_reads_source|.*dropout"
# A span head has none, since peft's class for question answering drops `token_type_ids`.
_TASK_TYPES = {"classifier": "SEQ_CLS", "token_classifier": "TOKEN_CLS"}
# An adapter names modules as they are in memory, where `transformers` has renamed these.
_VISION_ATTENTION = {
    **{f"attention.attention.{it}": f"attention.{it[0]}_proj" for it in ("query", "key", "value")},
    "attention.output.dense": "attention.o_proj",
}
_RENAMED = {
    "dinov2": _VISION_ATTENTION,
    "vit": _VISION_ATTENTION
    | {"encoder.layer.": "layers.", "intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"},
}
# Our maps, by their names in a checkpoint, that no adapter can change.
_BEYOND_PEFT = {
    r"\.experts\.": "transformers keeps a layer's experts in one tensor",
    r"mixer\.out_proj": "peft does not adapt Mamba's output map",
    r"mlp\.weights_": "transformers divides DINOv2's gated map as it loads it",
}


class Adapter(NamedTuple):
    config: dict[str, Any]
    weights: dict[str, Tensor]
    texts: dict[str, str]
    """The tokenizer's files, if its chat template is not the checkpoint's."""

    def write(self, folder: Path) -> None:
        with replacing(folder) as draft:
            draft.mkdir()
            write_weights(self.weights, draft / WEIGHTS, folder)
            for name, text in {
                CONFIG: json.dumps(self.config, indent=2) + "\n",
                **self.texts,
            }.items():
                (draft / name).write_bytes(text.encode())


@torch.no_grad()
def adapter_of(model: Model, outline: Model, source: str) -> Adapter:
    """Raises if `peft` could not give the same model. All ranks of a sharded one call it together.

    `outline` is `model` on the meta device, and `source` the trained model that it began as.
    """
    start = sources.outline(source, **_without_foreign_head(source))
    before, after = flat_options(start), flat_options(outline)
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key) and not re.fullmatch(_FREE, key):
            raise TzooError(f"model.{key.removesuffix('.type')} differs from the checkpoint's")
    try:
        naming = _Naming(outline)
    except TzooError:
        raise TzooError("the model has no counterpart in transformers") from None
    updates, trained = _updates(model, naming), _trained_in_full(model, start, naming)
    first: Any = next(module.lora for module in outline.modules() if hasattr(module, "lora"))
    rank, scale = len(first.a), first.scale
    weights: dict[str, Tensor] = {}
    for module, (a, b) in updates.items():
        weights |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    heads = sorted({_head_module(theirs) for theirs, (_, in_head) in trained.items() if in_head})
    for theirs, (weight, _) in trained.items():
        module, _, leaf = theirs.rpartition(".")
        weights[f"{module}.base_layer.{leaf}" if module in updates else theirs] = weight
    ranks = {module: len(a) for module, (a, _) in updates.items() if len(a) != rank}
    name, _, revision = source.removeprefix(sources.HUB).partition("@")
    config = {
        "peft_type": "LORA",
        "task_type": _task_type(outline),
        "base_model_name_or_path": name if source.startswith(sources.HUB) else None,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": ranks,
        "alpha_pattern": {module: scale * wider for module, wider in ranks.items()},
        "target_modules": sorted(updates),
        "fan_in_fan_out": naming.architecture.model_type == "gpt2",
        "bias": "none" if all(in_head for _, in_head in trained.values()) else "all",
        "modules_to_save": heads or None,
        "inference_mode": True,
    }
    tokenizer, texts = outline.tokenizer, {}
    if tokenizer and start.tokenizer and tokenizer.config.extras != start.tokenizer.config.extras:
        texts = tokenizer_export.for_transformers(outline, tokenizer)
    return Adapter(config, {f"base_model.model.{k}": v for k, v in weights.items()}, texts)


def _without_foreign_head(source: str) -> dict[str, Any]:
    """A checkpoint whose own head the zoo lacks can only be opened with another."""
    try:
        sources.options_of(source)
    except TzooError:
        return {"head": "none"}
    return {}


class _Naming:
    """Where `transformers` keeps the rows of each of our weights."""

    def __init__(self, outline: Model) -> None:
        self.architecture, values, self.outline = counterparts.find(outline)
        self.config = counterparts.as_config(self.architecture, values)
        self.head = outline.options.head.entry().name

    def pieces(self, ours: str, rows: Tensor) -> list[tuple[str, Tensor]]:
        """By their name, `rows` at their places in that weight, with zeros in any others."""
        architecture, config = self.architecture, self.config
        names = architecture.names(ours, self.head, config)
        module: Any = self.outline.get_submodule(ours.rpartition(".")[0])
        found = []
        parts = rows.split(module.sections) if names[1:] else [rows]
        for index, (name, part) in enumerate(zip(names, parts, strict=True)):
            if placed := architecture.rows(ours, index, config):
                part = part.new_zeros(placed.total, *part.shape[1:]).index_copy(
                    0, placed.chosen, part
                )
            prefixed = architecture.prefix and self.head != "none" and architecture.in_body(name)
            for old, new in _RENAMED.get(architecture.model_type, {}).items():
                name = name.replace(old, new)
            found.append((f"{architecture.prefix}.{name}" if prefixed else name, part))
        return found


def _updates(model: Model, naming: _Naming) -> dict[str, tuple[Tensor, Tensor]]:
    """`A` and `B` by the name of each of their linear maps.

    The maps that we fuse, such as q, k and v, each get our `A` and their own rows of `B`. Where
    they fuse several of ours, the updates stand side by side, in one of a higher rank.
    """
    found: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for name, module in model.named_modules():
        if (update := getattr(module, "lora", None)) is None:
            continue
        for theirs in naming.architecture.names(f"{name}.weight", naming.head, naming.config):
            for pattern, reason in _BEYOND_PEFT.items():
                if re.search(pattern, theirs):
                    raise TzooError(
                        f"{reason}. Leave '{name}' and its like out of train.lora.targets"
                    )
        a, b = _values(update.a), _values(update.b)
        for theirs, rows in naming.pieces(f"{name}.weight", b):
            found[theirs.removesuffix(".weight")].append((a, rows))
    return {
        name: (torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], 1))
        for name, pairs in found.items()
    }


def _trained_in_full(model: Model, start: Model, naming: _Naming) -> dict[str, tuple[Tensor, bool]]:
    """By their name, the weights that are not the checkpoint's, and whether each is the head's."""
    own = {name: it for name, it in model.named_parameters() if ".lora." not in name}
    changed = {name for name, it in own.items() if it.requires_grad}
    if start.options.head != model.options.head or any(it.startswith("head.") for it in changed):
        changed |= {name for name in own if name.startswith("head.")}
    state = {name: _values(it) for name, it in own.items() if name in changed}
    if model.target_scale and "head.output.weight" in state:
        state |= unscaled_head(state, *model.target_scale)
    found: dict[str, tuple[Tensor, bool]] = {}
    for name, weight in state.items():
        if not ((in_head := name.startswith("head.")) or name.endswith(".bias")):
            raise TzooError(f"train.lora.train changes '{name}', which is no head and no bias")
        for theirs, part in naming.pieces(name, weight):
            found[theirs] = (part + found[theirs][0] if theirs in found else part), in_head
    return found


def _head_module(theirs: str) -> str:
    """`peft` copies a module named `classifier` whole, and then none inside of it."""
    return "classifier" if theirs.startswith("classifier.") else theirs.rpartition(".")[0]


def _values(parameter: Tensor) -> Tensor:
    return whole(parameter).detach().cpu()


def _task_type(outline: Model) -> str | None:
    options = outline.options
    if options.images:
        return None
    if options.causal and options.head.entry().name == "lm":
        return "SEQ_2_SEQ_LM" if options.interface == "seq2seq" else "CAUSAL_LM"
    return _TASK_TYPES.get(options.head.entry().name)
