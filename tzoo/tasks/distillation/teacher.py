"""The frozen model that a student learns from."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from tzoo.data.base import Batch
from tzoo.hub import sources
from tzoo.hub.naming import fingerprint
from tzoo.models import recording
from tzoo.models.base import Model
from tzoo.ops.hardware import compute_dtype
from tzoo.tasks.base import Task
from tzoo.tasks.distillation.lessons import FEATURES, LOGITS, Lesson, Ragged, compact
from tzoo.tasks.distillation.losses import Logits
from tzoo.tasks.distillation.notes import Notes


class Teacher:
    """Not a module, so that no optimizer, checkpoint or sharding ever sees it."""

    def __init__(self, source: str, task: Task, names: Sequence[str], notes: Notes | None) -> None:
        """`names` are all the values that the run will ask for."""
        self.source, self.task, self.names, self.notes = source, task, tuple(names), notes
        self.model = sources.load(source).requires_grad_(False)
        self.place: tuple[torch.device, torch.dtype, torch.dtype] | None = None

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def lesson(
        self, batch: Batch, rows: Tensor | None, names: Sequence[str], like: Tensor
    ) -> Lesson:
        """Its values for a batch, on the device and in the precision of the student's `like`."""
        self._move(like)
        if self.notes is None or rows is None:
            return self._teach(batch, names)
        key = (
            self._identity,
            self.names,
            like.device.type,
            str(like.dtype),
            str(compute_dtype(like)),
        )
        lesson = self.notes.read(rows.tolist(), names, key, self._teach_all)
        return {name: Ragged(*(x.to(like.device) for x in it)) for name, it in lesson.items()}

    @cached_property
    def _identity(self) -> str:
        return f"{fingerprint(self.source)} on {self.task.entry().name}"

    def _move(self, like: Tensor) -> None:
        if self.place == (place := (like.device, like.dtype, compute_dtype(like))):
            return
        self.place = place
        self.model.to(like.device, like.dtype)
        # Autocast would otherwise narrow every frozen matrix again at every step.
        for block in () if self.model.options.quantization else self.model.blocks():
            for module in block.modules():
                if isinstance(module, nn.Linear):
                    module.to(compute_dtype(like))

    def _teach_all(self, batch: Batch) -> Lesson:
        assert self.place
        return self._teach({key: it.to(self.place[0]) for key, it in batch.items()}, self.names)

    @torch.no_grad()
    def _teach(self, batch: Batch, names: Sequence[str]) -> Lesson:
        assert self.place
        missing = set(recording.names(self.model, "mask", *names))

        def stop_after(name: str) -> Callable[[Tensor], Tensor]:
            def hook(value: Tensor) -> Tensor:
                missing.discard(name)
                if not missing:
                    raise _Enough
                return value

            return hook

        with (
            recording.record(self.model, *missing) as values,
            recording.intervene(self.model, {name: stop_after(name) for name in missing}),
            suppress(_Enough),
        ):
            self.task.loss(self.model, batch, None)
        lesson = compact(values, names, batch)
        for name in lesson.keys() - {LOGITS}:  # as narrow as the cache would keep them
            lesson[name] = lesson[name]._replace(items=lesson[name].items.to(self.place[2]))
        return lesson


class _Enough(Exception):
    """Ends the teacher's pass once every value is there, such as before a vocabulary's logits."""


def outcome(model: Model) -> str:
    """The name of the value that a model's logits are had from."""
    return LOGITS if model.head is None else FEATURES


def logits(model: Model, lesson: Lesson) -> Logits:
    layer = () if model.head is None else model.head.weights(model.output_table())
    return Logits(lesson[outcome(model)].items, *layer)
