"""Each held-out example as the user wrote it, beside the model's answer."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tzoo.data.base import Data, Form
from tzoo.tasks.base import Record
from tzoo.tasks.metrics import references_of
from tzoo.tasks.squad_metrics import answer_words
from tzoo.training.setup import Setup

_THUMBNAIL = 128  # pixels on a side
_ANSWERS = {"predictions": "labels", "estimate": "value", "hypothesis": "reference"}


@dataclass
class Prediction:
    example: int
    """Its number in the split, from 0."""
    place: str
    """Its file, with the line or row, where that is known."""
    texts: tuple[str, ...]
    label: Any
    """What is right: a class, a list of labels or tags, a number or a text."""
    prediction: Any
    probability: Any
    """Of the class or of each label that was given; None for numbers and texts."""
    correct: bool | None
    """None for a number, which is never exactly right."""
    loss: float
    image: str = ""
    """For the worst errors, a thumbnail as a data URL."""


def form_of(setup: Setup) -> Form:
    return setup.run.task.scored.needs(setup.options).form


def predictions_of(setup: Setup, split: str, records: Sequence[Record]) -> list[Prediction]:
    """One for each record, or none if the records hold no answers."""
    if not any({*pair} <= records[0].keys() for pair in _ANSWERS.items()):
        return []
    form, written = form_of(setup), _as_written(setup.data, split, len(records))
    found = []
    for number, (record, (place, texts)) in enumerate(zip(records, written, strict=True)):
        # A long target is no worse for being long, but each wrong tag makes a sentence worse.
        loss = record.get("loss", 0) / (1 if form == "tags" else max(record.get("count", 1), 1))
        found.append(Prediction(number, place, texts, *_answer(record, form), loss))
    return found


def errors_of(
    setup: Setup, split: str, predictions: Sequence[Prediction], pictured: int
) -> list[Prediction]:
    """The wrong ones, the highest loss first. The first `pictured` get their thumbnails."""
    errors = sorted((it for it in predictions if not it.correct), key=lambda it: -it.loss)
    for error in errors[: pictured if setup.data.preprocess else 0]:
        error.image = _thumbnail(setup.data, split, error.example)
    return errors


def _answer(record: Record, form: Form) -> tuple[Any, Any, Any, bool | None]:
    if "estimate" in record:
        return record["value"], record["estimate"], None, None
    if "predictions" not in record:
        # An answer to a question is right where `squad_exact_match` counts it.
        plain: Callable[[str], object] = answer_words if form == "spans" else str.strip
        right = plain(record["hypothesis"]) in map(plain, references_of(record))
        return record["reference"], record["hypothesis"], None, right
    lists = record["labels"], record["predictions"], record.get("probabilities")
    label, given, shares = (it[0] if it and form == "classes" else it for it in lists)
    return label, given, shares, label == given


def _as_written(data: Data, name: str, count: int) -> list[tuple[str, tuple[str, ...]]]:
    """Each example's place and texts. Data that keeps no texts has them decoded from its ids."""
    split, written = data.splits[name], data.written.get(name, [])
    if len(split) != count:  # a user's task that pools its records
        return [("", ())] * count
    if place_of := getattr(split, "place", None):
        return [(place_of(row), ()) for row in range(count)]
    written = written if len(written) == count else [("", ())] * count
    if not data.tokenizer or any(texts for _, texts in written):
        return written
    batches = (split.batch(row, row) for row in np.arange(count)[:, None])
    texts = (data.tokenizer.decode(batch["input_ids"][0]) for batch in batches)
    return [(place, (text,)) for (place, _), text in zip(written, texts, strict=True)]


def _thumbnail(data: Data, split: str, row: int) -> str:
    """The image as the model saw it, so that a crop that misses the subject shows."""
    from PIL import Image

    assert data.preprocess
    pixels = data.splits[split].batch(np.array([row]), np.array([row]))["pixel_values"][0]
    mean, std = (
        torch.tensor(it)[:, None, None] for it in (data.preprocess.mean, data.preprocess.std)
    )
    levels = (255 * (pixels * std + mean)).round().clamp(0, 255).byte()
    image = Image.fromarray(levels.expand(3, -1, -1).permute(1, 2, 0).numpy())
    kind = "jpeg" if image.width > _THUMBNAIL // 2 else "png"
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(stream := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"


def as_text(found: Prediction, form: Form) -> tuple[str, str]:
    """What is right and what was answered, for a reader."""
    pair = found.label, found.prediction
    if form == "tags" and len(words := "".join(found.texts[:1]).split(" ")) == len(found.label):
        wrong = [at for at, tags in enumerate(zip(*pair, strict=True)) if tags[0] != tags[1]]
        texts = [" ".join(f"{words[at]}/{tags[at]}" for at in wrong) for tags in pair]
    elif isinstance(found.label, list):
        texts = [(" " if form == "tags" else ", ").join(it) or "(no label)" for it in pair]
    else:
        texts = [f"{it:.10g}" if isinstance(it, float) else str(it) for it in pair]
    return texts[0], texts[1]
