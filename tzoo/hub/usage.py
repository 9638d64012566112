"""The keys of a config.json that say what a model reads before a source, and how it answers."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from tzoo.core.options import Options, parse
from tzoo.models.base import Family, Model

BY_TASK = "task_specific_params"
_QUESTIONS = "question-answering"
_OURS = {
    "doc_stride": "overlap",
    "max_answer_len": "max_answer_length",
    "handle_impossible_answer": "unanswerable",
}


class _Pipeline(Options):
    """The arguments of the question-answering pipeline in `transformers` 4."""

    max_seq_len: PositiveInt | None = None
    doc_stride: NonNegativeInt | None = None
    max_answer_len: PositiveInt | None = None
    handle_impossible_answer: bool | None = None


def read_usage(config: Mapping[str, Any], options: Family, place: str) -> dict[str, Any]:
    """Attributes of the model's `Metadata`."""
    if options.interface == "seq2seq":
        return {"prefix": (config.get("prefix") or "").strip()}
    if options.head.predicts != "spans":
        return {}
    given = parse(_Pipeline, (config.get(BY_TASK) or {}).get(_QUESTIONS, {}), place).dump()
    answering = {ours: given[key] for key, ours in _OURS.items() if given[key] is not None}
    return {"answering": answering, "trained_length": given["max_seq_len"]}


def usage_keys(model: Model) -> dict[str, Any]:
    if model.options.interface == "seq2seq":
        had = model.origin and model.origin.extras.get("prefix", "").strip()
        return {"prefix": model.prefix and f"{model.prefix} "} if model.prefix or had else {}
    if model.predicts != "spans" or not model.answering:
        return {}
    given = {key: model.answering.get(ours) for key, ours in _OURS.items()}
    given["max_seq_len"] = model.trained_length
    return {BY_TASK: {_QUESTIONS: {key: it for key, it in given.items() if it is not None}}}
