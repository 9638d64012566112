"""A model's metrics on one split, with every example counted once however many ranks share it."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from tzoo.data.windows import Windows
from tzoo.models.base import Model
from tzoo.tasks import by_position
from tzoo.tasks.base import Record
from tzoo.training import ranks
from tzoo.training.loaders import EvaluationLoader, MicroBatch
from tzoo.training.setup import Setup
from tzoo.training.sharding import streamed

DTYPES = {"32": torch.float32, "64": torch.float64, "bf16": torch.bfloat16, "16": torch.float16}


@dataclass
class Scores:
    values: dict[str, float]
    signatures: dict[str, str]
    records: list[Record] = field(default_factory=list)
    """One for each example, in the order of the split."""
    by_position: dict[str, list[float]] = field(default_factory=dict)
    running_text: bool = False
    """The records are consecutive windows of one text, so neighbours are not independent."""


@dataclass
class Scorer:
    """Collects the records of this rank's micro-batches."""

    model: Model
    setup: Setup
    split: str
    precision: str
    final: bool = True
    """Includes the metrics that need generated text."""
    records: dict[int, Record] = field(default_factory=dict)

    def add(self, micro_batch: MicroBatch) -> None:
        """All ranks call this equally often, some with a micro-batch that has no rows."""
        with streamed(self.model):
            if len(micro_batch.rows):
                self._add(micro_batch)

    def _add(self, micro_batch: MicroBatch) -> None:
        bits, mode = self.precision.split("-")
        device = next(self.model.parameters()).device.type
        mixed = (
            torch.autocast(device, DTYPES[bits], cache_enabled=True) if mode == "mixed" else None
        )
        with torch.no_grad(), mixed or nullcontext():
            split = self.setup.data.splits[self.split]
            found = self.setup.run.task.records(
                self.model, micro_batch.batch, split, micro_batch.rows, self.final
            )
        self.records |= zip(micro_batch.rows.tolist(), found, strict=True)

    def scores(self) -> Scores:
        by_row = {row: it for share in ranks.gathered(self.records) for row, it in share.items()}
        records, task = [by_row[row] for row in sorted(by_row)], self.setup.run.task.scored
        curve = by_position.curve(records)
        records = [{k: v for k, v in each.items() if k != by_position.KEY} for each in records]
        records = list(task.pooled(records))
        running = isinstance(self.setup.data.splits[self.split], Windows)
        return Scores(task.summarize(records), task.signatures(records), records, curve, running)


def score(model: Model, setup: Setup, split: str, precision: str = "32-true") -> Scores:
    """Evaluates `model` where it is, after converting it to a true precision's type."""
    bits, mode = precision.split("-")
    dtype = DTYPES[bits] if mode == "true" else torch.float32
    device = next(model.to(dtype).eval().parameters()).device
    scorer = Scorer(model, setup, split, precision)
    for micro_batch in EvaluationLoader(setup, split, ranks.rank(), ranks.size()):
        scorer.add(micro_batch.to(device, dtype))
    return scorer.scores()
