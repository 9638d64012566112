"""Tells the report's files from the user's, so that the user's are never changed.

Users keep figures of their own in `figures/`, and retouch the report's. Each figure therefore holds
a hash of its own name and content, which no copy and no edit shares.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from tzoo.core.storage import replacing

FILES = {
    "html": "report.html",
    "markdown": "report.md",
    "latex": "results.tex",
    "csv": "results.csv",
    "json": "results.json",
}
FIGURES = "figures"

BLANK_STAMP = "tzoo " + "0" * 16
"""Drawn into a figure's metadata. The hash has the same length, so a PDF's offsets stay true."""
_STAMP = re.compile(rb"tzoo [0-9a-f]{16}")


def written_figures(folder: Path) -> list[Path]:
    drawn = (path for path in folder.glob(f"{FIGURES}/*") if path.suffix in (".pdf", ".svg"))
    return sorted(path for path in drawn if _is_untouched(path))


def write_figures(folder: Path, figures: Mapping[str, bytes]) -> list[str]:
    """Replaces the earlier report's figures. Returns the user's files that stood in the way."""
    place = folder / FIGURES
    if not place.is_dir() and (place.exists() or place.is_symlink()):
        return [FIGURES]
    earlier, kept = written_figures(folder), []
    for name, content in figures.items():
        path = place / name
        if path not in earlier and (path.exists() or path.is_symlink()):
            kept.append(f"{FIGURES}/{name}")
            continue
        with replacing(path) as draft:
            draft.write_bytes(_stamped(name, content))
    for path in earlier:
        if path.name not in figures:
            path.unlink()
    return kept


def archive_report(folder: Path, shelf: Path) -> None:
    """Moves the report's files from `folder` into the archive folder `shelf`."""
    for path in [*(folder / name for name in FILES.values()), *written_figures(folder)]:
        if path.exists():
            target = shelf / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)


def _stamped(name: str, content: bytes) -> bytes:
    blank = _STAMP.sub(BLANK_STAMP.encode(), content, count=1)
    digest = hashlib.sha256(name.encode(errors="replace") + blank).hexdigest()[:16]
    return _STAMP.sub(f"tzoo {digest}".encode(), blank, count=1)


def _is_untouched(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:  # a folder, or another user's file
        return False
    return bool(_STAMP.search(content)) and content == _stamped(path.name, content)
