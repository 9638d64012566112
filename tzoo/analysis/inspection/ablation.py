"""Head ablation: how a metric changes when one attention head at a time is zeroed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tzoo.core.errors import TzooError, suggest
from tzoo.data.batching import evaluation_batches
from tzoo.data.cache import progress
from tzoo.models import recording
from tzoo.models.base import Model
from tzoo.training.loaders import MicroBatch
from tzoo.training.scoring import Scorer
from tzoo.training.setup import Setup


@dataclass(frozen=True)
class Ablation:
    metric: str
    higher_is_better: bool
    split: str
    examples: int
    whole: float
    """The metric with every head at work."""
    changes: Mapping[str, list[float]]
    """By layer, as in `stack.3.attention`: the metric without each head, less `whole`."""


def ablate_heads(model: Model, setup: Setup, metric: str | None, examples: int) -> Ablation:
    """Ablates each head on up to `examples` held-out examples, spread evenly by length."""
    metrics = {each.entry().name: each for each in setup.run.task.metrics}
    name = metric or next(iter(metrics))
    if name not in metrics:
        raise TzooError(f"metric: the task has none named '{name}'. {suggest(name, metrics)}")
    if examples < 1:
        raise TzooError(f"examples: must be at least 1; got {examples}.")
    split = "val" if "val" in setup.data.splits else "test"
    micro_batches = [
        it.to(next(model.parameters()).device) for it in _micro_batches(setup, split, examples)
    ]

    def score() -> float:
        scorer = Scorer(model, setup, split, "32-true", final=metrics[name].costly)
        for micro_batch in micro_batches:
            scorer.add(micro_batch)
        return scorer.scores().values[name]

    with recording.record(model, "heads") as outputs:
        whole = score()
    counts = {layer.removesuffix(".heads"): heads.shape[1] for layer, heads in outputs.items()}
    changes: dict[str, list[float]] = {layer: [] for layer in counts}
    with progress("Ablating heads", sum(counts.values())) as advance:
        for layer, count in counts.items():
            for head in range(count):
                with recording.ablate(model, {layer: head}):
                    changes[layer].append(score() - whole)
                advance(1)
    scored = sum(len(micro_batch.rows) for micro_batch in micro_batches)
    return Ablation(name, metrics[name].higher_is_better, split, scored, whole, changes)


def _micro_batches(setup: Setup, split: str, examples: int) -> list[MicroBatch]:
    held, train = setup.data.splits[split], setup.run.train
    ((rows, seeds),) = evaluation_batches(held, len(held))
    chosen = np.linspace(0, len(rows) - 1, min(examples, len(rows))).round().astype(int)
    longest: Any = held.width or (held.lengths is not None and held.lengths.max()) or 1
    size = train.eval_batch_size or train.batch_size or max((train.batch_tokens or 0) // longest, 1)
    groups = np.split(chosen, np.arange(size, len(chosen), size))
    return [MicroBatch(setup.batch(split, rows[each], seeds[each]), rows[each]) for each in groups]
