"""Hands a model to other programs, as ONNX or in Hugging Face's format."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tzoo.core.errors import TzooError, suggest
from tzoo.deploy import onnx
from tzoo.hub import export as hf
from tzoo.models.base import Model

FORMATS = ("hf", "onnx")


class ExportResult(NamedTuple):
    files: list[Path]
    """The model's own file or folder first."""
    difference: float | None = None
    """Between onnxruntime and the model, as a share of the largest value."""


def export(
    model: Model, path: Path, format: str | None, cache: bool, int8: bool, inputs: Sequence[str]
) -> ExportResult:
    inputs = [inputs] if isinstance(inputs, str) else inputs
    if choose(path, format, cache, int8, inputs) == "hf":
        return ExportResult([hf.export(model, path)])
    return ExportResult(*onnx.export(model, path.expanduser(), cache, int8, inputs))


def choose(path: Path, format: str | None, cache: bool, int8: bool, inputs: Sequence[str]) -> str:
    """The one that was asked for or that the path implies, if the options fit it."""
    implied = "onnx" if path.suffix.lower() == onnx.SUFFIX else "hf"
    if format not in (None, *FORMATS):
        raise TzooError(f"format: there is no format '{format}'. {suggest(format, FORMATS)}")
    if (format, implied) == ("hf", "onnx"):
        raise TzooError(f"{path}: the format 'hf' is a folder. Name one, or choose 'onnx'.")
    given = [name for name, on in (("cache", cache), ("int8", int8), ("inputs", inputs)) if on]
    if given and (format or implied) == "hf":
        raise TzooError(f"{given[0]}: only ONNX has this option. Name a file that ends in .onnx.")
    return format or implied
