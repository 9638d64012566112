"""Writing a short text for a long one."""

from dataclasses import replace
from typing import Any

from tzoo.data.base import Data, Needs
from tzoo.decoding.options import Generation
from tzoo.hub import sources
from tzoo.hub.usage import BY_TASK
from tzoo.models.base import Family, Model
from tzoo.tasks.base import Metrics, default_metrics
from tzoo.tasks.seq2seq import Seq2SeqTask


class Summarization(Seq2SeqTask):
    """`seq2seq` scored by ROUGE, with the prefix and the search that a checkpoint names for it."""

    metrics: Metrics = default_metrics("rouge_l", "rouge_1", "rouge_2", "rouge_lsum", "loss")
    """What evaluation reports; the first is the main one."""

    def settled_needs(self, model: Family, start: str | None) -> Needs:
        needs = self.needs(model)
        if start and self.prefix is None:
            advice = _advised(sources.outline(start, head="lm"))
            return replace(needs, usual_prefix=advice.get("prefix") or "")
        return needs

    def check(self, model: Model) -> None:
        self._set_search(model)
        super().check(model)

    def calibrate(self, model: Model, data: Data) -> None:
        self._take_advice(model)
        super().calibrate(model, data)
        self._set_search(model)

    def equip(self, model: Model, data: Data) -> None:
        self._set_search(model)

    def _set_search(self, model: Model) -> None:
        """The model keeps the options of generation, so that it later writes what was scored."""
        self._take_advice(model)
        merged = Generation.over(model.generation, self.generation.dump())
        model.generation = merged.model_dump(mode="json", exclude_defaults=True)

    def _take_advice(self, model: Model) -> None:
        """Moves the checkpoint's advice into the model's own settings, so it is taken only once."""
        if advice := _advised(model):
            assert model.origin
            model.generation = model.generation | {k: v for k, v in advice.items() if k != "prefix"}
            others = {k: v for k, v in model.origin.extras[BY_TASK].items() if k != "summarization"}
            model.origin = replace(model.origin, extras=model.origin.extras | {BY_TASK: others})


def _advised(model: Model) -> dict[str, Any]:
    extras = model.origin.extras if model.origin else {}
    return extras.get(BY_TASK, {}).get("summarization", {})
