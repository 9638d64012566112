"""Writes a model as a folder that `transformers` loads."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.core.storage import replacing
from tzoo.hub import counterparts
from tzoo.hub.pretrained import special_keys
from tzoo.hub.processors import preprocessor_config, tokenizer_config
from tzoo.models.base import Model
from tzoo.models.storage import WEIGHTS, plain_weights, refuse_to_destroy, write_weights

_MANIFEST = "tzoo_export"


def export(model: Model, folder: str | Path) -> Path:
    """Writes all or nothing. It replaces an earlier export, and nothing else."""
    folder = Path(folder).expanduser()
    if model.options.quantization:
        raise TzooError("transformers reads no int8 model. Export the float one, or export ONNX.")
    counterpart = counterparts.find(model)
    refuse_to_destroy(folder, _earlier_export(folder), "an earlier export")
    weights, documents = _weights(model, counterpart), _documents(model, counterpart)
    with replacing(folder) as draft:
        draft.mkdir()
        write_weights(weights, draft / WEIGHTS, folder)
        if model.tokenizer:
            (draft / "tokenizer.json").write_text(model.tokenizer.backend.to_str(), "utf-8")
        files = sorted([*documents, *(file.name for file in draft.iterdir())])
        documents["config.json"][_MANIFEST] = {"format": 1, "files": files}
        for name, content in documents.items():
            text = json.dumps(content, indent=2, ensure_ascii=False)
            (draft / name).write_text(text + "\n", "utf-8")
    return folder


def _earlier_export(folder: Path) -> list[str]:
    try:
        return json.loads((folder / "config.json").read_bytes())[_MANIFEST]["files"]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _weights(model: Model, counterpart: counterparts.Counterpart) -> dict[str, Tensor]:
    architecture, values, outline = counterpart
    config, head = counterparts.as_config(architecture, values), model.options.head.entry().name
    state, weights = plain_weights(model), {}
    if model.target_scale:
        state |= _unscaled_head(state, *model.target_scale)
    prefix = f"{architecture.prefix}." if architecture.prefix and head != "none" else ""
    for ours, empty in outline.state_dict().items():
        weight = state[ours] if ours in state else next(iter(state.values())).new_zeros(empty.shape)
        theirs = architecture.names(ours, head, config)
        module: Any = outline.get_submodule(ours.rpartition(".")[0])
        parts = weight.split(module.sections) if len(theirs) > 1 else [weight]
        for name, part in zip(theirs, parts, strict=True):
            full = prefix + name if architecture.in_body(name) else name
            weights[full] = architecture.to_theirs(ours, part, config)
    if head == "lm" and not values["tie_word_embeddings"]:
        # Without the tie, `transformers` also keeps the output's bias under both of its names.
        biases = {a: name for a, name in architecture.aliases.items() if name.endswith("bias")}
        weights |= {alias: weights[name].clone() for alias, name in biases.items()}
    return weights


def _unscaled_head(state: dict[str, Tensor], mean: float, deviation: float) -> dict[str, Tensor]:
    """A regression's last layer, which gives the data's units by itself."""
    weight, bias = "head.output.weight", "head.output.bias"
    if bias not in state:
        raise TzooError(
            "this regression head has no bias to hold the mean of its targets. Export ONNX, or "
            "train it with task.standardize=false."
        )
    return {weight: state[weight].float() * deviation, bias: state[bias].float() * deviation + mean}


def _documents(model: Model, counterpart: counterparts.Counterpart) -> dict[str, dict[str, Any]]:
    options, special = model.options, model.special
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    if options.images:
        documents = {"config.json": counterpart.config | {"dtype": dtype}}
        if model.preprocess:
            documents["preprocessor_config.json"] = preprocessor_config(model.preprocess)
        return documents
    ids = {key: getattr(special, role) for role, key in special_keys(options).items()}
    documents = {"config.json": ids | counterpart.config | {"dtype": dtype}}
    if options.causal and options.head.entry().name == "lm":
        documents["generation_config.json"] = ids | model.generation
    if model.tokenizer:
        typed = getattr(options, "token_types", 0) > 1
        limit = options.length_limit
        documents["tokenizer_config.json"] = tokenizer_config(model.tokenizer, typed, limit)
    return documents
