"""What the tasks that predict tokens share."""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from tzoo.blocks.context import AuxLoss
from tzoo.data.base import IGNORED, Batch, Data, Split
from tzoo.models.base import Model
from tzoo.tasks.base import Record, Task, by_row


class TokenPrediction(Task):
    """Cross-entropy over a vocabulary, computed by the model at the scored places only."""

    head = "lm"
    predicts_tokens = True
    keeps: ClassVar[tuple[str, ...]] = ("loss", "count", "correct")

    z_loss: NonNegativeFloat = 0.0
    """Also trains on this multiple of the squared logsumexp of the logits, which keeps them from
    drifting; PaLM uses 1e-4. The reported loss leaves it out."""

    @property
    def loss_options(self) -> dict[str, Any]:
        """The keyword arguments that the model's call takes in training only."""
        return {"z_loss": self.z_loss} if self.z_loss else {}

    def inputs(self, model: Model, batch: Batch) -> dict[str, Any]:
        """The keyword arguments of the model's call."""
        return batch

    def loss(self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None) -> Tensor:
        return model.loss(**self.inputs(model, batch), **self.loss_options, aux_losses=aux_losses)

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        return token_records(model, batch, *self.token_scores(model, batch))

    def token_scores(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each target's loss, and the token that was predicted in its place."""
        losses, predicted = model.score(**self.inputs(model, batch))
        return losses.detach().cpu().double(), predicted.cpu()


def token_records(model: Model, batch: Batch, losses: Tensor, predicted: Tensor) -> list[Record]:
    targets, writer = batch["targets"].cpu(), model.target_tokenizer or model.tokenizer
    scored = targets != IGNORED
    right = scored & (predicted == targets)
    # GPT-2 calls its end token the unknown one too, although it knows every text.
    if writer and writer.unknown_id not in (None, writer.end_id):
        right &= targets != writer.unknown_id  # it stands for text that the model cannot write
    return by_row(loss=losses.where(scored, 0).sum(1), count=scored.sum(1), correct=right.sum(1))


def real_tokens(batch: Batch) -> Tensor:
    """Where a batch of `text` holds tokens and not padding."""
    marks = batch.get("segment_ids", batch.get("attention_mask"))
    return torch.ones_like(batch["input_ids"], dtype=torch.bool) if marks is None else marks != 0


def noise_seeds(data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Evaluation rows are corrupted alike in every run, so that their losses can be compared."""
    return np.asarray(seeds if split is data.splits.get("train") else rows).astype(np.uint64)
