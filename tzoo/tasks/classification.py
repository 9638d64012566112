"""One label for each text or image."""

from typing import ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tzoo.blocks.context import AuxLoss
from tzoo.core.options import Probability
from tzoo.data.base import IGNORED, Batch, Form, Split
from tzoo.data.class_names import distinct
from tzoo.models.base import Model
from tzoo.tasks.base import Metrics, Record, by_row, default_metrics
from tzoo.tasks.supervised import Supervised


class Classification(Supervised):
    """Give a text, a pair of texts or an image one label."""

    families: ClassVar[tuple[str, ...]] = ("encoder", "decoder", "seq2seq", "vit")
    form: ClassVar[Form] = "classes"
    keeps = ("loss", "count", "correct", "labels", "predictions")

    label_smoothing: Probability = 0.0
    """The share of each label spread over all classes, in training only."""
    metrics: Metrics = default_metrics("accuracy", "macro_f1", "loss")
    """What evaluation reports; the first is the main one."""

    def loss(self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None) -> Tensor:
        logits = self.outputs(model, batch, aux_losses).flatten(0, -2)
        targets = batch["targets"].flatten()
        return F.cross_entropy(
            logits, targets, reduction="sum", label_smoothing=self.label_smoothing
        )

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        # (rows, places): one place for a whole example, or one for each token.
        targets = batch["targets"].cpu().reshape(len(batch["targets"]), -1)
        logits = self.outputs(model, batch).cpu().reshape(*targets.shape, -1)
        predicted, scored = logits.argmax(-1), targets != IGNORED
        assert model.labels
        names = distinct(model.labels)

        def named(classes: Tensor) -> list[list[str]]:
            kept = zip(classes.numpy(), scored.numpy(), strict=True)
            return [[names[index] for index in row[keep]] for row, keep in kept]

        return by_row(
            loss=F.cross_entropy(logits.mT, targets, reduction="none").double().sum(1),
            count=scored.sum(1),
            correct=(predicted == targets).sum(1),
            labels=named(targets),
            predictions=named(predicted),
        )
