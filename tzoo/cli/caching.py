"""`tzoo cache`: lists and prunes the cache."""

import math
import time
from datetime import datetime
from typing import Annotated, Any

import typer

from tzoo.cli.output import AsJson, print_json, print_table
from tzoo.core.errors import TzooError

app = typer.Typer()


@app.command()
def cache(
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove what runs can rebuild and none is using.")
    ] = False,
    keep: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Prune, but keep this much, as in 5GB: the last used."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List what the cache holds, or prune it."""
    from rich.filesize import decimal

    from tzoo.data import pruning
    from tzoo.data.cache import cache_folder

    root, limit = cache_folder(), pruning.cache_limit()
    if root.exists() and not root.is_dir():
        raise TzooError(f"{root}: is a file. Point TZOO_CACHE at a folder.")
    found, removed, over = pruning.entries(root), [], 0
    if prune or keep is not None:
        room = pruning.size_of(keep, "--keep") if keep is not None else 0
        if found and time.time() - found[-1].used < pruning.GRACE:
            time.sleep(pruning.GRACE)  # to tell what a run has just used from what one is using
        removed = pruning.prune(found, sum(it.size for it in found) - room if room else math.inf)
        found = pruning.entries(root)
        over = sum(entry.size for entry in found) - room
    kinds: dict[str, dict[str, Any]] = {}
    for entry in (*found, *pruning.kept(root)):
        spared = entry.kind in pruning.KEPT
        row = kinds.setdefault(entry.kind, {"entries": 0, "bytes": 0, "used": 0, "kept": spared})
        row["entries"] += 1
        row["bytes"] += entry.size
        row["used"] = max(row["used"], entry.used)
    freed = sum(entry.size for entry in removed)
    if as_json:
        print_json({"folder": str(root), "limit": limit, "kinds": kinds, "freed": freed})
        return
    if prune or keep is not None:
        left = f" {decimal(over)} is in use or cannot be written, and stays." if over > 0 else ""
        print(f"Freed {decimal(freed)}.{left}")
    held = sum(entry.size for entry in found)
    print(f"{root}: {decimal(held)} can be rebuilt, of at most {decimal(limit)}.")
    rows = [
        (
            kind,
            (pruning.KEPT | pruning.REBUILT).get(kind, "notes on data"),
            f"{row['entries']:,}",
            decimal(row["bytes"]),
            f"{datetime.fromtimestamp(row['used']):%Y-%m-%d}",
            "never" if row["kept"] else "yes",
        )
        for kind, row in sorted(kinds.items(), key=lambda item: -item[1]["bytes"])
    ]
    if rows:
        print_table(("folder", "holds", "entries", "size", "last used", "pruned"), rows)
