"""Writing one text for another."""

from typing import TYPE_CHECKING, Self

import numpy as np
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor

from tzoo.core.errors import OptionError
from tzoo.core.options import Probability, as_written
from tzoo.data.base import IGNORED, Batch, Data, Needs, Split
from tzoo.decoding.options import Generation
from tzoo.tasks.base import Metrics, Record, default_metrics
from tzoo.tasks.token_prediction import TokenPrediction

if TYPE_CHECKING:
    from tzoo.blocks.context import AuxLoss
    from tzoo.models.base import Family, Model


class TeacherForcing(TokenPrediction):
    """The decoder reads the start token and then the targets, one place late."""

    families = ("seq2seq",)

    def inputs(self, model: "Model", batch: Batch) -> Batch:
        targets = batch["targets"]
        shifted = F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=model.special.start)
        decoder = {"decoder_input_ids": shifted, "decoder_attention_mask": targets != IGNORED}
        if model.options.prefix_length is not None:
            # As in decoding, the prompt is the start token; a longer one would show the targets.
            decoder["prefix_lengths"] = targets.new_ones(len(targets))
        return batch | decoder


class Seq2SeqTask(TeacherForcing):
    """Write a target text for a source text: translation, summaries, any text to text."""

    keeps = (*TeacherForcing.keeps, "hypothesis", "reference")

    label_smoothing: Probability = 0.1
    """The share of each target spread over the vocabulary, in training only."""
    generation: Generation = as_written({})
    """How the texts that BLEU, chrF and exact match score are generated."""
    metrics: Metrics = default_metrics("bleu", "chrf", "loss", "accuracy")
    """What evaluation reports; the first is the main one."""

    @model_validator(mode="after")
    def _writes_one_fixed_text(self) -> Self:
        if self.generation.num_return_sequences > 1:
            raise OptionError(
                "generation.num_return_sequences", "one text is scored for each source. Remove it."
            )
        if self.generation.samples:
            raise OptionError(
                "generation",
                "sampled text would make the score depend on how examples are batched. "
                "Use greedy or beam search.",
            )
        return self

    def needs(self, model: "Family") -> Needs:
        return Needs("pairs", max_length=model.length_limit)

    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: "Family"
    ) -> Batch:
        pairs = dict(split.batch(rows, seeds))
        pairs["targets"] = pairs.pop("target_ids")
        return pairs

    def loss(self, model: "Model", batch: Batch, aux_losses: "list[AuxLoss] | None") -> Tensor:
        inputs = self.inputs(model, batch)
        return model(**inputs, label_smoothing=self.label_smoothing, aux_losses=aux_losses)

    def records(
        self, model: "Model", batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        records = super().records(model, batch, split, rows, final)
        if final and any(metric.costly for metric in self.metrics):
            texts = zip(records, self._write(model, batch), split.references(rows), strict=True)
            for record, hypothesis, reference in texts:
                record |= {"hypothesis": hypothesis, "reference": reference}
        return records

    def _write(self, model: "Model", batch: Batch) -> list[str]:
        from tzoo.decoding.generate import generate

        tokenizer = model.target_tokenizer or model.tokenizer
        assert tokenizer
        options = self.generation.dump()
        options["do_sample"] = False  # whatever the checkpoint prefers
        ids = generate(model, batch["input_ids"], batch.get("attention_mask"), **options)
        return [tokenizer.decode(row) for row in ids.tolist()]
