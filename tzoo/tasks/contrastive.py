"""Matching images with their captions."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tzoo.blocks.context import AuxLoss
from tzoo.blocks.hooks import through
from tzoo.data.base import Batch, Data, Needs, Split
from tzoo.models.base import Family, Model
from tzoo.models.dual_encoder import DualEncoder, cosines
from tzoo.ops.host_sums import summed_over_ranks
from tzoo.tasks.base import Metrics, Record, Task, by_row, default_metrics, passes_images_on
from tzoo.tasks.retrieval import ranked
from tzoo.tasks.supervised import image_needs

_INPUTS = ("input_ids", "attention_mask", "pixel_values")


class Contrastive(Task):
    """Each image picks its caption from the whole batch, and each caption its image.

    Negatives come from all devices, so the gradient is that of one device.
    """

    families = ("dual_encoder",)
    head = "none"
    couples_batch = True
    keeps = ("loss", "count", "caption_rank", "image_rank")

    metrics: Metrics = default_metrics(
        "caption_recall", "caption_recall_5", "image_recall", "image_recall_5", "loss"
    )
    """What evaluation reports, over the whole split; the first is the main one."""

    def needs(self, model: Family) -> Needs:
        if model.interface != "dual_encoder":
            return Needs("captions")
        tower = cast(DualEncoder, model).image_tower
        return image_needs(Needs("captions", max_length=model.length_limit), tower)

    def model_options(self, data: Data, model: Family) -> dict[str, Any]:
        assert data.tokenizer
        return super().model_options(data, model) | {"vocab_size": data.tokenizer.vocab_size}

    @passes_images_on
    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: Family
    ) -> Batch:
        return split.batch(rows, seeds)

    def count(self, batch: Batch) -> int:
        return len(batch["input_ids"])

    def loss(self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None) -> Tensor:
        images, texts = _factors(model, batch, aux_losses)
        everyone, first = _gathered(torch.stack([images, texts], 1))
        all_images, all_texts = everyone.unbind(1)
        # Only this device's rows are scored, so the logits grow with its share of the batch.
        logits = torch.cat([cosines(images, all_texts), cosines(texts, all_images)])
        logits = through(model.hooks, "logits", logits)
        own = torch.arange(first, first + len(images), device=logits.device)
        return F.cross_entropy(logits, own.repeat(2), reduction="sum") / 2

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        """The embeddings, which `pooled` ranks once it has them all."""
        images, texts = (list(each.detach().cpu().numpy()) for each in _factors(model, batch))
        ids = {"image_id": batch["image_ids"], "caption_id": batch["caption_ids"]}
        return by_row(image=images, caption=texts, **ids)

    def pooled(self, records: Sequence[Record]) -> Sequence[Record]:
        if "image" not in records[0]:  # they are ranked already
            return records
        ids = ({key: record[key] for key in ("image_id", "caption_id")} for record in records)
        return [ranks | own for ranks, own in zip(ranked(records), ids, strict=True)]


def _factors(
    model: Model, batch: Batch, aux_losses: list[AuxLoss] | None = None
) -> tuple[Tensor, Tensor]:
    return model(**{key: batch[key] for key in _INPUTS}, factors=True, aux_losses=aux_losses)


def _gathered(rows: Tensor) -> tuple[Tensor, int]:
    """The rows of all devices, which may hold unequal numbers, and where this one's begin."""
    if not (dist.is_available() and dist.is_initialized()):
        return rows, 0
    counts = torch.zeros(dist.get_world_size(), dtype=torch.long)
    counts[dist.get_rank()] = len(rows)
    counts = summed_over_ranks(counts)
    before, after = int(counts[: dist.get_rank()].sum()), int(counts[dist.get_rank() + 1 :].sum())
    return _Summed.apply(F.pad(rows, (0, 0, 0, 0, before, after))), before


class _Summed(torch.autograd.Function):
    """The sum over devices. Every device's loss reads it, so its gradient is their sum too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Summed.forward(ctx, gradient)
