"""What a student is asked to imitate, and how much each part counts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import Part
from tzoo.tasks.distillation.losses import Distance, cosine_distance, score_error, squared_error

if TYPE_CHECKING:
    from tzoo.blocks.options import StackOptions


class Match(NamedTuple):
    """A loss between a student and a teacher activation. Names are relative to a stack."""

    student: str
    teacher: str
    distance: Distance
    weight: float
    projection: str | None = None
    """Names a learned map to the teacher's width; matches may share one."""


class Recipe(Part):
    """The student matches the teacher's softened outputs (Hinton et al., 2015)."""

    kind: ClassVar[str] = "recipe"

    temperature: PositiveFloat = 2.0
    """Divides both models' logits, which brings out the teacher's second choices."""
    soft: NonNegativeFloat = 1.0
    """The weight of the divergence from the teacher's outputs; in a regression, squared error."""
    hard: NonNegativeFloat = 0.0
    """The weight of the task's own loss."""

    @model_validator(mode="after")
    def _trains_the_head(self) -> Self:
        if not (self.soft or self.hard or self.compares_stacks):
            raise OptionError("soft", "with soft and hard both 0 nothing is learnt. Raise one")
        return self

    @property
    def compares_stacks(self) -> bool:
        """It has `matches` or `copied` layers, so both models must have the same stacks."""
        return False

    def matches(self, student: "StackOptions", teacher: "StackOptions") -> Iterator[Match]:
        """The values to match inside one stack. Those of weight 0 are skipped."""
        return iter(())

    def copied(self, student: "StackOptions", teacher: "StackOptions") -> tuple[int, ...] | None:
        """The teacher's layer that each of the student's starts as, if it starts from them."""
        return None

    def at(self, done: float) -> Self:
        """The weights in force when this share of the run is done."""
        return self


class DistilBert(Recipe):
    """Soft targets, the task loss and a cosine loss, from alternate layers (Sanh et al., 2019)."""

    soft: NonNegativeFloat = 5.0
    """The weight of the divergence from the teacher's outputs."""
    hard: NonNegativeFloat = 2.0
    """The weight of the task's own loss."""
    cosine: NonNegativeFloat = 1.0
    """The weight of the cosine distance of the last hidden states, projected if widths differ."""
    copy_layers: bool = True
    """The student starts as the teacher's embeddings, `layers` and head. It must be as wide."""
    layers: tuple[NonNegativeInt, ...] | None = None
    """The teacher's layer for each of the student's; if unset, evenly spaced from the first."""

    @model_validator(mode="after")
    def _layers_are_used(self) -> Self:
        if self.layers is not None and not self.copy_layers:
            raise OptionError("layers", "none is copied. Remove it, or set copy_layers: true")
        return self

    @property
    def compares_stacks(self) -> bool:
        return bool(self.cosine or self.copy_layers)

    def matches(self, student: "StackOptions", teacher: "StackOptions") -> Iterator[Match]:
        projection = None if student.dim == teacher.dim else "output"
        yield Match("output", "output", cosine_distance, self.cosine, projection)

    def copied(self, student: "StackOptions", teacher: "StackOptions") -> tuple[int, ...] | None:
        spaced = tuple(layer * teacher.depth // student.depth for layer in range(student.depth))
        return _fitting(self.layers or spaced, student, teacher) if self.copy_layers else None


class TinyBert(Recipe):
    """Embeddings, hidden states and attention scores, then soft labels (Jiao et al., 2020)."""

    temperature: PositiveFloat = 1.0
    """Divides both models' logits."""
    embeddings: NonNegativeFloat = 1.0
    """The weight of the squared error of the projected embeddings."""
    hidden: NonNegativeFloat = 1.0
    """The weight of the squared error of each layer's projected output."""
    scores: NonNegativeFloat = 1.0
    """The weight of the squared error of each layer's self-attention scores, before the softmax."""
    layers: tuple[NonNegativeInt, ...] | None = None
    """The teacher's layer for each of the student's; if unset, evenly spaced up to the last."""
    first_phase: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of the run spent on those three. The rest is spent on `soft` and `hard`."""

    @model_validator(mode="after")
    def _both_phases_teach(self) -> Self:
        if not (self.embeddings or self.hidden or self.scores):
            raise OptionError("hidden", "the first phase has no loss. Use recipe: soft_targets")
        if self.first_phase < 1 and not (self.soft or self.hard):
            raise OptionError("soft", "the second phase has no loss. Raise it, or first_phase to 1")
        return self

    @property
    def compares_stacks(self) -> bool:
        return True

    def matches(self, student: "StackOptions", teacher: "StackOptions") -> Iterator[Match]:
        if self.scores and student.heads != teacher.heads:
            raise TzooError(
                f"model.heads: scores are matched head by head, and the teacher has {teacher.heads}"
                f", not {student.heads}. Use as many, or set task.recipe.scores=0."
            )
        yield Match("embedding", "embedding", squared_error, self.embeddings, "embedding")
        ends = (-(-(layer + 1) * teacher.depth // student.depth) for layer in range(student.depth))
        layers = _fitting(self.layers or tuple(end - 1 for end in ends), student, teacher)
        for own, taught in enumerate(layers):
            yield Match(f"{own}.hidden", f"{taught}.hidden", squared_error, self.hidden, "hidden")
            names = (f"{layer}.attention.scores" for layer in (own, taught))
            yield Match(next(names), next(names), score_error, self.scores)

    def at(self, done: float) -> Self:
        idle = ("soft", "hard") if done < self.first_phase else ("embeddings", "hidden", "scores")
        return self.model_copy(update=dict.fromkeys(idle, 0.0))


def _fitting(
    layers: tuple[int, ...], student: "StackOptions", teacher: "StackOptions"
) -> tuple[int, ...]:
    if len(layers) != student.depth or max(layers) >= teacher.depth:
        raise TzooError(
            f"task.recipe.layers: is {list(layers)}. Give {student.depth} numbers, one for each of "
            f"the student's layers, from 0 to {teacher.depth - 1}."
        )
    return layers
