"""Hashes that tell whether a finished run can be reused, and which scores are comparable."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.core.outputs import content_hash
from tzoo.data.cache import key_of
from tzoo.training.record import RunRecord, without_paths
from tzoo.training.setup import Setup

_SAMPLED_ROWS = 64


def run_key(record: RunRecord) -> str:
    """Hashes all of a run's inputs but its seed. Files count by content, so they can move."""
    return key_of(record.key, speed_settings(record))[:10]


def speed_settings(record: RunRecord) -> dict[str, Any]:
    """All training settings but the seed. Each counts, as time and memory are compared too."""
    return without_paths(record.run["train"]) | {"seed": None}


def inputs(record: RunRecord) -> dict[str, Any]:
    return {key: value for key, value in asdict(record).items() if key != "run"}


def changed_inputs(planned: dict[str, Any], now: RunRecord, follows_a_stage: bool) -> list[str]:
    """How the data, the models and the code differ from those that were planned with."""
    before = replace(RunRecord(now.run, **planned), release=now.release)
    if follows_a_stage and now.models:  # its starting model did not exist at planning
        start = {"model.from": now.models["model.from"]}
        before = replace(before, models=(before.models or {}) | start)
    return before.changes(now)


def scoring_keys(setup: Setup, baseline: Setup) -> dict[str, str]:
    held_out = {name: key for name, key in setup.data.fingerprints.items() if name != "train"}
    return {"task": _question(setup, baseline), "tokenizer": _vocabulary(setup), **held_out}


def _question(setup: Setup, baseline: Setup) -> str:
    """What a task asks of held-out examples, whatever its name and its training loss.

    It is shown the baseline's data, so that another tokenizer or length makes no difference.
    """
    task = setup.run.task.scored
    form, scorer = task.needs(setup.options).form, task.records.__qualname__
    if not task.predicts_tokens:
        return key_of(form, scorer, task.batch.__qualname__, *task.target_settings(setup.options))
    splits = baseline.data.splits
    split = splits.get("test") or splits.get("val")
    if not split or form != baseline.run.task.scored.needs(baseline.options).form:
        return key_of(form, scorer)
    rows = np.unique(np.linspace(0, len(split) - 1, _SAMPLED_ROWS).astype(int))
    try:
        batch = task.batch(baseline.data, split, rows, rows, baseline.options)
    except TzooError:  # such as for want of a mask token: the baseline's task is another
        return key_of(form, scorer, task.dump())
    asked = {key: content_hash(each.numpy().tobytes()) for key, each in batch.items()}
    needs = task.needs(baseline.options)
    return key_of(
        form, needs.shifted, needs.summarized, scorer, asked, setup.options.prefix_length or 0
    )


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
