"""Hashes that tell when a finished run still answers the question, and when scores are alike."""

from dataclasses import asdict, replace
from typing import Any

from tzoo.data.cache import key_of
from tzoo.training.record import RunRecord, without_paths
from tzoo.training.setup import Setup

# Options of a task that change how it trains or decodes, and not the question that it asks.
_UNSCORED = ("metrics", "label_smoothing", "generation")


def run_key(record: RunRecord) -> str:
    """Covers all that the run rests on but its seed. Files count by content, so they can move."""
    return key_of(record.key, speed_settings(record))[:10]


def speed_settings(record: RunRecord) -> dict[str, Any]:
    """A comparison measures time and memory too, so every setting of training tells runs apart."""
    return without_paths(record.run["train"]) | {"seed": None}


def inputs(record: RunRecord) -> dict[str, Any]:
    return {key: value for key, value in asdict(record).items() if key != "run"}


def changed_inputs(planned: dict[str, Any], now: RunRecord, follows_a_stage: bool) -> list[str]:
    """How the data, the models and the code differ from those that were planned with."""
    before = replace(RunRecord(now.run, **planned), release=now.release)
    if follows_a_stage and now.models:  # whose model did not exist yet
        start = {"model.from": now.models["model.from"]}
        before = replace(before, models=(before.models or {}) | start)
    return before.changes(now)


def scoring_keys(setup: Setup) -> dict[str, str]:
    task = setup.run.task.scored
    asked = {key: value for key, value in task.dump().items() if key not in _UNSCORED}
    question = [asked, setup.options.prefix_length or 0] if task.predicts_tokens else asked["type"]
    held_out = {name: key for name, key in setup.data.fingerprints.items() if name != "train"}
    return {"task": key_of(question), "tokenizer": _vocabulary(setup), **held_out}


def order_key(setup: Setup) -> str:
    train = setup.run.train
    batching = train.batch_size, train.batch_tokens, train.group_by_length
    data = without_paths(setup.run.data.dump()), setup.data.fingerprint, setup.data.length
    return key_of(batching, data, setup.data.repeats, _vocabulary(setup))


def context(setup: Setup) -> str:
    if setup.data.length_is_free:
        return "whole examples"
    stride = getattr(setup.run.data, "stride", None)
    return f"{setup.data.length or ''}{f' with stride {stride}' if stride else ''}"


def _vocabulary(setup: Setup) -> str:
    tokenizers = setup.data.tokenizer, setup.data.target_tokenizer
    return "+".join(tokenizer.fingerprint for tokenizer in tokenizers if tokenizer)
