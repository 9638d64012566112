"""The history of a model of release 0.1, which kept none, from the data that its run read."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tzoo.core.documents import read_yaml
from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.core.outputs import RUN
from tzoo.data.base import DataSource
from tzoo.data.history import SeenData
from tzoo.hub import sources
from tzoo.models.base import Model
from tzoo.models.metadata import TrainingData
from tzoo.training.provenance import needs_of
from tzoo.training.relocation import relocated

_OF_AN_EARLIER_RUN = TrainingData((), {})


def recover(model: Model, source: str, data: DataSource, later: tuple[Path, ...] = ()) -> Model:
    """Fills in the history of `model`, the outline of `source`. What stays unknown is `trained_on`.

    `data`, which it is about to meet, may be its training data under another name.
    `later` are the runs that descend from it.
    """
    if not (last := model.trained_on) or model.training_splits:
        return model
    folder = _run_folder(source)
    stored = read_yaml(folder / "config.yaml") if folder and folder not in later else None
    runs = [stored, relocated(stored, folder)] if stored and folder else []
    learnt = _learnt(model, last, [*(run["data"] for run in runs), data.dump()])
    model.training_splits, unknown = (last.splits.get("train", ""),), None
    for names in zip(*map(_earlier_models, runs), strict=True):
        assert folder
        earlier = next(_recovered(names, data, (*later, folder)), None)
        if earlier is None or earlier.trained_on:
            unknown = _OF_AN_EARLIER_RUN
        if earlier is not None:
            model.history = model.history.merged(earlier.history)
            if not learnt and earlier.training_splits == model.training_splits:  # the same rows
                learnt = earlier.history if earlier.trained_on != last else learnt
    model.history, model.trained_on = model.history.merged(learnt), unknown if learnt else last
    return model


def _run_folder(source: str) -> Path | None:
    path = Path(source).expanduser().resolve()
    folder = path.parent if path.name == "model" and not RUN.is_at(path) else path
    return folder if RUN.is_at(folder) and (folder / "config.yaml").is_file() else None


def _learnt(model: Model, last: TrainingData, candidates: list[Mapping[str, Any]]) -> SeenData:
    """From the first of these data sets whose training split has the content that was recorded."""
    for number, options in enumerate(candidates):
        if options in candidates[:number]:
            continue
        with suppress(TzooError):
            needs = choose("task", model.task).as_format_1().needs(model.options)
            needs = needs_of(model, replace(needs, format=1, labels=model.labels), trains=False)
            own = {key: value for key, value in options.items() if not key.endswith("tokenizer")}
            data = choose("data", own).prepare(needs)
            if data.fingerprints.get("train") == last.splits.get("train"):
                return data.learnt
    return SeenData()


def _earlier_models(run: Mapping[str, Any]) -> list[str]:
    """Its starting model and its teacher. Nothing is known of what a checkpoint has learnt."""
    named = (run["model"].get("from"), run["task"].get("teacher"))
    return [name for name in named if name and not name.startswith(sources.HUB)]


def _recovered(
    names: tuple[str, ...], data: DataSource, later: tuple[Path, ...]
) -> Iterator[Model]:
    for name in names:
        try:
            model = sources.outline(name)
        except TzooError:
            continue
        yield recover(model, name, data, later)
