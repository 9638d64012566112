"""How a checkpoint of sentence-transformers makes one vector of a text's hidden states."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from tzoo.core.errors import TzooError
from tzoo.hub.checkpoint import Checkpoint
from tzoo.models.metadata import Metadata

KEY = "sentence_files"
"""Among an origin's extras: the content of each of that library's files, by its path."""

_MODULES, _MODEL, _TRANSFORMER = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
# Older files have a flag for each mode, and join the vectors in this order.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The transformer's settings of which only this value is honoured. Any other must be empty.
_PLAIN = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_READ = ("max_seq_length", "do_lower_case", "unpad_inputs")


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    """Their vectors are joined."""
    normalize: bool = False
    length: int | None = None
    lower: bool = False
    prompt: str = ""
    dimensions: int | None = None


def read_files(checkpoint: Checkpoint) -> dict[str, Any]:
    """They are interpreted only by `pooling_of`, since a model loads whatever they say."""
    if not (modules := checkpoint.json(_MODULES, list)):
        return {}
    paths = [_MODEL, _TRANSFORMER, *filter(None, map(_config_path, modules))]
    return {_MODULES: modules} | {path: it for path in paths if (it := checkpoint.json(path))}


def trained_length(files: Mapping[str, Any]) -> int | None:
    return files.get(_TRANSFORMER, {}).get("max_seq_length")


def exported_files(model: Metadata) -> dict[str, Any]:
    """None for a chain with further weights, which are not kept."""
    files = _files(model)
    if not files or _chain(files)[2:] not in ([], ["Normalize"]):
        return {}
    known = {_MODULES, _MODEL, _TRANSFORMER, *map(_config_path, files[_MODULES])}
    return {path: content for path, content in files.items() if path in known}


def pooling_of(model: Metadata, causal: bool) -> Pooling:
    """Without such files, as in that library: the mean, or a causal model's last token."""
    if not (files := _files(model)):
        return Pooling(("lasttoken" if causal else "mean",))
    chain, about, reading = _chain(files), files.get(_MODEL, {}), files.get(_TRANSFORMER, {})
    if chain not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        _refuse(_MODULES, f"the modules {', '.join(chain)}")
    path = _config_path(files[_MODULES][1]) or _MODULES
    if not (config := files.get(path)):
        raise TzooError(f"{path}: this model's checkpoint lacks it. Download or restore it again.")
    modes = config.get("pooling_mode") or [it for key, it in _MODES.items() if config.get(key)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
    for mode in (mode for mode in modes if mode not in _MODES.values()):
        _refuse(path, f"pooling_mode: {mode}")
    for key, value in reading.items():
        if value and key not in _READ and value != _PLAIN.get(key):
            _refuse(_TRANSFORMER, f"{key}: {value}")
    prompt = (about.get("prompts") or {}).get(about.get("default_prompt_name")) or ""
    if prompt and not config.get("include_prompt", True):
        _refuse(path, "include_prompt: false")
    length, lower = trained_length(files), bool(reading.get("do_lower_case"))
    return Pooling(modes, len(chain) > 2, length, lower, prompt, about.get("truncate_dim"))


def _files(model: Metadata) -> Mapping[str, Any]:
    return model.origin.extras.get(KEY, {}) if model.origin else {}


def _chain(files: Mapping[str, Any]) -> list[str]:
    """The library's own modules by their class, which has moved between releases."""
    names = (str(module.get("type")) for module in files[_MODULES])
    return [
        it.rpartition(".")[2] if it.startswith("sentence_transformers.") else it for it in names
    ]


def _config_path(module: Mapping[str, Any]) -> str | None:
    """None unless the module has a folder directly inside the checkpoint's."""
    folder = str(module.get("path", ""))
    return f"{folder}/config.json" if folder.replace("_", "").isalnum() else None


def _refuse(file: str, what: str) -> NoReturn:
    raise TzooError(
        f"{file}: {what} would not be honoured, so these embeddings would differ from those of "
        "sentence-transformers. Use that library, or call the model for its hidden states."
    )
