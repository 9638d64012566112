"""Stores each trial's per-example records and jackknife influences, for the intervals."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from tzoo.comparison.trials import (
    Outcome,
    errors_file,
    read_influences,
    records_file,
    write_influences,
)
from tzoo.core.documents import read_yaml
from tzoo.core.errors import TzooError, is_out_of_memory
from tzoo.core.options import choose
from tzoo.hub import sources
from tzoo.tasks.base import Task
from tzoo.tasks.benchmarks.suite import Suite
from tzoo.tasks.intervals import influences
from tzoo.tasks.records import StoredRecords, load_records, save_records
from tzoo.training import benchmarking
from tzoo.training.assessment import Assessment
from tzoo.training.config import Run
from tzoo.training.error_analysis.examples import as_text, errors_of, form_of, predictions_of
from tzoo.training.evaluation import assess, evaluation_setup
from tzoo.training.folder import RunFolder
from tzoo.training.record import data_hashes
from tzoo.training.setup import Setup

_PICTURED = 300


def assess_trial(folder: Path, outcome: Outcome, lengths: list[int]) -> None:
    """Scores the model at each length that it lacks, and writes the outcome as it goes.

    A length that fails, as when memory runs out, is noted in `unscored`, and loses nothing else.
    """
    due = [key for key in ("", *map(str, lengths)) if key not in outcome.assessed]
    for index, key in enumerate(due):
        if key:
            # Written first, because the system ends a process that is out of memory unannounced.
            ended = f"scoring at length {key} did not end; perhaps memory ran out"
            outcome.unscored |= dict.fromkeys(due[index:], ended)
            outcome.write(folder)
        try:
            _assess_length(folder, outcome, int(key)) if key else _assess_run(folder, outcome)
        except (TzooError, MemoryError, RuntimeError) as error:
            # The error's own advice is for training.
            full = any(it and is_out_of_memory(it) for it in (error, error.__context__))
            outcome.unscored[key] = "out of memory" if full else str(error)[:1000]
        else:
            outcome.assessed.append(key)
            outcome.unscored.pop(key, None)
    outcome.write(folder)


def benchmark_trial(folder: RunFolder, outcome: Outcome, run: Run, planned: str | None) -> None:
    """Scores the model on the run's benchmarks, in place of any earlier ones."""
    if (suite := Suite(run.benchmarks)).key != planned:
        raise TzooError("since the comparison began, a benchmark has changed. Run it again.")
    scores = benchmarking.add_to_run(folder, suite, run.train)
    write_influences(folder.path, read_influences(folder.path) | scores.influences)
    outcome.result = benchmarking.with_scores(outcome.result, suite, scores)


def keep_errors(folder: Path, setup: Setup) -> None:
    """Stores the examples that the trial got wrong, so that a report needs no data to show them."""
    form, keeps = form_of(setup), setup.run.task.keeps
    for split in ("val", "test") if "predictions" in keeps or "hypothesis" in keeps else ():
        records, file = records_file(folder, split), errors_file(folder, split)
        if file.exists() or not records.exists():
            continue
        if predictions := predictions_of(setup, split, load_records(records).records):
            errors = errors_of(setup, split, predictions, _PICTURED)
            save_records(file, [vars(it) | {"shown": as_text(it, form)} for it in errors], False)


def _assess_run(folder: Path, outcome: Outcome) -> None:
    splits = {name.partition("/")[0] for name in outcome.result["metrics"]} & {"val", "test"}
    files = {split: records_file(folder, split) for split in sorted(splits)}
    if not all(file.exists() for file in files.values()):  # release 0.1 kept no records
        setup, record = evaluation_setup(folder, {}), RunFolder(folder).record()
        if record and (changes := record.data_changes(data_hashes(setup.data))):
            raise TzooError(f"since it was trained, {changes[0]}")
        scores = assess(folder)
        found = Assessment.of(setup, scores)
        outcome.result |= {"baselines": found.baselines, "by_position": found.by_position}
        outcome.result["notices"] = [asdict(notice) for notice in found.notices]
        for split, each in scores.items():
            save_records(files[split], each.records, each.running_text)
    stored = {split: load_records(file) for split, file in files.items()}
    _add_influences(folder, stored, "")


def _assess_length(folder: Path, outcome: Outcome, length: int) -> None:
    if length > (sources.options_of(str(folder)).length_limit or length):
        outcome.lengths[str(length)] = {}
        return
    setup = evaluation_setup(folder, {})
    changes: dict[str, Any] = {"data.length": length}
    if size := setup.run.train.eval_batch_size or setup.run.train.batch_size:
        # As many tokens at once as in training, so that a long row still fits in memory.
        trained_at = setup.data.length or length
        changes["train.eval_batch_size"] = max(1, min(size, size * trained_at // length))
    scores = assess(folder, changes)
    stored = {split: StoredRecords(it.records, it.running_text) for split, it in scores.items()}
    for split, each in stored.items():
        save_records(records_file(folder, split, length), each.records, each.running_text)
    _add_influences(folder, stored, f"@{length}")
    values = {f"{split}/{k}": v for split, it in scores.items() for k, v in it.values.items()}
    outcome.lengths.setdefault(str(length), values)
    outcome.by_position[str(length)] = {
        s: it.by_position for s, it in scores.items() if it.by_position
    }


def _add_influences(folder: Path, stored: dict[str, StoredRecords], suffix: str) -> None:
    """Stores the influences now, so that a report needs neither the records nor a user's metric."""
    task: Task = choose("task", read_yaml(RunFolder(folder).config)["task"]).scored
    task = task.reporting(sources.options_of(str(folder)))
    found = {
        f"{split}/{name}{suffix}": influence
        for split, each in stored.items()
        for name, influence in influences(task.metrics, each.records, each.running_text).items()
    }
    write_influences(folder, read_influences(folder) | found)
