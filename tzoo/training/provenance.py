"""What a model was trained on, so that it is never scored on that as if it were held out."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.data.base import Data, DataSource, Needs
from tzoo.data.cache import key_of
from tzoo.data.files import digest
from tzoo.data.holdout import SPLITS, UserFiles
from tzoo.models.metadata import Metadata, TrainingData

# These name a run's own files, or settle what the model keeps in other ways.
_NOT_OF_READING = (
    *SPLITS,
    *("tokenizer", "target_tokenizer", "length", "stride", "size", "channels", "augment"),
)
_UNKNOWN_ROWS = (
    "Some of what the model or its teacher was trained on is unknown: it was saved without hashes, "
    "and its run's data is gone or changed. If this data holds those examples, the scores are too "
    "good. Give a file of new ones."
)


def needs_of(trained: Metadata, needs: Needs, trains: bool) -> Needs:
    """Adds a trained model's tokenizers, preprocessing, length and history to `needs`."""
    tokenizer, target_tokenizer = (
        each.as_format_1() if each and needs.format == 1 else each
        for each in (trained.tokenizer, trained.target_tokenizer)
    )
    return replace(
        needs,
        tokenizer=tokenizer,
        target_tokenizer=target_tokenizer,
        preprocess=trained.preprocess,
        usual_prefix=needs.usual_prefix or trained.prefix,
        usual_length=None if trains else trained.trained_length,
        history=needs.history.merged(trained.history),
        trains=trains,
    )


def check_held_out(
    trained: Metadata, source: DataSource, data: Data, trains: bool, format: int
) -> None:
    """Checks the held-out data against earlier runs that stored no hashes of their rows."""
    if trained.trained_on and (format > 1 or not trains):
        check_unknown_rows(trained.trained_on, source, data)
    if format > 1:
        data.repeats = _training_splits(trained).count(data.fingerprints.get("train", ""))


def draws_trained_rows(trained: Metadata, source: DataSource, data: Data) -> bool:
    """Whether a draw of format 1, other than that of the model's own run, took in training rows."""
    return data.fingerprints.get("train") not in _training_splits(trained) and any(
        data.counts.get(f"{split}/in_train") and data.earlier for _, split in _fractions(source)
    )


def note_data(model: Metadata, source: DataSource, data: Data, trains: bool, anew: bool) -> None:
    """Records on a model what it is about to learn from. `anew` if it trains or has new weights."""
    if anew:
        model.trained_length = None if data.length_is_free else data.length
        model.layouts, model.longest_target = data.layouts, data.longest_target
        options: dict[str, Any] = source.dump() if isinstance(source, UserFiles) else {}
        model.data_options = {k: v for k, v in options.items() if k not in _NOT_OF_READING}
    if not trains:
        return
    train = data.fingerprints.get("train", "")
    model.training_splits = (*_training_splits(model), train)
    model.history = model.history.merged(data.earlier).merged(data.learnt)
    if not data.learnt:
        model.trained_on = training_data(source, data)
    elif model.trained_on and model.trained_on.splits.get("train") == train:
        model.trained_on = None  # the hashes now cover those rows


def _training_splits(model: Metadata) -> tuple[str, ...]:
    """The hash of each earlier run's training split. Format 1 recorded only the last."""
    last = (model.trained_on.splits.get("train", ""),) if model.trained_on else ()
    return model.training_splits or last


def training_data(source: DataSource, data: Data) -> TrainingData:
    keys = {key for each in _sets(source.dump()) for key in _source_keys(each)}
    return TrainingData(tuple(sorted(keys)), data.fingerprints)


def check_unknown_rows(trained: TrainingData, source: DataSource, data: Data) -> None:
    """Refuses another draw from the model's training files, and flags one from any others."""
    if data.fingerprints.get("train") == trained.splits.get("train"):
        return
    held_out = {key for name, key in trained.splits.items() if name != "train"}
    for options, split in _fractions(source):
        if data.fingerprints[split] in held_out:
            continue
        if not set(trained.sources).isdisjoint(_source_keys(options)):
            raise TzooError(
                f"data.{split}: this fraction of the model's training data is not the one that "
                "its run held out, so it may hold examples that the model has learnt. Restore "
                "the run's data and fractions, with `format: 1` if release 0.1 trained it; or "
                f"give data.{split} a file, or set it to 0."
            )
        if (notice := Notice("overlap", split, _UNKNOWN_ROWS)) not in data.notices:
            data.notices.append(notice)


def _fractions(source: DataSource) -> Iterator[tuple[Mapping[str, Any], str]]:
    """Each split that is drawn, with the options of the data set that it is drawn from."""
    for options in _sets(source.dump()):
        for split in ("val", "test"):
            if isinstance(share := options.get(split), float) and share:
                yield options, split


def _sets(options: Any) -> Iterator[Mapping[str, Any]]:
    """The options of a data set, or of each one that it is made of."""
    if isinstance(options, Mapping) and "val" in options:
        yield options
    else:
        for inner in _members(options):
            yield from _sets(inner)


def _source_keys(options: Mapping[str, Any]) -> Iterator[str]:
    """Hashes each source's path, to recognize an edited file, and content, for a moved one."""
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
