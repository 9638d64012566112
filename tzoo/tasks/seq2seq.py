"""Writing one text for another."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import field_validator, model_validator

from tzoo.core.errors import OptionError, TzooError
from tzoo.core.notices import Notice
from tzoo.core.options import Probability, as_written
from tzoo.data.base import IGNORED, Batch, Data, Needs, Split
from tzoo.data.sentences import Pairs
from tzoo.decoding import answers
from tzoo.decoding.options import Generation
from tzoo.models.base import Family, Model
from tzoo.ops.host import on_host, upload
from tzoo.tasks.base import Metrics, Record, default_metrics
from tzoo.tasks.token_prediction import TokenPrediction


class TeacherForcing(TokenPrediction):
    """The decoder reads the start token and then the targets, one place late."""

    families = ("seq2seq",)

    def inputs(self, model: Model, batch: Batch) -> dict[str, Any]:
        targets = batch["targets"]
        shifted = F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=model.special.start)
        real = upload(on_host(targets) != IGNORED, targets.device)
        decoder = {"decoder_input_ids": shifted, "decoder_attention_mask": real}
        if model.options.prefix_length is not None:
            # As in decoding, the prompt is the start token; a longer one would show the targets.
            decoder["prefix_lengths"] = upload(
                torch.ones(len(targets), dtype=torch.long), targets.device
            )
        return batch | decoder


class Seq2SeqTask(TeacherForcing):
    """Write a target text for a source text: translation, summaries, any text to text."""

    keeps = (
        *TeacherForcing.keeps,
        "hypothesis",
        "reference",
        "references",
        "weight",
        "group",
        "cut",
    )

    label_smoothing: Probability = 0.1
    """The share of each target spread over the vocabulary, in training only."""
    prefix: str | None = None
    """Put before each source, here and when the model is used. Unset, the model's own, which
    the prefixes of a mix replace."""
    generation: Generation = as_written({})
    """How the texts that BLEU, ROUGE and the like score are generated."""
    metrics: Metrics = default_metrics("bleu", "chrf", "loss", "accuracy")
    """What evaluation reports; the first is the main one."""

    @field_validator("generation", mode="before")
    @classmethod
    def _null_is_empty(cls, given: Any) -> Any:
        return {} if given is None else given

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

    def as_format_1(self) -> Self:
        generation = self.generation.as_format_1()
        return super().as_format_1().model_copy(update={"generation": generation})

    @property
    def writes(self) -> bool:
        return any(metric.costly for metric in self.metrics)

    def check(self, model: Model) -> None:
        if self.writes:
            answers.check(model, self.generation)
        elif self._format > 1 and self.generation != Generation():
            raise TzooError(
                "task.generation: none of task.metrics scores generated text. "
                "Add bleu, rouge_l or the like, or set task.generation=null."
            )

    def calibrate(self, model: Model, data: Data) -> None:
        """Drops each of a checkpoint's limits on the output's length that a new target breaks."""
        if self._format == 1:
            return
        limits, train = model.generation, data.splits["train"]
        longest = data.longest_target or 0
        shortest = train.targets.lengths.min() if isinstance(train, Pairs) else math.inf
        broken = [k for k in ("max_length", "max_new_tokens") if limits.get(k, math.inf) <= longest]
        broken += [k for k in ("min_length", "min_new_tokens") if limits.get(k, -1) >= shortest]
        model.generation = {key: it for key, it in limits.items() if key not in broken}

    def needs(self, model: Family) -> Needs:
        return Needs("pairs", max_length=model.length_limit, prefix=self.prefix)

    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: Family
    ) -> Batch:
        pairs = dict(split.batch(rows, seeds))
        pairs["targets"] = pairs.pop("target_ids")
        return pairs

    @property
    def loss_options(self) -> dict[str, Any]:
        return super().loss_options | {"label_smoothing": self.label_smoothing}

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        records = super().records(model, batch, split, rows, final)
        alike = split.alike(rows)
        for record, same in zip(records, alike, strict=True):
            record["group"] = same[0]
        if not (final and self.writes):
            return records
        # A source with several references in this batch is answered once.
        places = {same[0]: place for place, same in enumerate(alike)}
        chosen = [*places.values()]
        ids, mask = on_host(batch["input_ids"])[chosen], batch.get("attention_mask")
        mask = None if mask is None else on_host(mask)[chosen]
        found = answers.answers(model, ids, mask, self.generation, self._format)
        written = dict(zip(places, found, strict=True))
        for record, same, reference in zip(records, alike, split.references(rows), strict=True):
            answer, references = written[same[0]], split.references(np.array(same))
            record |= {"hypothesis": answer.text, "reference": reference, "cut": answer.cut_off}
            record |= {"references": references, "weight": 1 / len(same)}
        return records

    def notices(self, split: str, records: Sequence[Record]) -> list[Notice]:
        if not (cut := sum(record.get("cut", False) for record in records)):
            return []
        text = (
            f"The length limit ended {cut:,} of {len(records):,} generated texts before the model "
            "did. Unless they merely repeat themselves, raise task.generation.max_new_tokens."
        )
        return [Notice("cut", split, text)]
