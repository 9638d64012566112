"""The harness's results as tzoo's metrics, with records, intervals and notices."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tzoo.core.notices import Notice
from tzoo.core.uncertainty import Influence, student
from tzoo.tasks.base import Metric, Record
from tzoo.tasks.intervals import influence
from tzoo.tasks.metrics import Accuracy, BitsPerByte, Perplexity, Ratio

_BY_CHOICE = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")


def metric_name(task: str, metric: str, filter_name: str) -> str:
    return f"{task}/{metric}" if filter_name == "none" else f"{task}/{metric},{filter_name}"


@dataclass
class BenchmarkScores:
    """Metrics are named by their task or group, as in `hellaswag/acc_norm`."""

    metrics: dict[str, float] = field(default_factory=dict)
    influences: dict[str, Influence] = field(default_factory=dict)
    baselines: dict[str, float] = field(default_factory=dict)
    """What choosing at random scores."""
    notices: list[Notice] = field(default_factory=list)
    records: dict[str, list[Record]] = field(default_factory=dict)
    """For each task, one record for each example."""
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What a paper must state of each task, such as its version."""

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        found = {
            name: each.interval(student(0.05, len(each.parts) - 1))
            for name, each in self.influences.items()
        }
        return {name: bounds for name, bounds in found.items() if bounds}

    def add_task(self, name: str, task: Any, results: dict[str, Any]) -> None:
        samples, records = results["samples"][name], dict[int, Record]()
        for sample in samples:
            record = records.setdefault(sample["doc_id"], _record(sample))
            for metric in sample["metrics"]:
                record[metric_name("", metric, sample["filter"])[1:]] = _plain(sample[metric])
        self.records[name] = list(records.values())
        for metric, filter_name, value in _values(results["results"][name]):
            self.metrics[key := metric_name(name, metric, filter_name)] = value
            items = [it[metric] for it in samples if it["filter"] == filter_name and metric in it]
            if found := influence(*_as_metric(task.aggregation().get(metric), items)):
                self.influences[key] = found
            if metric in _BY_CHOICE and (chance := _chance(task, samples)):
                self.baselines[key] = chance

    def add_group(self, group: Any, results: dict[str, Any]) -> None:
        """The tasks are separate samples, so their weighted influences stand side by side."""
        by_size = {it.metric: it.weight_by_size for it in group.aggregate_metric_list or ()}
        for metric, filter_name, value in _values(results["results"][group.name]):
            self.metrics[key := metric_name(group.name, metric, filter_name)] = value
            sizes = {
                name: len(self.records[task.task_name]) if by_size[metric] else 1
                for task in group.get_all_tasks()
                if (name := metric_name(task.task_name, metric, filter_name)) in self.metrics
            }
            weights = {name: size / sum(sizes.values()) for name, size in sizes.items()}
            if weights.keys() <= self.baselines.keys():
                self.baselines[key] = sum(self.baselines[it] * w for it, w in weights.items())
            if weights.keys() <= self.influences.keys():
                each = [(self.influences[name], weight) for name, weight in weights.items()]
                self.influences[key] = Influence(
                    value,
                    np.concatenate([it.parts * weight for it, weight in each]),
                    max(it.resolution * weight for it, weight in each),
                    (min(it.bounds[0] for it, _ in each), max(it.bounds[1] for it, _ in each)),
                    sum(it.units for it, _ in each),
                    running_text=False,
                )

    def note_chance(self, name: str) -> None:
        """Adds a notice if no accuracy of this task or group is clearly above chance."""
        keys, bounds = [it for it in self.baselines if it.startswith(f"{name}/")], self.intervals
        if keys and all(bounds.get(it, [self.metrics[it]])[0] <= self.baselines[it] for it in keys):
            text = (
                f"Its {keys[0].removeprefix(f'{name}/')} of {self.metrics[keys[0]]:.4g} is not "
                f"clearly better than choosing at random ({self.baselines[keys[0]]:.4g})."
            )
            self.notices.append(Notice("trivial", name, text))


def _values(result: dict[str, Any]) -> Iterator[tuple[str, str, float]]:
    for key, value in result.items():
        metric, _, filter_name = key.partition(",")
        if (
            filter_name
            and not metric.endswith("_stderr")
            and isinstance(_plain(value), int | float)
        ):
            yield metric, filter_name, float(value)


def _record(sample: dict[str, Any]) -> Record:
    """A response is a text, a log-likelihood, or one with a flag for being greedy."""
    responses = [it[0] if isinstance(it, tuple) else it for each in sample["resps"] for it in each]
    return {"doc_id": sample["doc_id"], "target": str(sample["target"]), "responses": responses}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(it) for it in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _chance(task: Any, samples: list[dict[str, Any]]) -> float | None:
    if task.OUTPUT_TYPE != "multiple_choice" or task.multiple_target or task.config.process_results:
        return None
    return float(np.mean([1 / len(task.doc_to_choice(sample["doc"])) for sample in samples]))


class _Mean(Ratio):
    bounds = (-math.inf, math.inf)
    reads = ("value", "count")


class _Aggregated(Metric):
    aggregate: Callable[[list[Any]], float]

    @property
    def bounds(self) -> tuple[float, float]:
        from lm_eval.api import metrics

        known = {metrics.f1_score: (0, 1), metrics.matthews_corrcoef: (-1, 1)}
        return known.get(self.aggregate, (-math.inf, math.inf))

    def compute(self, records: Sequence[Record]) -> float:
        return self.aggregate([record["value"] for record in records])


def _as_metric(aggregate: Any, items: list[Any]) -> tuple[Metric, list[Record]]:
    """The same figure as one of tzoo's sums where it is one, which makes the jackknife quick."""
    from lm_eval.api import metrics

    if aggregate in (None, metrics.mean):
        records = [{"value": it, "correct": it, "count": 1} for it in items]
        return Accuracy() if all(it in (0, 1) for it in items) else _Mean(), records
    if aggregate in (metrics.perplexity, metrics.weighted_perplexity, metrics.bits_per_byte):
        pairs = [(it, 1) for it in items] if aggregate is metrics.perplexity else items
        records = [{"loss": -total, "count": size, "bytes": size} for total, size in pairs]
        return BitsPerByte() if aggregate is metrics.bits_per_byte else Perplexity(), records
    return _Aggregated(aggregate=aggregate), [{"value": it} for it in items]
