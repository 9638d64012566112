"""Finding the answer to a question in a passage."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from tzoo.blocks.context import AuxLoss
from tzoo.core.notices import Notice
from tzoo.data.base import Batch, Data, Needs, Split
from tzoo.data.passages import Questions
from tzoo.hub import sources
from tzoo.models.base import Family, Model
from tzoo.tasks.base import Metrics, Record, default_metrics
from tzoo.tasks.spans import MAX_ANSWER_LENGTH, best_answers, span_logits
from tzoo.tasks.squad_metrics import answer_words
from tzoo.tasks.supervised import Supervised

_LEAST_AT_ONCE = 8


class QuestionAnswering(Supervised):
    """Mark the answer to a question in a passage of any length, or say that it holds none."""

    families = ("encoder",)
    form = "spans"
    head = "span"
    keeps = (
        *("loss", "count", "chance_loss", "hypothesis", "reference", "references"),
        *("question", "start", "end", "score", "group", "cut"),
    )

    overlap: NonNegativeInt | None = None
    """The tokens that neighbouring windows share. Unset, the model's own, or else a third of
    `data.length` and at most 128."""
    max_answer_length: PositiveInt | None = None
    """In tokens. Unset, that of the longest training answer, and at least 15."""
    unanswerable: bool | None = None
    """Whether the answer may be empty. Unset, it may if a training question has no answer."""
    metrics: Metrics = default_metrics("squad_f1", "squad_exact_match", "loss")
    """What evaluation reports; the first is the main one."""

    def needs(self, model: Family) -> Needs:
        return Needs("spans", max_length=model.length_limit, overlap=self.overlap)

    def settled_needs(self, model: Family, start: str | None) -> Needs:
        needs = self.needs(model)
        if start and self.overlap is None:
            return replace(
                needs, overlap=sources.outline(start, head="none").answering.get("overlap")
            )
        return needs

    def model_options(self, data: Data, model: Family) -> dict[str, Any]:
        return super().model_options(data, model) | {"num_classes": None}

    def calibrate(self, model: Model, data: Data) -> None:
        learnt = {
            "max_answer_length": max(data.longest_target or 0, MAX_ANSWER_LENGTH),
            "unanswerable": data.counts["train/unanswerable"] > 0,
        }
        model.answering = model.answering | learnt | self._asked()

    def equip(self, model: Model, data: Data) -> None:
        # A checkpoint does not say whether it may abstain, so the data that it is scored on does.
        needed = any(data.counts[f"{split}/unanswerable"] for split in data.splits)
        model.answering = {"unanswerable": needed} | model.answering | self._asked()

    def _asked(self) -> dict[str, Any]:
        return self.model_dump(exclude={"metrics"}, exclude_none=True)

    def loss(self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None) -> Tensor:
        logits = span_logits(model, batch, aux_losses)
        return F.cross_entropy(logits, batch["targets"], reduction="sum")

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        assert isinstance(split, Questions) and model.tokenizer
        # However many windows there are, a pass holds no more than the batch's size.
        size, targets, logits = max(len(rows), _LEAST_AT_ONCE), batch["targets"].cpu(), []
        for start in range(0, len(targets), size):
            part = {key: value[start : start + size] for key, value in batch.items()}
            logits.append(span_logits(model, part).detach().cpu())
        counts, records = split.batch_rows(rows), []
        longest = model.answering.get("max_answer_length", MAX_ANSWER_LENGTH)
        by_question = (each.split(counts) for each in (torch.cat(logits), targets))
        for row, own, wanted in zip(rows, *by_question, strict=True):
            windows = split.examples[row]
            best = best_answers(model, split.reader, windows, own.unbind(), 1).ranked[0]
            # As in SQuAD 2.0, a gold answer such as "the" does not count.
            golds = [text for text in split.rows[row].answer.texts if answer_words(text)] or [""]
            spans = [window.answer for window in windows if window.answer]
            records.append(
                {"loss": F.cross_entropy(own.double(), wanted, reduction="sum").item()}
                | {"count": wanted.numel(), "group": split.groups[row]}
                | {"chance_loss": sum(2 * math.log(len(it.tokens) + 1) for it in windows)}
                | {"question": split.rows[row].texts[0], "hypothesis": best.answer}
                | {"start": best.start, "end": best.end, "score": best.score}
                | {"reference": golds[0], "references": golds}
                | {"cut": any(last - first >= longest for first, last in spans)}
            )
        return records

    def notices(self, split: str, records: Sequence[Record]) -> list[Notice]:
        cut = sum(record["cut"] for record in records)
        text = (
            f"{cut:,} of its {len(records):,} gold answers are longer than the model's may be. "
            "Raise task.max_answer_length."
        )
        return [Notice("cut", split, text)] if cut else []
