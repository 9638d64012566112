"""What the tasks that learn from labelled examples share."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from tzoo.blocks.context import AuxLoss
from tzoo.core.errors import TzooError
from tzoo.data.base import Batch, Data, Form, Needs, Split
from tzoo.models.base import Family, Model
from tzoo.tasks.base import Task, passes_images_on


class Supervised(Task):
    """The base of tasks that compare a head's outputs with the labels of the data."""

    form: ClassVar[Form]
    head = "classifier"

    def needs(self, model: Family) -> Needs:
        if not model.images:
            hops = getattr(model, "hops", 0) > 0
            return Needs(self.form, summarized=True, max_length=model.length_limit, hops=hops)
        return image_needs(Needs(self.form), model)

    def model_options(self, data: Data, model: Family) -> dict[str, Any]:
        options = super().model_options(data, model)
        typed = model.interface in ("encoder", "decoder")
        if typed and data.token_types > getattr(model, "token_types", data.token_types):
            options["token_types"] = data.token_types
        return options | {"num_classes": len(data.labels) if data.labels else 1}

    @passes_images_on
    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: Family
    ) -> Batch:
        examples = dict(split.batch(rows, seeds))
        examples["targets"] = examples.pop("labels")
        return examples

    def outputs(
        self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None = None
    ) -> Tensor:
        inputs = {key: value for key, value in batch.items() if key != "targets"}
        return head_outputs(model, inputs, aux_losses)


def image_needs(needs: Needs, model: Any) -> Needs:
    """`model` holds the options of a model or a tower that reads images."""
    if model.image_size and len(set(model.image_shape)) > 1:
        raise TzooError("model.image_size: data sets give square images. Give one number.")
    side = model.image_size and model.image_shape[0]
    return replace(needs, image_size=side or None, channels=model.channels)


def head_outputs(model: Model, inputs: Batch, aux_losses: list[AuxLoss] | None = None) -> Tensor:
    """What the head makes of a batch of texts or images, in any family."""
    inputs, options = dict(inputs), model.options
    if options.interface == "seq2seq" and not getattr(options, "decoder_reads_source", False):
        # The head reads the decoder's first step, which attends to the whole input.
        start = model.special.start or 0
        inputs["decoder_input_ids"] = torch.full_like(inputs["input_ids"][:, :1], start)
    if options.interface == "seq2seq" or not getattr(options, "token_types", 0):
        inputs.pop("token_type_ids", None)  # as in DistilBERT, the separator is enough
    outputs = model(**inputs, aux_losses=aux_losses)
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))
