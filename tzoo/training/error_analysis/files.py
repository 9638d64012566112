"""The files that an evaluation writes: tables, the page of errors, and the scores."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tzoo.core.outputs import Output, content_hash, unedited
from tzoo.core.spreadsheets import inert
from tzoo.core.storage import read_json, replacing, write_json
from tzoo.training.error_analysis.page import page
from tzoo.training.error_analysis.result import ErrorAnalysis

FORMAT = 1
SCORES, PAGE = "eval.json", "errors.html"
_TABLES = ("predictions", "classes", "confusions")
_NAMES = (SCORES, PAGE, *(f"{table}.csv" for table in _TABLES))


def _unedited(file: Path) -> set[str]:
    return {SCORES, *unedited(file.parent, read_json(file.parent / SCORES, FORMAT)["files"])}


_OWN_FILE = Output("an unedited file of tzoo eval", _unedited)


def check_folder(folder: Path) -> None:
    for name in _NAMES:
        _OWN_FILE.check(folder / name)


def table(kind: str, analyses: Mapping[str, ErrorAnalysis]) -> list[dict[str, Any]]:
    """The rows of `predictions`, `classes` or `confusions`, for all splits."""

    def rows(analysis: ErrorAnalysis) -> list[dict[str, Any]]:
        if kind == "classes":
            return [each.dump() for each in analysis.classes]
        if kind == "confusions":
            pairs = analysis.confusions.most_common()
            return [{"label": a, "prediction": b, "count": count} for (a, b), count in pairs]
        return analysis.prediction_rows()

    return [{"split": split} | row for split, each in analyses.items() for row in rows(each)]


def write_files(
    folder: Path, title: str, scores: Any, analyses: Mapping[str, ErrorAnalysis]
) -> list[Path]:
    """Replaces the unedited files of an earlier evaluation, and nothing else."""
    check_folder(folder)
    texts = {f"{kind}.csv": _as_csv(rows) for kind in _TABLES if (rows := table(kind, analyses))}
    texts |= {PAGE: page(title, scores, analyses)} if analyses else {}
    contents = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    document = {
        "model": title,
        "metrics": dict(scores),
        "intervals": scores.intervals,
        "baselines": scores.baselines,
        "notices": [asdict(notice) for notice in scores.notices],
        "files": {name: content_hash(content) for name, content in contents.items()},
    }
    # In this order, every file that a stop could leave behind is listed in the scores beside it.
    for name in _NAMES[1:]:
        (folder / name).unlink(missing_ok=True)
    write_json(folder / SCORES, document, FORMAT)
    for name, content in contents.items():
        with replacing(folder / name) as draft:
            draft.write_bytes(content)
    return [folder / name for name in (*contents, SCORES)]


def _as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else inert(value)

    stream = io.StringIO()
    writer = csv.DictWriter(stream, [*dict.fromkeys(key for row in rows for key in row)])
    writer.writeheader()
    writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)
    return stream.getvalue()
