"""The task that wraps another."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor, nn

from tzoo.core.errors import OptionError, TzooError
from tzoo.core.notices import Notice
from tzoo.core.options import Choice, as_written
from tzoo.data.base import Batch, Data, Needs, Split
from tzoo.hub import sources
from tzoo.hub.naming import Source
from tzoo.models import recording
from tzoo.models.base import Family, Model
from tzoo.models.transfer import skeleton
from tzoo.ops.host import upload
from tzoo.tasks.base import Record, Task
from tzoo.tasks.distillation import losses, pairing
from tzoo.tasks.distillation.activations import compact, scored_places
from tzoo.tasks.distillation.recipes import Match, Recipe
from tzoo.tasks.distillation.teacher import Teacher, logits, logits_source
from tzoo.tasks.distillation.teacher_cache import TeacherCache
from tzoo.tasks.multi_label import MultiLabel

if TYPE_CHECKING:
    from tzoo.blocks.context import AuxLoss

_ROWS = "training_rows"
_PROBED_ROWS = 64


class DistillationModules(nn.Module):
    """The projections are trained and checkpointed with the student. The teacher is neither."""

    def __init__(self, teacher: Teacher, projections: nn.ModuleDict) -> None:
        super().__init__()
        self.teacher, self.projections = teacher, projections


def _wrapped(name: str) -> Any:
    return property(lambda self: getattr(self.task, name))


class Distillation(Task):
    """Train a student on any task, with a trained model as its teacher.

    A new student takes the teacher's tokenizer, preprocessing and labels. It is evaluated and saved
    as a plain model of the wrapped task.
    """

    families: ClassVar[Any] = _wrapped("families")
    head: ClassVar[Any] = _wrapped("head")
    predicts_tokens: ClassVar[Any] = _wrapped("predicts_tokens")
    couples_batch: ClassVar[Any] = _wrapped("couples_batch")
    rows_together: ClassVar[Any] = _wrapped("rows_together")
    keeps: ClassVar[Any] = _wrapped("keeps")
    passes_images_on: ClassVar[Any] = _wrapped("passes_images_on")
    metrics: ClassVar[Any] = _wrapped("metrics")  # type: ignore[misc]

    task: Annotated[Task, Choice("task")]
    """What the student is to learn, with its metrics."""
    teacher: Source
    """`hf:NAME`, `hf:FOLDER`, a model folder or a run folder."""
    recipe: Annotated[Recipe, Choice("recipe", "soft_targets")] = as_written("soft_targets")
    """What the student imitates."""
    cache: bool = False
    """Keeps the teacher's values on disk for later epochs and runs; for examples that repeat."""

    @model_validator(mode="after")
    def _has_one_teacher(self) -> Self:
        if isinstance(self.task, Distillation):
            raise OptionError("task", "a student has one teacher. Name a plain task here")
        if getattr(self.task, "multi_token", None):
            raise OptionError("task.multi_token", "a student does not train on it. Remove it")
        if self.task.head == "pixels":
            raise OptionError("task", "pixels are not distilled. Distil the fine-tuned classifier")
        if self.cache and self.task.couples_batch:
            raise OptionError("cache", "this task's outputs depend on the whole batch. Remove it")
        return self

    @property
    def scored(self) -> Task:
        return self.task

    @property
    def teachers(self) -> tuple[str, ...]:
        return (self.teacher,) if self.recipe.soft or self.recipe.compares_stacks else ()

    def as_format_1(self) -> Self:
        return super().as_format_1().model_copy(update={"task": self.task.as_format_1()})

    def check(self, model: Model) -> None:
        self.task.check(model)

    def copies_weights(self, model: Family) -> bool:
        return any(self.recipe.copied(stack, stack) for stack in model.stacks)

    def at(self, done: float) -> Self:
        return self.model_copy(update={"recipe": self.recipe.at(done)})

    def needs(self, model: Family) -> Needs:
        return self.task.needs(model)

    def settled_needs(self, model: Family, start: str | None) -> Needs:
        teacher, needs = self._outline(), self.task.settled_needs(model, self.teacher)
        if start not in (None, self.teacher) and self.copies_weights(model):
            raise TzooError(
                f"model.from: the teacher's layers would replace the weights of {start}. "
                "Describe a new model, or set task.recipe.copy_layers=false."
            )
        limits = [limit for limit in (needs.max_length, teacher.options.length_limit) if limit]
        needs = replace(needs, max_length=min(limits, default=None), preprocess=teacher.preprocess)
        needs = replace(needs, usual_prefix=needs.usual_prefix or teacher.prefix)
        if self.cache:  # which keeps one row of a batch for each example
            needs = replace(needs, packs=False)
        if teacher.options.head.entry().name == self.task.head:
            needs = replace(needs, labels=teacher.labels)
        tokenizer, target_tokenizer = (
            each.as_format_1() if each and self._format == 1 else each
            for each in (teacher.tokenizer, teacher.target_tokenizer)
        )
        # The teacher may pass on what it memorized, so its training data is never held out.
        return replace(
            needs, tokenizer=tokenizer, target_tokenizer=target_tokenizer, history=teacher.history
        )

    def model_options(self, data: Data, model: Family) -> dict[str, Any]:
        teacher, options = self._outline(), self.task.model_options(data, model)
        for key in options.keys() & {"vocab_size", "target_vocab_size"}:
            options[key] = max(options[key], getattr(teacher.options, key, None) or 0)
        student = skeleton(model.changed(options))
        pairing.refuse_misfits(student, teacher, self.task, self.recipe, data)
        if self.cache and "train" in data.splits and self._varies(data, student.options):
            raise TzooError(
                "task.cache: these examples differ each time they are read (by masking, a random "
                "offset or augmentation), so nothing that is kept would be used again. Remove it."
            )
        return options

    def equip(self, model: Model, data: Data) -> None:
        cache = None
        if self.cache and (split := data.splits.get("train")):
            cache = TeacherCache(split, partial(self.task.batch, data, split, model=model.options))
        _, names = self._names(model, pairing.matches(model, self._outline(), self.recipe))
        teacher = Teacher(self.teacher, self.task, names, cache)
        held, copied = teacher.model.state_dict(), pairing.copied_weights
        start = {own: held[name] for own, name in copied(model, teacher.model, self.recipe).items()}
        model.load_state_dict(start, strict=False)
        if (self.recipe.soft or start) and teacher.model.options.num_classes == 1:
            model.target_scale = teacher.model.target_scale  # so that both heads mean the same
        model.scaffold = DistillationModules(
            teacher, pairing.projections(model, teacher.model, self.recipe)
        )

    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: Family
    ) -> Batch:
        batch = self.task.batch(data, split, rows, seeds, model)
        cached = self.cache and split is data.splits.get("train")
        return batch | {_ROWS: torch.tensor(rows)} if cached else batch

    def count(self, batch: Batch) -> int:
        return self.task.count(batch)

    def loss(self, model: Model, batch: Batch, aux_losses: "list[AuxLoss] | None") -> Tensor:
        scaffold, recipe, batch = model.scaffold, self.recipe, dict(batch)
        assert isinstance(scaffold, DistillationModules), "the model comes from Setup.build_model"
        rows, teacher = batch.pop(_ROWS, None), scaffold.teacher
        matches = pairing.matches(model, teacher.model, recipe)
        own_names, taught_names = self._names(model, matches)
        if not own_names:
            return recipe.hard * self.task.loss(model, batch, aux_losses)
        taught = teacher.activations(batch, rows, taught_names, like=next(model.parameters()))
        with recording.record(model, "mask", *own_names) as values:
            # Even at weight 0: a sharded model starts its backward pass from its output.
            loss = recipe.hard * self.task.loss(model, batch, aux_losses)
        own = compact(values, own_names, batch)
        # Weight each row's mean by its number of targets. Dividing by the batch's total is then
        # right for every term, however the batch is split.
        shares = upload(scored_places(batch).sum(1), loss.device)
        if recipe.soft:
            ours, theirs = logits(model, own), logits(teacher.model, taught)
            if "candidates" in batch:
                soft = losses.span_loss(ours, theirs, batch["candidates"], recipe.temperature)
            else:
                apart = isinstance(self.task, MultiLabel)
                summed = losses.soft_loss(ours, theirs, recipe.temperature, apart)
                soft = summed / max(len(ours.features), 1) * shares.sum()
            loss = loss + recipe.soft * soft
        for match in matches:
            items, counts = own[match.student]
            if match.projection:
                items = scaffold.projections[match.projection](items)
            means = losses.row_means(*match.distance(items, taught[match.teacher].items), counts)
            loss = loss + match.weight * (means * shares).sum()
        return loss

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        return self.task.records(model, batch, split, rows, final)

    def notices(self, split: str, records: Sequence[Record]) -> list[Notice]:
        return self.task.notices(split, records)

    def summarize(self, records: Sequence[Record]) -> dict[str, float]:
        return self.task.summarize(records)

    def _names(self, model: Model, matches: list[Match]) -> tuple[list[str], list[str]]:
        """The values to record in the student, and in the teacher."""
        head = [logits_source(model)] if self.recipe.soft else []
        own, taught = {match.student for match in matches}, {match.teacher for match in matches}
        return [*sorted(own), *head], [*sorted(taught), *head]

    def _outline(self) -> Model:
        try:
            return sources.outline(self.teacher)
        except TzooError as error:
            raise TzooError(f"task.teacher: {error}") from None

    def _varies(self, data: Data, model: Family) -> bool:
        split = data.splits["train"]
        rows = np.linspace(0, len(split) - 1, min(len(split), _PROBED_ROWS)).astype(int)
        draws = np.random.default_rng(0).integers(2**63, size=(2, len(rows)))
        first, second = (self.task.batch(data, split, rows, seeds, model) for seeds in draws)
        return not all(key in second and value.equal(second[key]) for key, value in first.items())
