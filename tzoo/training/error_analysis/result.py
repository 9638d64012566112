"""The error analysis of one held-out split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from tzoo.data.base import Form
from tzoo.data.class_names import distinct
from tzoo.tasks.base import Record
from tzoo.training.error_analysis.classes import ClassScores, Confusions, class_scores, confusions
from tzoo.training.error_analysis.examples import Prediction, errors_of, form_of, predictions_of
from tzoo.training.setup import Setup

WORST = 48


@dataclass
class ErrorAnalysis:
    form: Form
    predictions: list[Prediction]
    errors: list[Prediction]
    """The worst first."""
    classes: list[ClassScores] = field(default_factory=list)
    confusions: Confusions = field(default_factory=Counter)

    @classmethod
    def of(cls, setup: Setup, split: str, records: Sequence[Record]) -> Self | None:
        """None if the records hold no answers, as a language model's do not."""
        if not (predictions := predictions_of(setup, split, records)):
            return None
        found = cls(form_of(setup), predictions, errors_of(setup, split, predictions, WORST))
        if "predictions" in records[0]:
            found.classes = class_scores(records, distinct(setup.data.labels or ()))
            found.confusions = confusions(records)
        return found

    def prediction_rows(self) -> list[dict[str, Any]]:
        names, sample = ("text", "text_2"), self.predictions[0]
        keys = ("label", "prediction", "probability", "correct", "loss")
        kept = [key for key in keys if getattr(sample, key) is not None]
        return [
            {"example": it.example, "place": it.place, **dict(zip(names, it.texts, strict=False))}
            | {key: getattr(it, key) for key in kept}
            for it in self.predictions
        ]
