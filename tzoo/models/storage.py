"""A model folder: `config.json`, `model.safetensors` and any tokenizers."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.core.options import Options, choose, parse
from tzoo.core.outputs import Output
from tzoo.core.storage import read_versioned, replacing, write_json
from tzoo.data.history import SeenData
from tzoo.data.layout import Layout
from tzoo.data.preprocess import Preprocess
from tzoo.data.tokenizer import Tokenizer
from tzoo.models.base import Family, Model
from tzoo.models.lazy import LazyTensor, Weight, values_of, write_in_turn
from tzoo.models.metadata import Metadata, Origin, SpecialIds, TrainingData
from tzoo.models.migration import from_format_1
from tzoo.models.transfer import Trained, Weights
from tzoo.ops.shards import is_sharded

FORMAT = 2
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
HISTORY = "history.hashes"
_CARRIED = (
    *("special", "generation", "origin", "preprocess", "labels", "task"),
    *("trained_length", "trained_on", "target_scale", "layouts"),
    *("longest_target", "training_splits", "data_options"),
    *("prefix", "answering"),
)
_TOKENIZERS = ("tokenizer", "target_tokenizer")


class _Checkpoint(Options):
    """How to make a model's weights from the tensors of a run's checkpoint."""

    files: list[str]
    tied: dict[str, str]
    """The name that a shared weight is stored under, by each of its other names."""
    lora_scales: dict[str, float]
    """By the name of each linear map with an update."""


class _Stored(Options):
    model: dict[str, Any]
    special: SpecialIds
    generation: dict[str, Any]
    origin: Origin | None
    labels: tuple[str, ...] | None
    preprocess: Preprocess | None
    task: dict[str, Any] | None
    trained_length: PositiveInt | None
    trained_on: TrainingData | None
    target_scale: tuple[float, float] | None
    tokenizers: list[str]
    files: list[str]
    # Format 1 has none of these.
    layouts: tuple[Layout, ...] = ()
    longest_target: PositiveInt | None = None
    training_splits: tuple[str, ...] = ()
    data_options: dict[str, Any] = {}  # noqa: RUF012
    prefix: str = ""
    answering: dict[str, Any] = {}  # noqa: RUF012
    checkpoint: _Checkpoint | None = None


def _saved_files(folder: Path) -> list[str]:
    return [CONFIG, *_read(folder).files]


SAVED_MODEL = Output("a saved model", _saved_files, is_folder=True)


def save(model: Model, folder: str | Path) -> Path:
    """Writes `model`, all or nothing. It replaces an earlier saved model, and nothing else."""
    folder = Path(folder).expanduser()
    SAVED_MODEL.check(folder)
    meshes = [weight.device_mesh for weight in model.parameters() if is_sharded(weight)]  # type: ignore[attr-defined]
    write(model, folder, writes=not meshes or meshes[0].get_rank() == 0)
    return folder


def write(model: Model, folder: Path, writes: bool = True) -> None:
    """Saves into a place that the caller owns, as a run does in its own folder.

    All ranks of a sharded model call this together, and one of them `writes`.
    """
    if not any(map(is_sharded, model.parameters())):
        if writes:
            with _draft(model, folder) as draft:
                write_weights(plain_weights(model), draft / WEIGHTS, folder)
        return
    plain = _plain(model.state_dict(), _lora_scales(model))
    # The widest types first, so that every tensor is aligned in the file.
    weights = dict(sorted(plain.items(), key=lambda item: -item[1].dtype.itemsize))
    values = map(values_of, weights.values())
    try:
        if writes:
            with _draft(model, folder) as draft:
                write_in_turn(weights, values, draft / WEIGHTS)
    finally:
        deque(values, maxlen=0)  # every rank takes part in every gather, even if the disk fails


@contextmanager
def _draft(model: Model, folder: Path) -> Iterator[Path]:
    with replacing(folder) as draft:
        draft.mkdir()
        yield draft
        _describe(model, draft, folder)


def describe_checkpoint(model: Model, folder: Path, files: list[str]) -> None:
    """Makes a folder load as a model, if its `files` hold each weight once, as `model/NAME`."""
    first: dict[int, str] = {}
    names = {k: first.setdefault(id(v), k) for k, v in model.state_dict(keep_vars=True).items()}
    layout = {
        "files": files,
        "tied": {name: stored for name, stored in names.items() if name != stored},
        "lora_scales": _lora_scales(model),
    }
    _describe(model, folder, folder, checkpoint=layout)


def _describe(model: Model, draft: Path, folder: Path, **more: Any) -> None:
    """Writes all but the weights into `draft`, which is to become `folder`."""
    if model.history:
        hashes = {name: torch.tensor(each) for name, each in model.history.arrays().items()}
        write_weights(hashes, draft / HISTORY, folder)
    tokenizers = [name for name in _TOKENIZERS if getattr(model, name)]
    for name in tokenizers:
        getattr(model, name).save(draft, name)
    stored = {
        "model": model.options.dump(),
        "special": asdict(model.special),
        "generation": model.generation,
        "origin": model.origin and asdict(model.origin),
        "labels": model.labels,
        "preprocess": model.preprocess and model.preprocess.dump(),
        "task": model.task,
        "trained_length": model.trained_length,
        "trained_on": model.trained_on and asdict(model.trained_on),
        "target_scale": model.target_scale,
        "layouts": [*map(asdict, model.layouts)],
        "longest_target": model.longest_target,
        "training_splits": model.training_splits,
        "data_options": model.data_options,
        "prefix": model.prefix,
        "answering": model.answering,
        "tokenizers": tokenizers,
        "files": sorted(file.name for file in draft.iterdir()),
    }
    write_json(draft / CONFIG, stored | more, FORMAT)


def read(folder: str | Path) -> Trained:
    """A saved model, whose weights are read only when it is loaded."""
    folder = Path(folder).expanduser()
    stored = _read(folder)
    carried = {name: getattr(stored, name) for name in _CARRIED}
    for name in set(_TOKENIZERS) & set(stored.tokenizers):
        carried[name] = Tokenizer.load(folder, name)
    if HISTORY in stored.files:
        carried["history"] = _read_history(folder / HISTORY)
    options = choose("model", stored.model, folder / CONFIG)
    return Trained(folder, options, Metadata(**carried), partial(_weights, folder, stored))


def _weights(folder: Path, stored: _Stored, _: Family) -> Weights:
    if not (layout := stored.checkpoint):
        return Weights(read_weights(folder / WEIGHTS))
    try:
        held = _read_shards([folder / Path(name).name for name in layout.files])
        state = {k.removeprefix("model/"): v for k, v in held.items() if k.startswith("model/")}
        state |= {name: state[first] for name, first in layout.tied.items()}
        return Weights(_plain(state, layout.lora_scales))
    except KeyError as error:
        raise TzooError(f"{folder}: its files lack {error}. Restore it from a copy.") from None


def _read_shards(files: list[Path]) -> dict[str, Weight]:
    """The tensors that torch.distributed.checkpoint wrote, with each rank's rows joined."""
    pieces: dict[str, dict[tuple[int, ...], Tensor]] = defaultdict(dict)
    for file in files:
        tensors = read_weights(file)
        with safe_open(file, "pt") as opened:
            places = json.loads((opened.metadata() or {})["DCP_SHARDING_INFO"])
        for name, piece in tensors.items():
            pieces[name][*places[name]["saved_offsets"], piece.numel()] = piece
    ordered = {name: tuple(rows[start] for start in sorted(rows)) for name, rows in pieces.items()}
    return {
        name: LazyTensor(lambda *parts: torch.cat(parts), rows) if rows[1:] else rows[0]
        for name, rows in ordered.items()
    }


