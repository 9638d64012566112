"""A split's per-example records on disk: one Parquet file, with a column for each key."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tzoo.core.errors import TzooError
from tzoo.core.storage import replacing

FORMAT = 1
SUFFIX = ".parquet"


@dataclass(frozen=True)
class StoredRecords:
    records: list[dict[str, Any]]
    """In the order of the split."""
    running_text: bool
    """The records are consecutive windows of one text, so neighbours are not independent."""


def records_name(scored: str) -> str:
    """The name in a run's `records` for a split or a benchmark's task, without the suffix."""
    from tzoo.data.holdout import SPLITS  # only now, so that a report does not wait for torch

    return scored if scored in SPLITS else "benchmarks/" + re.sub(r"[^\w-]", "_", scored)


def save_records(path: Path, records: Sequence[dict[str, Any]], running_text: bool) -> None:
    """Stores numbers, texts and lists of them. A key that holds other objects is left out."""
    columns = {}
    for key in dict.fromkeys(key for record in records for key in record):
        try:
            columns[key] = pa.array([record.get(key) for record in records])
        except (pa.ArrowException, OverflowError, UnicodeError):
            continue  # a user's task may keep any object, and that must not fail a finished run
    metadata = {"format": str(FORMAT), "running_text": str(int(running_text))}
    with replacing(path) as draft:
        pq.write_table(pa.table(columns, metadata=metadata), draft, compression="zstd")


def load_records(path: Path) -> StoredRecords:
    try:
        with pq.ParquetFile(path) as file:
            table = file.read(use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise TzooError(f"{path}: cannot be read ({error}). Restore it from a copy.") from None
    metadata = table.schema.metadata or {}
    if (found := metadata.get(b"format", b"").decode(errors="replace")) != str(FORMAT):
        fix = "Upgrade tzoo." if found else "tzoo did not write this file."
        raise TzooError(
            f"{path}: has format {found or None}, and this release reads {FORMAT}. {fix}"
        )
    return StoredRecords(table.to_pylist(), metadata[b"running_text"] == b"1")
