"""Reads a config that may describe a whole run or only a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tzoo.core import registry
from tzoo.core.documents import merge, read_yaml
from tzoo.core.errors import TzooError, suggest
from tzoo.core.options import choose, parse
from tzoo.core.shipped import find_config, shipped_configs

if TYPE_CHECKING:
    from tzoo.models.base import Family
    from tzoo.training.config import Pretrained, Run


def read_config(
    source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any]
) -> "Run | Family | Pretrained":
    """A family, preset, trained model, mapping or YAML file.

    The keys of `overrides` are a run's, as in `model.dim`; a lone model also takes plain `dim`.
    """
    document = source if isinstance(source, Mapping) else _document(source)
    if document.keys() & {"task", "data", "base"}:
        from tzoo.training.config import read_run

        return read_run(source, overrides)
    if list(document) != ["model"]:
        document = {"model": document}
    changes = merge({}, overrides)
    model = merge(merge(document["model"], changes.pop("model", {})), changes)
    if "from" not in model:
        return choose("model", model)
    from tzoo.training.config import Pretrained

    return parse(Pretrained, model)


def _document(name: str | Path) -> dict[str, Any]:
    if not isinstance(name, str | Path):
        raise TzooError(f"expected a name, a path or a mapping, and got {type(name).__name__}.")
    models, shipped = registry.entries("model"), shipped_configs()
    if name in models:
        return {"type": name}
    if str(name).startswith("hf:") or (Path(name).is_dir() and name not in shipped):
        return {"from": name}
    if not (Path(name).expanduser().is_file() or name in shipped):
        hint = suggest(Path(name).stem, [*models, *shipped])
        raise TzooError(f"{name}: no such family, preset, shipped run or file. {hint}")
    return read_yaml(find_config(name))
