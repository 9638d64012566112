"""What a model was trained on, so that it is never scored on that as if it were held out."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tzoo.core.errors import TzooError
from tzoo.data.base import Data, DataSource, Needs
from tzoo.data.cache import key_of
from tzoo.data.files import digest
from tzoo.models.metadata import Metadata, TrainingData


def needs_of(trained: Metadata, needs: Needs, trains: bool) -> Needs:
    """`needs`, with what a trained model brings along."""
    return replace(
        needs,
        tokenizer=trained.tokenizer,
        target_tokenizer=trained.target_tokenizer,
        preprocess=trained.preprocess,
        usual_length=None if trains else trained.trained_length,
    )


def check_held_out(trained: Metadata, source: DataSource, data: Data, trains: bool) -> None:
    if trained.trained_on and not trains:
        refuse_trained_rows(trained.trained_on, source, data)


def note_data(model: Metadata, source: DataSource, data: Data, trains: bool, anew: bool) -> None:
    """Records on a model what it is about to learn from. `anew` if it trains or has new weights."""
    if anew:
        model.trained_length, model.layouts = data.length, data.layouts
    if trains:
        model.trained_on = training_data(source, data)


def training_data(source: DataSource, data: Data) -> TrainingData:
    keys = {key for each in _sets(source.dump()) for key in _source_keys(each)}
    return TrainingData(tuple(sorted(keys)), data.fingerprints)


def refuse_trained_rows(trained: TrainingData, source: DataSource, data: Data) -> None:
    """A fraction is drawn afresh, so with another size or other rows it takes in training rows."""
    if data.fingerprints.get("train") == trained.splits.get("train"):
        return
    held_out = {key for name, key in trained.splits.items() if name != "train"}
    for each in _sets(source.dump()):
        for split in ("val", "test"):
            drawn = isinstance(share := each.get(split), float) and share
            new = drawn and data.fingerprints[split] not in held_out
            if new and not set(trained.sources).isdisjoint(_source_keys(each)):
                raise TzooError(
                    f"data.{split}: this fraction of the model's training data is not the one that "
                    "its run held out, so it may hold examples that the model has learnt. Restore "
                    f"the run's data and fractions, give data.{split} a file, or set it to 0."
                )


def _sets(options: Any) -> Iterator[Mapping[str, Any]]:
    """The options of a data set, or of each one that it is made of."""
    if isinstance(options, Mapping) and "val" in options:
        yield options
    else:
        for inner in _members(options):
            yield from _sets(inner)


def _source_keys(options: Mapping[str, Any]) -> Iterator[str]:
    """A path finds a file that was edited since, and its content one that was moved."""
    for name in _texts(options.get("train", options["type"])):
        yield key_of(name)
        if Path(name).is_file():
            yield digest(Path(name))


def _texts(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else [t for it in _members(value) for t in _texts(it)]


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []
