"""Writes a model as ONNX, with what is needed to use it on raw text or images."""

import copy
import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from tzoo.core.errors import TzooError
from tzoo.core.outputs import Output, content_hash, unedited
from tzoo.core.storage import replacing
from tzoo.deploy.graphs import Graph, graphs_of
from tzoo.deploy.quantize import quantize
from tzoo.hub import tokenizer_export
from tzoo.hub.image_processors import preprocessor_config
from tzoo.models.base import Model

FORMAT = 2
SUFFIX = ".onnx"
# Format 1 does not list the files beside the model, but its inputs tell which it had.
_FORMAT_1_FILES = {
    "input_ids": ("tokenizer.json",),
    "decoder_input_ids": ("tokenizer.json", "target_tokenizer.json"),
    "pixel_values": ("preprocessor_config.json",),
    "cross.0.key": ("encoder.onnx",),
}


def export(
    model: Model, path: Path, cache: bool, int8: bool, inputs: Sequence[str]
) -> tuple[list[Path], float]:
    """Returns the files and the largest error in onnxruntime. None is written until all pass.

    A `path` without the suffix is a folder.
    """
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise TzooError(f"ONNX needs {missing[0]}. Install it: pip install 'tzoo[onnx]'.")
    file = path if path.suffix.lower() == SUFFIX else path / f"model{SUFFIX}"
    earlier = _earlier_files(file)
    output = Output("part of an earlier ONNX export of that name", lambda _: earlier)
    output.check(file)
    model = _in_float32(model)
    model = quantize(model) if int8 and not model.options.quantization else model
    graphs, documents = graphs_of(model, cache, inputs), _documents(model, file)
    places = [_beside(file, graph.part + SUFFIX) if graph.part else file for graph in graphs]
    same = {place for place, text in documents.items() if _holds(place, text)}
    for place in {*places, *documents} - same:
        output.check(place)
    names: dict[str, str | None] = dict.fromkeys(place.name for place in places)
    names |= {place.name: content_hash(text.encode()) for place, text in documents.items()}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{file.name}.", file.parent) as folder:
            drafts = [Path(folder, place.name) for place in places]
            difference = max(map(partial(_write_checked, names=names), graphs, drafts))
            for place, text in documents.items():
                Path(folder, place.name).write_bytes(text.encode())
            # The model's own file comes last, so that whoever sees it finds the others too.
            written = sorted(Path(folder).iterdir(), key=lambda draft: draft.name == file.name)
            for draft in written:
                if draft.name not in names:  # a large model's weights take a file of their own
                    output.check(file.with_name(draft.name))
            for draft in written:
                with replacing(file.with_name(draft.name)) as final:
                    draft.rename(final)
            for stale in earlier - {draft.name for draft in written}:
                file.with_name(stale).unlink(missing_ok=True)
    except OSError as error:
        raise TzooError(f"{file}: cannot write: {error.strerror or error}.") from error
    return [file.with_name(draft.name) for draft in reversed(written)], difference


def _earlier_files(file: Path) -> set[str]:
    """The names of the files of the export at `file`; none if tzoo did not write it."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        content = onnx.load(file, "protobuf", load_external_data=False)
        facts = json.loads({each.key: each.value for each in content.metadata_props}["tzoo"])
    except (OSError, DecodeError, KeyError, ValueError):
        return set()
    inputs = {each.name for each in content.graph.input}
    implied = (name for key in inputs & _FORMAT_1_FILES.keys() for name in _FORMAT_1_FILES[key])
    listed = facts.get("files") or dict.fromkeys(
        [file.name, *(_beside(file, n).name for n in implied)]
    )
    # A file that was renamed or copied does not own what lies beside its original.
    if next(iter(listed)) != file.name:
        return {file.name}
    names = unedited(file.parent, listed)
    if any(weight.external_data for weight in content.graph.initializer):
        names |= {f"{name}.data" for name in names if name.lower().endswith(SUFFIX)}
    return names


def _write_checked(graph: Graph, file: Path, names: dict[str, str | None]) -> float:
    """`names` lists the files of the export, the main one first, with the hash of each text."""
    from tzoo.deploy.tracing import trace
    from tzoo.deploy.verification import verify

    model, program = graph.model, trace(graph)
    facts = {
        "format": FORMAT,
        "labels": model.labels,
        "special": asdict(model.special),
        "max_length": model.options.length_limit,
        "files": names,
    }
    program.model.metadata_props["tzoo"] = json.dumps(facts, ensure_ascii=False)
    program.save(file, external_data=False)  # a large model gets FILE.data all the same
    return verify(graph, file)


def _in_float32(model: Model) -> Model:
    """On the CPU and in eval mode; a copy, unless it is so already."""
    weights = (it for it in model.parameters() if it.is_floating_point())
    ready = all(it.is_cpu and it.dtype == torch.float32 for it in weights)
    if ready and not any(module.training for module in model.modules()):
        return model
    return copy.deepcopy(model).to("cpu", torch.float32).eval()


def _documents(model: Model, file: Path) -> dict[Path, str]:
    texts = {
        f"{name}.json": tokenizer_export.standalone(model, tokenizer)
        for name in ("tokenizer", "target_tokenizer")
        if (tokenizer := getattr(model, name))
    }
    if model.preprocess:
        config = preprocessor_config(model.preprocess)
        texts["preprocessor_config.json"] = json.dumps(config, indent=2) + "\n"
    return {_beside(file, name): text for name, text in texts.items()}


def _beside(file: Path, name: str) -> Path:
    """Named after `file`, so that several exports can share a folder."""
    return file.with_name(name if file.stem == "model" else f"{file.stem}.{name}")


def _holds(file: Path, text: str) -> bool:
    return file.is_file() and file.read_bytes() == text.encode()
