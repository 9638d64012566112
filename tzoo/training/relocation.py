"""Finds the files of a stored run again after its project has been moved or copied."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tzoo.core.errors import TzooError
from tzoo.data.files import expand


def relocated(config: Any, folder: Path) -> Any:
    """`config` with each path replaced by its counterpart near the run `folder`, if it has one.

    This only proposes: whoever calls it compares the content with the run's record.
    """
    if isinstance(config, Mapping):
        return {key: relocated(value, folder) for key, value in config.items()}
    if isinstance(config, list):
        return [relocated(value, folder) for value in config]
    if isinstance(config, str) and Path(config).is_absolute():
        return str(_counterpart(Path(config), folder.resolve()))
    return config


def has_lost_files(config: Any) -> bool:
    """Whether some path in `config` names no file any more."""
    if isinstance(config, Mapping | list):
        return any(map(has_lost_files, config.values() if isinstance(config, Mapping) else config))
    try:
        return isinstance(config, str) and Path(config).is_absolute() and not expand(Path(config))
    except TzooError:
        return True


def _counterpart(path: Path, folder: Path) -> Path:
    """Under the nearest of the folders around `folder`, with as much of its old ending as fits."""
    for root in (folder, *folder.parents):
        for start in range(1, len(path.parts)):
            ending = Path(*path.parts[start:])
            if ending.parts[0] == "**":  # that would search everything below the root
                break
            if (root / ending).exists() or any(root.glob(str(ending))):
                return root / ending
    return path
