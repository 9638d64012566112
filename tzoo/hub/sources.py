"""Where a trained model comes from: `hf:NAME`, `hf:FOLDER`, a model, a run or a checkpoint."""

from pathlib import Path
from typing import Any

import torch

from tzoo.core.errors import TzooError
from tzoo.hub import pretrained
from tzoo.hub.checkpoint import Checkpoint
from tzoo.models import storage
from tzoo.models.base import Family, Model
from tzoo.models.transfer import Trained

HUB = "hf:"


def load(
    source: str | Path,
    /,
    dtype: torch.dtype | str | None = None,
    *,
    new_output: bool = False,
    mesh: Any = None,
    **overrides: Any,
) -> Model:
    """The model in eval mode. `overrides` swap blocks and keep the weights."""
    return _open(source, overrides).load(overrides, dtype, new_output, mesh)


def options_of(source: str | Path, /, **overrides: Any) -> Family:
    """The options that `load` would give the model. Reads no weights."""
    return _open(source, overrides).changed(overrides)


def outline(source: str | Path, /, **overrides: Any) -> Model:
    """The model on the meta device, with its tokenizers, preprocessing, labels and task."""
    return _open(source, overrides).outline(overrides)


def draws_weights(source: str | Path, /, **overrides: Any) -> bool:
    """Whether `overrides` add parts that the source has no weights for, which follow the seed."""
    return _open(source, overrides).draws_weights(overrides)


def _open(source: str | Path, overrides: dict[str, Any]) -> Trained:
    if str(source).startswith(HUB):
        return pretrained.read(str(source).removeprefix(HUB), head_chosen="head" in overrides)
    folder = Path(source).expanduser()
    if (folder / "model" / storage.CONFIG).is_file():
        return storage.read(folder / "model")
    if (folder / storage.CONFIG).is_file():
        if "model_type" in Checkpoint(str(folder)).json(storage.CONFIG):
            raise TzooError(f"{source}: is a Hugging Face checkpoint. Name it {HUB}{source}.")
        return storage.read(folder)
    if (folder / "config.yaml").is_file():
        latest = max(folder.glob(f"checkpoints/step-*/{storage.CONFIG}"), default=None)
        meanwhile = f", or name a checkpoint such as {latest.parent}" if latest else ""
        raise TzooError(
            f"{source}: this run has not finished. Resume it with `tzoo train`{meanwhile}."
        )
    if (folder / "state.json").is_file():
        raise TzooError(
            f"{source}: a checkpoint of release 0.1 only resumes its run. Name the run's folder."
        )
    problem = "holds no model" if folder.is_dir() else "there is no such folder"
    raise TzooError(
        f"{source}: {problem}. Name a model folder, a run folder, or a Hugging Face checkpoint "
        f"as in {HUB}openai-community/gpt2."
    )
