"""One number for each text or image."""

import numpy as np
from torch import Tensor

from tzoo.blocks.context import AuxLoss
from tzoo.data.base import Batch, Data, Split
from tzoo.models.base import Model
from tzoo.ops.host import on_host
from tzoo.tasks.base import Metrics, Record, by_row, default_metrics
from tzoo.tasks.supervised import Supervised


class Regression(Supervised):
    """Give a text, a pair of texts or an image a number, by least squares."""

    families = ("encoder", "decoder", "seq2seq", "vit")
    form = "numbers"
    keeps = ("loss", "count", "value", "estimate")

    metrics: Metrics = default_metrics("rmse", "pearson", "loss")
    """What evaluation reports; the first is the main one."""

    standardize: bool = True
    """Learns targets less their training mean, over their deviation. Outputs keep their units."""

    def calibrate(self, model: Model, data: Data) -> None:
        new_head = any(name.startswith("head.output.") for name in model.changes)
        if model.origin and not (model.target_scale or new_head):
            return  # a checkpoint's own regression head gives the data's units already
        model.target_scale = None
        if self.standardize:
            split = data.splits["train"]
            if (targets := getattr(split, "labels", None)) is None:
                rows = np.arange(len(split))
                targets = split.batch(rows, rows)["labels"]
            values = np.asarray(targets, np.float64)
            model.target_scale = float(values.mean()), float(values.std()) or 1.0

    def count(self, batch: Batch) -> int:
        return len(batch["targets"])  # -100 is a number like any other here

    def loss(self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None) -> Tensor:
        _, deviation = model.target_scale or (0, 1)
        outputs = self.outputs(model, batch, aux_losses)[:, 0]
        return ((outputs - batch["targets"].to(outputs.dtype)) / deviation).square().sum()

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        values = on_host(batch["targets"]).double()
        estimates = self.outputs(model, batch)[:, 0].cpu().double()
        losses = (estimates - values).square()
        return by_row(loss=losses, count=[1] * len(rows), value=values, estimate=estimates)
