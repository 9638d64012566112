"""How a config names a trained model, and what tells one such model from another."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from tzoo.core.shipped import ROOT
from tzoo.data.cache import key_of
from tzoo.data.files import digest, is_hidden
from tzoo.hub.checkpoint import Checkpoint


def _anchor(given: Any) -> Any:
    if not isinstance(given, str | Path):
        return given
    name = str(given).removeprefix("hf:")
    scheme, folder = str(given).removesuffix(name), getattr(given, "folder", Path())
    # No model ships with the package, so its files mean one that the user has trained.
    shipped = folder.is_relative_to(ROOT / "experiments")
    path = (Path() if shipped else folder) / Path(name).expanduser()
    return str(given) if scheme and not path.is_dir() else f"{scheme}{path.resolve()}"


Source = Annotated[str, BeforeValidator(_anchor)]
"""`hf:NAME`, or `hf:FOLDER`, a model folder or a run folder relative to the file that names it."""


def fingerprint(source: str) -> str:
    """A hash of a local model's files; a published model's name with its commit."""
    name = source.removeprefix("hf:")
    if not Path(name).is_absolute():
        return f"{name.partition('@')[0]}@{Checkpoint(name).folder.name}"
    folder = Path(name, "model") if Path(name, "model").is_dir() else Path(name)
    files = (file for file in sorted(folder.iterdir()) if file.is_file())
    return key_of([digest(file) for file in files if not _is_unread(file)])


def _is_unread(file: Path) -> bool:
    """A model card, or what another trainer left beside the weights."""
    return is_hidden(file.name) or file.suffix in (".md", ".pt", ".pth", ".log", ".png")
