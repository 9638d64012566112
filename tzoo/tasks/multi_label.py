"""Any number of labels for each text or image."""

from typing import Annotated, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from tzoo.blocks.context import AuxLoss
from tzoo.core.errors import OptionError
from tzoo.data.base import Batch, Data, Form, Split
from tzoo.data.class_names import distinct
from tzoo.models.base import Model
from tzoo.models.multi_label import THRESHOLD
from tzoo.tasks.base import Metrics, Record, by_row, default_metrics
from tzoo.tasks.class_weights import ClassWeights, class_counts, named_weights, weights_beside
from tzoo.tasks.mixing import Mixing, mixed


class MultiLabel(Mixing):
    """Give a text, a pair of texts or an image any number of labels, each by its own sigmoid."""

    families: ClassVar[tuple[str, ...]] = ("encoder", "decoder", "seq2seq", "vit")
    form: ClassVar[Form] = "label_sets"
    keeps = (
        *("loss", "count", "correct", "labels", "predictions", "probabilities"),
        *("hits", "wrong", "decisions", "logits", "label_indices"),
    )

    threshold: Annotated[float, Field(gt=0, lt=1)] = THRESHOLD
    """A label is given where its probability is above this. The model keeps it for `predict`."""
    class_weights: ClassWeights = None
    """How much more a missed label costs in training than a false one: `balanced`, for the rows
    without it over those with it, or a mapping by name."""
    metrics: Metrics = default_metrics(
        "micro_f1", "macro_f1", "mean_average_precision", "accuracy", "loss"
    )
    """What evaluation reports; the first is the main one."""

    @model_validator(mode="after")
    def _refuse_metrics_of_one_choice(self) -> Self:
        for name in {it.entry().name for it in self.metrics} & {"perplexity", "entity_f1"}:
            raise OptionError("metrics", f"'{name}' does not apply to multi_label. Remove it.")
        return self

    def check(self, model: Model) -> None:
        if isinstance(self.class_weights, dict):
            named_weights(self.class_weights, model.labels)

    def calibrate(self, model: Model, data: Data) -> None:
        split = data.splits["train"]
        present = torch.from_numpy(class_counts(split, len(data.labels or ()))).double()
        odds = present.clamp(min=1) / (len(split) - present).clamp(min=1)
        if self.class_weights == "balanced":
            model.class_weights = 1 / odds
        elif self.class_weights:
            model.class_weights = named_weights(self.class_weights, data.labels)
        # Most labels are rare. A new head starts at their odds (Lin et al., 2017), since it would
        # otherwise spend its first steps on saying no, and bend the layers below to do so.
        is_new = "head.output.bias" in model.changes or not (model.origin or model.task)
        if is_new and (bias := dict(model.named_parameters()).get("head.output.bias")) is not None:
            weights = 1 if model.class_weights is None else model.class_weights.clamp(min=1e-3)
            bias.detach().copy_((odds * weights).log())
            if "head.output.bias" in model.changes:
                model.changes["head.output.bias"] = "new, at the labels' odds"

    def count(self, batch: Batch) -> int:
        return len(batch["targets"])

    def loss(self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None) -> Tensor:
        batch = mixed(batch, model.options.num_classes or 0)
        logits = self.outputs(model, batch, aux_losses)
        return _row_losses(logits, batch["targets"], weights_beside(logits, model)).sum()

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        logits, targets = self.outputs(model, batch).detach().cpu(), batch["targets"].cpu()
        assert model.labels
        names, shares = np.array(distinct(model.labels), object), logits.sigmoid().numpy()
        wanted, given = targets.bool().numpy(), shares > self.threshold
        return by_row(
            loss=_row_losses(logits.double(), targets),
            count=[1] * len(logits),
            correct=(wanted == given).all(1).astype(int),
            labels=[names[row].tolist() for row in wanted],
            predictions=[names[row].tolist() for row in given],
            probabilities=[own[row].tolist() for own, row in zip(shares, given, strict=True)],
            hits=[names[row].tolist() for row in wanted & given],
            wrong=(wanted != given).sum(1),
            decisions=[len(names)] * len(logits),
            logits=list(logits.numpy()),  # arrays, which take an eighth of the memory of lists
            label_indices=[row.nonzero()[0].tolist() for row in wanted],
        )


def _row_losses(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """The binary cross-entropy, averaged over the labels as in `transformers`."""
    return F.binary_cross_entropy_with_logits(
        logits, targets.to(logits.dtype), pos_weight=weights, reduction="none"
    ).mean(1)
