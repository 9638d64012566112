"""Writes a model as a folder that `transformers` loads."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.core.outputs import Output, content_hash, unedited
from tzoo.hub import counterparts, sentence_modules, tokenizer_export
from tzoo.hub.image_processors import preprocessor_config
from tzoo.hub.pretrained import special_keys
from tzoo.hub.tokenizer_files import require_class
from tzoo.hub.usage import usage_keys
from tzoo.models.base import Model
from tzoo.models.multi_label import label_threshold
from tzoo.models.storage import WEIGHTS, plain_weights, write_weights

_MANIFEST = "tzoo_export"
_COARSEST_STEP = 0.01  # of a regression's outputs, in deviations of its targets
# Options of generation that `transformers` would read and ignore.
_OURS_ALONE = ("context", "seed", "regex", "json_schema")


def _exported_files(folder: Path) -> set[str]:
    config = json.loads((folder / "config.json").read_bytes())
    listed = config.pop(_MANIFEST)["files"]
    if isinstance(listed, list):  # format 1 has no hashes
        return set(listed)
    # The config holds the hashes, so its own is that of the rest of it.
    intact = listed["config.json"] == content_hash(_json(config).encode())
    return unedited(folder, listed | {"config.json": None} if intact else listed)


def _json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


EXPORT = Output("an earlier export as it was written", _exported_files, is_folder=True)


def export(model: Model, folder: str | Path) -> Path:
    """Writes all or nothing. It replaces an earlier export if unedited, and nothing else."""
    folder = Path(folder).expanduser()
    if model.options.quantization:
        raise TzooError("transformers reads no int8 model. Export the float one, or export ONNX.")
    counterpart = counterparts.find(model)
    documents = _documents(model, counterpart)
    if model.tokenizer and counterpart.architecture.imposes_tokenizer:
        require_class(model.tokenizer, counterpart.architecture)
    texts = tokenizer_export.for_transformers(model, model.tokenizer) if model.tokenizer else {}
    texts |= {name: _json(content) for name, content in documents.items()}
    files = {WEIGHTS: None} | {name: content_hash(text.encode()) for name, text in texts.items()}
    manifest = {_MANIFEST: {"format": 2, "files": files}}
    texts["config.json"] = _json(documents["config.json"] | manifest)
    with EXPORT.writing(folder) as draft:
        write_weights(_weights(model, counterpart), draft / WEIGHTS, folder)
        for name, text in texts.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(text.encode())
    return folder


def _weights(model: Model, counterpart: counterparts.Counterpart) -> dict[str, Tensor]:
    architecture, values, outline = counterpart
    config, head = counterparts.as_config(architecture, values), model.options.head.entry().name
    state, weights = plain_weights(model), {}
    pieces: dict[str, list[tuple[Tensor, Tensor]]] = {}
    if model.target_scale:
        state |= unscaled_head(state, *model.target_scale)
    prefix = f"{architecture.prefix}." if architecture.prefix and head != "none" else ""
    for ours, empty in outline.state_dict().items():
        weight = state[ours] if ours in state else next(iter(state.values())).new_zeros(empty.shape)
        theirs = architecture.names(ours, head, config)
        module: Any = outline.get_submodule(ours.rpartition(".")[0])
        parts = weight.split(module.sections) if len(theirs) > 1 else [weight]
        for index, (name, part) in enumerate(zip(theirs, parts, strict=True)):
            full = prefix + name if architecture.in_body(name) else name
            weights[full] = architecture.to_theirs(ours, part, config)
            if rows := architecture.rows(ours, index, config):
                pieces.setdefault(full, []).append((weights[full], rows.chosen))
    for name, found in pieces.items():
        stacked, places = (torch.cat(column) for column in zip(*found, strict=True))
        weights[name] = stacked[places.argsort()]
    if head == "lm" and not values["tie_word_embeddings"]:
        # Without the tie, `transformers` also keeps the output's bias under both of its names.
        biases = {a: name for a, name in architecture.aliases.items() if name.endswith("bias")}
        weights |= {alias: weights[name].clone() for alias, name in biases.items()}
    return weights


def unscaled_head(state: dict[str, Tensor], mean: float, deviation: float) -> dict[str, Tensor]:
    """Folds the targets' mean and deviation into a regression's output layer."""
    weight, bias = "head.output.weight", "head.output.bias"
    if bias not in state:
        raise TzooError(
            "this regression head has no bias to hold the mean of its targets. Export ONNX, or "
            "train it with task.standardize=false."
        )
    if abs(mean) * torch.finfo(torch.float32).eps > deviation * _COARSEST_STEP:
        raise TzooError(
            f"this regression's targets lie near {mean:.10g} and differ by about {deviation:.3g}, "
            "which the float32 of transformers would round away. Export ONNX, or subtract an "
            "offset from the targets."
        )
    return {weight: state[weight].float() * deviation, bias: state[bias].float() * deviation + mean}


def _documents(model: Model, counterpart: counterparts.Counterpart) -> dict[str, dict[str, Any]]:
    options, special = model.options, model.special
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    config = counterpart.config | _usage(model) | usage_keys(model) | {"dtype": dtype}
    if options.images:
        documents = {"config.json": config}
        if model.preprocess:
            documents["preprocessor_config.json"] = preprocessor_config(model.preprocess)
        return documents
    ids = {key: getattr(special, role) for role, key in special_keys(options).items()}
    documents = {"config.json": ids | config}
    if model.predicts == "states":
        documents |= sentence_modules.exported_files(model)
    if options.causal and options.head.entry().name == "lm":
        if ignored := [key for key in _OURS_ALONE if model.generation.get(key) is not None]:
            raise TzooError(
                f"model.generation: transformers would ignore '{ignored[0]}'. Delete it there."
            )
        documents["generation_config.json"] = ids | model.generation
    return documents


def _usage(model: Model) -> dict[str, Any]:
    """The keys of the config that say how the model is used."""
    keys = dict(model.origin.extras) if model.origin else {}
    keys.pop(sentence_modules.KEY, None)  # they are files of their own
    name, classes = keys.pop("id2label", None), model.options.num_classes
    if name and classes == 1 and model.task is None:  # the checkpoint's own output
        return keys | {"id2label": name, "label2id": {name["0"]: 0}}
    # These describe the output layer that the checkpoint had.
    for key in ("problem_type", "sentence_transformers", "sbert_ce_default_activation_function"):
        keys.pop(key, None)
    if model.options.head.entry().name == "classifier":
        # Without it, a pipeline would put a single output through a sigmoid.
        keys["problem_type"] = "regression" if classes == 1 else "single_label_classification"
        if label_threshold(model) is not None:
            keys["problem_type"] = "multi_label_classification"
    return keys
