"""One label for each text or image."""

from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tzoo.blocks.context import AuxLoss
from tzoo.core.errors import TzooError
from tzoo.core.options import Probability
from tzoo.data.base import IGNORED, Batch, Data, Form, Split
from tzoo.data.class_names import distinct
from tzoo.models.base import Family, Model
from tzoo.tasks.base import Metrics, Record, by_row, default_metrics
from tzoo.tasks.class_weights import ClassWeights, class_counts, named_weights, weights_beside
from tzoo.tasks.label_metrics import TOP, Top5Accuracy
from tzoo.tasks.mixing import Mixing, mixed

_USUAL_METRICS = ("accuracy", "macro_f1", "loss")


class Classification(Mixing):
    """Give a text, a pair of texts or an image one label."""

    families: ClassVar[tuple[str, ...]] = ("encoder", "decoder", "seq2seq", "vit")
    form: ClassVar[Form] = "classes"
    keeps = ("loss", "count", "correct", "labels", "predictions", "probabilities", "correct_top5")

    label_smoothing: Probability = 0.0
    """The share of each label spread over all classes, in training only."""
    class_weights: ClassWeights = None
    """What each class's examples count for in training: `balanced`, for the inverse of how common
    it is, or a mapping by name, in which the others count 1."""
    metrics: Metrics = default_metrics(*_USUAL_METRICS)
    """What evaluation reports; the first is the main one. With more than five classes, a final
    score adds `top5_accuracy` to these defaults."""

    def check(self, model: Model) -> None:
        if isinstance(self.class_weights, dict):
            named_weights(self.class_weights, model.labels)
        classes = model.options.num_classes or 0
        if classes <= TOP and any(isinstance(it, Top5Accuracy) for it in self.metrics):
            raise TzooError(f"task.metrics: with {classes} classes top5_accuracy is 1. Remove it.")

    def reporting(self, model: Family) -> Self:
        usual = tuple(metric.entry().name for metric in self.metrics) == _USUAL_METRICS
        is_recorded = type(self).records is Classification.records
        if usual and is_recorded and (model.num_classes or 0) > TOP:
            return self.model_copy(update={"metrics": (*self.metrics, Top5Accuracy())})
        return self

    def calibrate(self, model: Model, data: Data) -> None:
        if self.class_weights == "balanced":
            counts = class_counts(data.splits["train"], len(data.labels or ()))
            # As in scikit-learn, so that the mean weight of a training example is 1.
            share = counts.sum() / np.count_nonzero(counts)
            model.class_weights = torch.from_numpy(np.where(counts, share / counts.clip(1), 1))
        elif self.class_weights:
            model.class_weights = named_weights(self.class_weights, data.labels)

    def loss(self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None) -> Tensor:
        batch = mixed(batch, model.options.num_classes or 0)
        logits = self.outputs(model, batch, aux_losses).flatten(0, -2)
        targets, weights = batch["targets"], weights_beside(logits, model)
        targets = targets if targets.is_floating_point() else targets.flatten()
        return F.cross_entropy(
            logits, targets, weights, reduction="sum", label_smoothing=self.label_smoothing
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

        # As for `argmax`, the first of equal logits wins, so that a tie flatters no score.
        own = logits.gather(-1, targets.clamp(min=0)[..., None])
        earlier = torch.arange(logits.shape[-1]) < targets[..., None]
        ahead = (~(logits <= own) | (earlier & (logits == own))).sum(-1)
        shares = zip(logits.detach().softmax(-1).amax(-1).numpy(), scored.numpy(), strict=True)
        return by_row(
            loss=F.cross_entropy(logits.mT, targets, reduction="none").double().sum(1),
            count=scored.sum(1),
            correct=(predicted == targets).sum(1),
            labels=named(targets),
            predictions=named(predicted),
            probabilities=[row[keep].tolist() for row, keep in shares],
            correct_top5=((ahead < TOP) & scored).sum(1),
        )
