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
from tzoo.ops.host import on_host, upload
from tzoo.tasks.base import Task
from tzoo.tasks.distillation.activations import FEATURES, LOGITS, Activations, Ragged, compact
from tzoo.tasks.distillation.losses import Logits
from tzoo.tasks.distillation.teacher_cache import TeacherCache


class Teacher:
    """Holds the teacher outside the module tree, so that it is not optimized, saved or sharded."""

    def __init__(
        self, source: str, task: Task, names: Sequence[str], cache: TeacherCache | None
    ) -> None:
        """`names` are all the values that the run will ask for."""
        self.source, self.task, self.names, self.cache = source, task, tuple(names), cache
        self.model = sources.load(source).requires_grad_(False)
        self.place: tuple[torch.device, torch.dtype, torch.dtype] | None = None

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def activations(
        self, batch: Batch, rows: Tensor | None, names: Sequence[str], like: Tensor
    ) -> Activations:
        """Returns the teacher's activations, computed on the device and in the dtype of `like`."""
        self._move(like)
        if self.cache is None or rows is None:
            return self._compute(batch, names)
        key = (
            self._identity,
            self.names,
            like.device.type,
            str(like.dtype),
            str(compute_dtype(like)),
        )
        activations = self.cache.read(on_host(rows).tolist(), names, key, self._compute_all)
        return {
            name: Ragged(*(upload(x, like.device) for x in it)) for name, it in activations.items()
        }

    @cached_property
    def _identity(self) -> str:
        return f"{fingerprint(self.source)} on {self.task.entry().name}"

    def _move(self, like: Tensor) -> None:
        if self.place == (place := (like.device, like.dtype, compute_dtype(like))):
            return
        self.place = place
        self.model.to(like.device, like.dtype)
        # Cast once here, or autocast would cast every frozen matrix again at every step.
        for block in () if self.model.options.quantization else self.model.blocks():
            for module in block.modules():
                if isinstance(module, nn.Linear):
                    module.to(compute_dtype(like))

    def _compute_all(self, batch: Batch) -> Activations:
        assert self.place
        return self._compute(
            {key: upload(it, self.place[0]) for key, it in batch.items()}, self.names
        )

    @torch.no_grad()
    def _compute(self, batch: Batch, names: Sequence[str]) -> Activations:
        assert self.place
        missing = set(recording.names(self.model, "mask", *names))

        def stop_after(name: str) -> Callable[[Tensor], Tensor]:
            def hook(value: Tensor) -> Tensor:
                missing.discard(name)
                if not missing:
                    raise _StopForward
                return value

            return hook

        with (
            recording.record(self.model, *missing) as values,
            recording.intervene(self.model, {name: stop_after(name) for name in missing}),
            suppress(_StopForward),
        ):
            self.task.loss(self.model, batch, None)
        activations = compact(values, names, batch)
        for name in activations.keys() - {LOGITS}:  # as narrow as the cache would keep them
            activations[name] = activations[name]._replace(
                items=activations[name].items.to(self.place[2])
            )
        return activations


class _StopForward(Exception):
    """Ends the teacher's pass once every value is there, such as before a vocabulary's logits."""


def logits_source(model: Model) -> str:
    """The recorded value from which a model's logits can be computed."""
    return LOGITS if model.head is None else FEATURES


def logits(model: Model, activations: Activations) -> Logits:
    head = model.head
    layer = () if head is None else (*head.weights(model.output_table()), head.cap)
    return Logits(activations[logits_source(model)].items, *layer)