def _plain(state: Mapping[str, Weight], lora_scales: Mapping[str, float]) -> dict[str, Weight]:
    """Without what only training needs, and with LoRA's updates merged into copies."""
    plain = {name: weight for name, weight in state.items() if not name.startswith("scaffold.")}
    for name, scale in lora_scales.items():
        parts = tuple(plain.pop(f"{name}.{key}") for key in ("weight", "lora.a", "lora.b"))
        plain[f"{name}.weight"] = LazyTensor(partial(merged_lora, scale=scale), parts)
    return plain


@torch.no_grad()
def merged_lora(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """The weight with its low-rank update, in at least float32."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return weight.to(dtype).addmm(b.to(dtype), a.to(dtype), alpha=scale)


def load(folder: str | Path, dtype: torch.dtype | str | None = None, **overrides: Any) -> Model:
    """A saved model in eval mode. `overrides` swap blocks and keep the weights."""
    return read(folder).load(overrides, dtype)


def plain_weights(model: Model) -> dict[str, Tensor]:
    """Its state without what only training needs, with LoRA's updates merged into copies."""
    state = model.state_dict()
    plain = _plain(state, _lora_scales(model))
    return {name: values_of(weight).to(state[name].dtype) for name, weight in plain.items()}


def _lora_scales(model: Model) -> dict[str, float]:
    modules = model.named_modules(remove_duplicate=False)
    updates = ((name, getattr(module, "lora", None)) for name, module in modules)
    return {name: update.scale for name, update in updates if update is not None}


def read_weights(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise TzooError(f"{file}: unreadable ({error}). Restore it from a copy.") from None


def require_storable(weights: Mapping[str, Tensor], doubled: bool = False) -> None:
    """`doubled` says that they will be cast to 64 bits."""
    for name, value in weights.items():
        if value.dtype == torch.complex128 or (doubled and value.is_complex()):
            raise TzooError(
                f"{name}: safetensors files cannot hold complex128. Use torch.complex64, in a "
                "model of at most 32 bits."
            )


def write_weights(weights: Mapping[str, Tensor], file: Path, place: Path) -> None:
    require_storable(weights)
    plain, seen = {}, set()
    for name, value in weights.items():
        value = value.cpu().contiguous()
        memory = value.untyped_storage().data_ptr()
        # safetensors refuses shared memory. Loading ties such weights again.
        plain[name] = value.clone() if memory in seen else value
        seen.add(memory)
    # safetensors makes a private file. One that is made in the usual way shows the umask's mode.
    file.touch()
    mode = file.stat().st_mode
    try:
        save_file(plain, file, {"format": "pt"})
        file.chmod(mode)
    except SafetensorError as error:
        raise TzooError(f"{place}: cannot write the weights: {error}.") from None


def _read_history(file: Path) -> SeenData:
    try:
        return SeenData.from_arrays({name: it.numpy() for name, it in read_weights(file).items()})
    except (KeyError, ValueError):
        raise TzooError(f"{file}: tzoo did not write this. Restore it from a copy.") from None


def _read(folder: Path) -> _Stored:
    version, content = read_versioned(folder / CONFIG, FORMAT)
    stored = parse(_Stored, content, folder / CONFIG)
    return (
        stored if version > 1 else stored.model_copy(update={"model": from_format_1(stored.model)})
    )
