"""Whether a teacher suits a student, and which of their values and weights belong together."""

import re
from collections.abc import Iterator

from torch import nn

from tzoo.blocks.options import StackOptions
from tzoo.blocks.stack import Stack
from tzoo.core.errors import TzooError
from tzoo.data.base import Data
from tzoo.models import recording
from tzoo.models.base import Model
from tzoo.models.vit import Vit
from tzoo.tasks.base import Task
from tzoo.tasks.distillation.recipes import Match, Recipe

_BLOCK = re.compile(r"^(.+)\.blocks\.(\d+)(?=\.)")
_UNCOPIED = "or set task.recipe.copy_layers=false"


def refuse_misfits(student: Model, teacher: Model, task: Task, recipe: Recipe, data: Data) -> None:
    """Raises if the teacher does not suit the student. Both may be on the meta device."""
    for reason in _misfits(student, teacher, task, recipe, data):
        raise TzooError(f"task.teacher: {reason}.")
    for match in matches(student, teacher, recipe):
        for who, model, name in (
            ("student", student, match.student),
            ("teacher", teacher, match.teacher),
        ):
            if name not in recording.names(model):
                raise TzooError(f"task.recipe: the {who} has no {name}. Give that loss weight 0.")
    copied_weights(student, teacher, recipe)


def _misfits(
    student: Model, teacher: Model, task: Task, recipe: Recipe, data: Data
) -> Iterator[str]:
    ours, theirs, objective = student.options, teacher.options, task.entry().name
    if (
        not {theirs.entry().name, theirs.interface} & set(task.families)
        or theirs.images != ours.images
    ):
        yield f"is of type {theirs.entry().name}, which cannot do this {objective}. Choose another"
    for name in ("tokenizer", "target_tokenizer"):
        # A teacher without a tokenizer can be checked only by the size of its vocabulary.
        own, taught = (getattr(each, name) or each.tokenizer for each in (data, teacher))
        if own and (
            own.backend.get_vocab() != taught.backend.get_vocab()
            if taught
            else len(own.backend.get_vocab()) != getattr(theirs, "vocab_size", None)
        ):
            yield (
                "its vocabulary differs from the student's. Choose another teacher, or train a new "
                "student with no data.tokenizer, which then takes the teacher's"
            )
    if teacher.preprocess and data.preprocess != teacher.preprocess:
        yield "it takes images of another size or normalization. Give the student the teacher's"
    if (theirs.prefix_length or 0) > (ours.prefix_length or 0) and task.predicts_tokens:
        yield "its prefix would show it the student's targets. Give the student as long a prefix"
    if recipe.soft:
        head = theirs.head.entry()
        if head.built_in and head.name != task.head:
            yield f"its head is '{head.name}', not '{task.head}'. Fine-tune it on {objective} first"
        classes = not task.predicts_tokens and theirs.num_classes != ours.num_classes
        if classes or (teacher.labels and data.labels and teacher.labels != data.labels):
            labels = [
                ", ".join(map(str, (names or range(options.num_classes or 0))[:10]))
                for names, options in ((teacher.labels, theirs), (data.labels, ours))
            ]
            yield (
                f"its labels ({labels[0]}) differ from the student's ({labels[1]}). "
                "Choose another, or rename the data's with data.label_names"
            )
    if recipe.compares_stacks:
        plain = "or use recipe: soft_targets"
        if _stacks(student).keys() != _stacks(teacher).keys():
            yield f"its stacks are not those of the student. Choose one of the same type, {plain}"
        vits = (it for it in (ours, theirs) if isinstance(it, Vit))
        if len({(it.grid, it.has_cls, it.registers) for it in vits}) > 1:
            yield f"it has other tokens. Use its patch_size, cls_token and registers, {plain}"


def matches(student: Model, teacher: Model, recipe: Recipe) -> list[Match]:
    """The recipe's matches in every stack, under the values' full names."""
    return [
        match._replace(
            student=f"{path}.{match.student}",
            teacher=f"{path}.{match.teacher}",
            projection=match.projection and f"{path.replace('.', '_')}_{match.projection}",
        )
        for path, ours, theirs in _paired(student, teacher, recipe)
        for match in recipe.matches(ours, theirs)
        if match.weight
    ]


def projections(student: Model, teacher: Model, recipe: Recipe) -> nn.ModuleDict:
    made = nn.ModuleDict()
    for path, ours, theirs in _paired(student, teacher, recipe):
        for match in matches(student, teacher, recipe):
            own = match.student.startswith(f"{path}.")
            if own and match.projection and match.projection not in made:
                made[match.projection] = projection = nn.Linear(ours.dim, theirs.dim)
                if ours.dim == theirs.dim:
                    nn.init.eye_(projection.weight)
                nn.init.zeros_(projection.bias)
    return made


def copied_weights(student: Model, teacher: Model, recipe: Recipe) -> dict[str, str]:
    """Maps each student weight that is copied from the teacher to the teacher's name for it."""
    blocks = {}
    for path, ours, theirs in _paired(student, teacher, recipe):
        for own, taught in reversed(list(enumerate(recipe.copied(ours, theirs) or ()))):
            blocks[path, str(ours.block_of(own))] = f"{path}.blocks.{theirs.block_of(taught)}"
    if not blocks:
        return {}
    if teacher.options.quantization:
        raise TzooError(f"task.teacher: is quantized. Use the original, {_UNCOPIED}.")
    ours, theirs = student.options, teacher.options
    if not ours.parametrization.keeps_meaning(theirs.parametrization, theirs.depth, ours.depth):
        raise TzooError(
            "model.parametrization: the student starts from the teacher's weights, which mean "
            f"something else under it. Give it {theirs.parametrization.dump()}, {_UNCOPIED}."
        )
    held, names = teacher.state_dict(), {}
    same_head = ours.head == theirs.head
    for name, weight in student.state_dict().items():
        source = _BLOCK.sub(lambda found: blocks[found[1], found[2]], name)
        if source not in held or (name.startswith("head.") and not same_head):
            continue
        if held[source].shape != weight.shape:
            raise TzooError(
                f"model: the student starts from the teacher's weights, but its {name} has shape "
                f"{tuple(weight.shape)}, not {tuple(held[source].shape)}. Give it the teacher's "
                f"sizes apart from depth, {_UNCOPIED}."
            )
        names[name] = source
    return names


def _stacks(model: Model) -> dict[str, StackOptions]:
    return {path: it.options for path, it in model.named_modules() if isinstance(it, Stack)}


def _paired(
    student: Model, teacher: Model, recipe: Recipe
) -> list[tuple[str, StackOptions, StackOptions]]:
    if not recipe.compares_stacks:
        return []
    theirs = _stacks(teacher)
    return [(path, ours, theirs[path]) for path, ours in _stacks(student).items()]
