"""What the trainer asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import model_validator
from torch import Tensor, nn

from tzoo.blocks.context import AuxLoss
from tzoo.core.errors import OptionError
from tzoo.core.notices import Notice
from tzoo.core.options import Choice, Part, as_written
from tzoo.data.base import IGNORED, Batch, Data, Needs, Split
from tzoo.models.base import Family, Model

_Method = TypeVar("_Method", bound=Callable[..., Batch])

Record = dict[str, Any]
"""What evaluation keeps of one example, in plain values that can cross processes.

- `loss`, `count`: the summed loss and how many terms it sums; `correct`: how many were right.
- `bytes`: the bytes of UTF-8 that the scored tokens stand for.
- `labels`, `predictions`: lists of label names.
- `hits`: the names in both lists. Only sets of labels have it; see `holds_label_sets`.
- `value`, `estimate`: numbers.
- `reference`, `hypothesis`: texts. `references`: all that are right, if there may be several.
- `weight`: 1/n in each of the n rows that hold one source's references, so that it counts once.
- `group`: records with the same one are not independent, and intervals keep them together.
"""


def holds_label_sets(record: Record) -> bool:
    """Whether `labels` and `predictions` are sets. Otherwise they pair up place by place."""
    return "hits" in record


class Metric(Part, ABC):
    """One number from the records of a whole split."""

    kind: ClassVar[str] = "metric"
    higher_is_better: ClassVar[bool]
    per_token: ClassVar[bool] = False
    """On a task that predicts tokens, its values cannot be compared across tokenizers."""
    reads: ClassVar[tuple[str, ...]]
    """The keys that it needs in each record."""

    @property
    def costly(self) -> bool:
        """It needs generated text, which only `final` records hold."""
        return "hypothesis" in self.reads

    @abstractmethod
    def compute(self, records: Sequence[Record]) -> float: ...

    def signature(self, records: Sequence[Record]) -> str | None:
        """What a paper must state for the figure to be reproducible, if anything."""
        return None


Metrics = Annotated[tuple[Metric, ...], Choice("metric", many=True)]


def default_metrics(*names: str) -> Any:
    return as_written(names)


class Task(Part, ABC):
    """An objective. Losses are sums with their counts, so averaging is exact however split."""

    kind: ClassVar[str] = "task"
    families: ClassVar[tuple[str, ...]]
    """The families that it can train."""
    head: ClassVar[str]
    """The head that it trains."""
    predicts_tokens: ClassVar[bool] = False
    couples_batch: ClassVar[bool] = False
    """An example's loss depends on the others in its batch."""
    keeps: ClassVar[tuple[str, ...]]
    """The keys of its final records."""
    metrics: Metrics
    """The first is the main one. Each task redeclares this field with its defaults."""
    _format: int = 2

    @model_validator(mode="after")
    def _metrics_apply(self) -> Self:
        names = [metric.entry().name for metric in self.metrics]
        for name, metric in zip(names, self.metrics, strict=True):
            if names.count(name) > 1:
                raise OptionError("metrics", f"'{name}' is listed twice. Remove one of them.")
            if missing := [key for key in metric.reads if key not in self.keeps]:
                raise OptionError(
                    "metrics",
                    f"'{name}' does not apply to {self.entry().name}, which records no "
                    f"{' or '.join(missing)}. Remove it.",
                )
        return self

    @abstractmethod
    def needs(self, model: Family) -> Needs:
        """What it asks of the data, for a model with these options."""

    def settled_needs(self, model: Family, start: str | None) -> Needs:
        """Like `needs`, but it may read files. `start` names the trained model to begin from."""
        return self.needs(model)

    @property
    def scored(self) -> "Task":
        """The task that the trained model does: this one, or the one that it wraps."""
        return self

    @property
    def teachers(self) -> tuple[str, ...]:
        """The trained models that its loss runs beside the one that it trains."""
        return ()

    def as_format_1(self) -> Self:
        """With the defaults that a run of format 1 had, where they have changed."""
        task = self.model_copy()
        task._format = 1
        return task

    def check(self, model: Model) -> None:
        """Raises early for what would fail after training. `model` is on the meta device."""

    def copies_weights(self, model: Family) -> bool:
        """Whether a new model with these options starts from the weights of a trained one."""
        return False

    def calibrate(self, model: Model, data: Data) -> None:
        """Before training, sets what depends on the data's statistics, such as a target scale."""

    def equip(self, model: Model, data: Data) -> None:
        """Readies a model for step 0. What only the loss needs goes in `model.scaffold`."""
        model.scaffold = self.scaffold(model.options)

    def scaffold(self, model: Family) -> nn.Module | None:
        """New layers that only the loss runs. They are trained and count as cost, but not saved."""
        return None

    def target_settings(self, model: Family) -> tuple[Any, ...]:
        """What decides the held-out targets, beside the data. Scores under others go unranked."""
        return ()

    def at(self, done: float) -> Self:
        """The task whose loss applies when this share of the run is done."""
        return self

    def model_options(self, data: Data, model: Family) -> dict[str, Any]:
        """The options that the data and the task settle: sizes and the head."""
        # A head of the user's own is kept: only its author knows which tasks it suits.
        options: dict[str, Any] = {"head": self.head} if model.head.entry().built_in else {}
        if data.preprocess:
            return options | {
                "image_size": data.preprocess.size,
                "channels": data.preprocess.channels,
            }
        assert data.tokenizer
        options["vocab_size"] = data.tokenizer.vocab_size
        if data.target_tokenizer:
            options["target_vocab_size"] = data.target_tokenizer.vocab_size
        return options

    @abstractmethod
    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: Family
    ) -> Batch:
        """The model's inputs for `rows`, with `targets`. Each row's masking comes from its seed."""

    @property
    def passes_images_on(self) -> bool:
        """Whether `batch` leaves `pixel_values` unread, so that they may still be uint8 in it."""
        return getattr(self.batch, "passes_images_on", False)

    @property
    def rows_together(self) -> int:
        """So many neighbours in a training batch read each other, and so share a device's pass."""
        return 1

    def count(self, batch: Batch) -> int:
        """How many terms `loss` sums over."""
        return int((batch["targets"] != IGNORED).sum())

    @abstractmethod
    def loss(self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None) -> Tensor:
        """The summed training loss, from one call of `model`, which also fills `aux_losses`."""

    @abstractmethod
    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        """One record per row. Costly keys, such as generated text, are left out unless `final`."""

    def reporting(self, model: Family) -> Self:
        """With the further metrics that a final score has by default for such a model."""
        return self

    def pooled(self, records: Sequence[Record]) -> Sequence[Record]:
        """The records that metrics read, where an example's score depends on the whole split."""
        return records

    def summarize(self, records: Sequence[Record]) -> dict[str, float]:
        """Each metric that the records allow, by name."""
        records = self.pooled(records)
        return {name: metric.compute(records) for name, metric in self._known(records).items()}

    def notices(self, split: str, records: Sequence[Record]) -> list[Notice]:
        """What the records of a split show to have been cut, beyond what the data knows of."""
        return []

    def signatures(self, records: Sequence[Record]) -> dict[str, str]:
        """The signature of each metric that has one, such as sacrebleu's, by name."""
        signed = {name: metric.signature(records) for name, metric in self._known(records).items()}
        return {name: signature for name, signature in signed.items() if signature}

    def _known(self, records: Sequence[Record]) -> dict[str, Metric]:
        keys = records[0].keys()
        return {metric.entry().name: metric for metric in self.metrics if set(metric.reads) <= keys}


def passes_images_on(batch: _Method) -> _Method:
    """Marks a task's `batch`. A subclass that overrides it gets finished images again."""
    batch.passes_images_on = True  # type: ignore[attr-defined]
    return batch


def by_row(**columns: Any) -> list[Record]:
    """Records from columns that hold one value per row."""
    values = [c.tolist() if isinstance(c, Tensor | np.ndarray) else c for c in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
