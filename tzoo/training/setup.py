"""From a run's config to its prepared data and its model's settled options."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch

from tzoo.blocks.declarations import overrides
from tzoo.core.documents import merge
from tzoo.core.errors import OptionError, TzooError
from tzoo.core.notices import Notice
from tzoo.data.base import IGNORED, Batch, Data, Needs
from tzoo.data.batching import TrainingBatches
from tzoo.data.class_names import distinct
from tzoo.data.history import SeenData
from tzoo.hub import sources
from tzoo.models import layerwise
from tzoo.models.base import Family, Model
from tzoo.models.metadata import Metadata, SpecialIds
from tzoo.models.transfer import skeleton
from tzoo.tasks.base import Task
from tzoo.tasks.regression import Regression
from tzoo.training import provenance
from tzoo.training.adaptation import adapt
from tzoo.training.config import Pretrained, Run
from tzoo.training.learning_rate import fine_tuning_rate, from_scratch_rate
from tzoo.training.recovery import recover

# A trained model keeps these: its tables may have spare rows, or it may have no token types.
_TRAINED_SIZES = ("vocab_size", "target_vocab_size", "token_types")
_VALIDATIONS = 10
# Evaluating an example costs a third of training on it, so this spends a tenth of the time.
_TRAINED_PER_VALIDATED = 3


@dataclass
class Setup:
    """A run that is ready to start. Nothing large is allocated until `build_model`."""

    run: Run
    """With the sizes and the head that the data and the task settle."""
    data: Data
    options: Family
    start: Metadata | None = None
    """The metadata of the trained model that the run starts from, if any."""
    notices: tuple[Notice, ...] = ()
    """What the checks before training found in the user's parts."""

    @property
    def has_new_labels(self) -> bool:
        """The starting model's output layer, if it has one, stands for other labels."""
        return bool(self.start and self.data.labels and self.data.labels != self.start.labels)

    @property
    def order_seed(self) -> int:
        """The data-order seed. Each further run on the same data gets another, for new batches."""
        return self.run.train.seed + self.data.repeats * 2**63

    @cached_property
    def batches(self) -> TrainingBatches:
        train = self.run.train
        return TrainingBatches(
            self.data.splits["train"],
            self.order_seed,
            train.batch_size,
            train.batch_tokens,
            train.group_by_length,
        )

    @cached_property
    def steps(self) -> int | None:
        """None under a budget of seconds; an estimate under one of tokens if lengths differ."""
        train = self.run.train
        if train.epochs:
            return max(1, round(train.epochs * self.batches.per_epoch))
        if train.tokens:
            return math.ceil(train.tokens / self.tokens_per_step)
        return train.steps

    @cached_property
    def tokens_per_step(self) -> float:
        """The mean over the first few batches."""
        batches = (self.batch("train", *self.batches[step]) for step in range(4))
        return sum(map(self.count_tokens, batches)) / 4

    @property
    def eval_every(self) -> int:
        train, splits = self.run.train, self.data.splits
        if train.eval_every:
            return train.eval_every
        if train.epochs and train.epochs > 1 and self.batches.per_epoch >= _VALIDATIONS:
            return self.batches.per_epoch
        spaced = math.ceil((self.steps or 1000) / _VALIDATIONS)
        if train.watches or "val" not in splits:
            return spaced
        val_steps = self.batches.per_epoch * len(splits["val"]) / len(splits["train"])
        return max(spaced, math.ceil(_TRAINED_PER_VALIDATED * val_steps))

    def batch(self, split: str, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        return self.run.task.batch(self.data, self.data.splits[split], rows, seeds, self.options)

    def count_tokens(self, batch: Batch) -> int:
        """The real tokens or patches that the model reads, in both stacks if it has two."""
        read = 0
        if "pixel_values" in batch:
            rows, _, height, width = batch["pixel_values"].shape
            read += rows * height * width // self.options.patch_size**2  # type: ignore[attr-defined]
        if "input_ids" in batch:
            marks = batch.get("segment_ids", batch.get("attention_mask"))
            read += batch["input_ids"].numel() if marks is None else int(marks.count_nonzero())
        writes = self.options.interface == "seq2seq"
        return read + (int((batch["targets"] != IGNORED).sum()) if writes else 0)

    @cached_property
    def outline(self) -> Model:
        """The model as it is trained, with shapes but no weights."""
        model = skeleton(self.options)
        model.adopt(self.start or Metadata(special=_special_ids(self.data, self.options)))
        self._take_from_data(model)
        return adapt(model, self.run.train.freeze, self.run.train.lora)

    def build_model(self, mesh: Any = None) -> Model:
        """The model at step 0, on the CPU. The caller's random state is left alone.

        With a `mesh` its layers are sharded, and all ranks must call this together.
        """
        train, start = self.run.train, self.run.model
        if mesh is not None and self._task_needs_whole_layers:
            return layerwise.shard_layers(self.build_model(), mesh)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(train.seed)
            if isinstance(start, Pretrained):
                relabelled = self.has_new_labels and train.steps != 0 and self.run.format > 1
                model = sources.load(
                    start.source, new_output=relabelled, mesh=mesh, **start.changes
                )
                if relabelled and self.start and self.start.labels:
                    _zero_output_layer(model)
                for name in ("history", "trained_on", "training_splits"):  # they may be recovered
                    setattr(model, name, getattr(self.start or model, name))
            else:
                model = layerwise.build(start, mesh)
                model.special = _special_ids(self.data, self.options)
            adapt(model, train.freeze, train.lora)
            anew = train.steps != 0 or not isinstance(start, Pretrained)
            if anew and "train" in self.data.splits:
                self.run.task.scored.calibrate(model, self.data)
            self.run.task.equip(model, self.data)
        self._take_from_data(model)
        model.task = self.run.task.scored.dump()
        provenance.note_data(model, self.run.data, self.data, train.steps != 0, anew)
        return (model if mesh is None else layerwise.shard_layers(model, mesh)).train()

    @property
    def _task_needs_whole_layers(self) -> bool:
        """It sets the layers' first values, or is a user's task that may."""
        task = self.run.task
        own = [part for part in task.parts() if isinstance(part, Task) and not part.is_built_in]
        sets = (overrides(part, Task, hook) for part in own for hook in ("equip", "calibrate"))
        return task.copies_weights(self.options) or any(sets)

    def _take_from_data(self, model: Model) -> None:
        for name in ("tokenizer", "target_tokenizer", "preprocess", "labels", "prefix"):
            setattr(model, name, getattr(self.data, name))


def _zero_output_layer(model: Model) -> None:
    """Zeroes the output layer. On trained features, a random one would be confidently wrong."""
    for name, parameter in model.named_parameters():
        if name.startswith("head.output."):
            parameter.detach().zero_()
            model.changes[name] = "new, at zero"


def _special_ids(data: Data, options: Family) -> SpecialIds:
    if not (writer := data.target_tokenizer or data.tokenizer):
        return SpecialIds()
    # T5's tokenizer has no start token, and its decoder starts from padding.
    pads = writer.start_id is None and options.interface == "seq2seq"
    return SpecialIds(writer.pad_id, writer.pad_id if pads else writer.start_id, writer.end_id)


def prepare(run: Run, compared: bool = False) -> Setup:
    """Reads and encodes the data, and settles the options. A `compared` run needs a score."""
    if run.train.precision == "bf16-true" and isinstance(run.task.scored, Regression):
        raise TzooError(
            "train.precision: bf16-true would round a regression's targets. Use bf16-mixed."
        )
    if run.format == 1:
        train = run.train.model_copy(update={"schedule": run.train.schedule.as_format_1()})
        run = run.model_copy(update={"train": train})
    teachers = _teachers(run)
    if isinstance(run.model, Pretrained) and run.train.steps != 0:
        setup = _fine_tuned(run, run.model, teachers, compared)
    elif isinstance(run.model, Pretrained):
        setup = _from_trained(run, run.model, teachers)
    else:
        setup = _anew(run, teachers)
    splits = setup.data.splits
    if run.train.steps != 0 and "train" not in splits:
        raise TzooError("data.train: there is no training data. Name it, or set train.steps=0.")
    if run.train.steps == 0 and not splits.keys() & {"val", "test"}:
        raise TzooError("data: there is nothing to evaluate. Set data.val or data.test.")
    if run.train.steps != 0 and run.train.watches and "val" not in splits:
        raise TzooError(
            "data.val: keep_best and early_stopping need validation data; test data never "
            "chooses a checkpoint. Name a file, or a fraction such as data.val=0.1."
        )
    setup.run.task.check(setup.outline)
    if run.train.steps == 0:
        return setup
    if run.format > 1:
        run.train.schedule.check(setup.steps)
    for teacher in teachers:
        if teacher.trained_on:  # it was saved without the hashes of its rows
            provenance.check_unknown_rows(teacher.trained_on, run.data, setup.data)
    return _with_rate(setup)


def _fine_tuned(run: Run, start: Pretrained, teachers: list[Model], compared: bool) -> Setup:
    """Lets the data source settle the hold-out and the budget that `run` leaves open."""
    needs_score = compared or run.train.watches or "val" in run.data.model_fields_set
    if reason := None if needs_score else run.data.reason_to_learn_whole():
        run = run.model_copy(update={"data": run.data.changed({"val": 0.0})})
    setup = _from_trained(run, start, teachers)
    if reason:
        setup.data.notices.append(Notice("changed", "", reason))
    is_open = run.leaves_budget and "train" in setup.data.splits
    if not (steps := is_open and run.data.fine_tuning_steps(lambda: setup.batches.per_epoch)):
        return setup
    train = run.train.model_copy(update={"steps": steps})
    return replace(setup, run=setup.run.model_copy(update={"train": train}))


def _teachers(run: Run) -> list[Model]:
    """Those whose training data this run must not hold out."""
    names = run.task.teachers if run.format > 1 and run.train.steps != 0 else ()
    try:
        return [recover(sources.outline(name), name, run.data) for name in names]
    except TzooError as error:
        raise TzooError(f"task.teacher: {error}") from None


def _needs(run: Run, options: Family, start: str | None, teachers: list[Model]) -> Needs:
    needs = run.task.settled_needs(options, start)
    history = reduce(SeenData.merged, (teacher.history for teacher in teachers), needs.history)
    return replace(needs, history=history, format=run.format, trains=run.train.steps != 0)


def _with_rate(setup: Setup) -> Setup:
    run, optimizer = setup.run, setup.run.train.optimizer
    rate = _suggested_rate(setup) if run.format > 1 and optimizer.settled() != optimizer else None
    train = run.train.model_copy(update={"optimizer": optimizer.settled(rate)})
    return replace(setup, run=run.model_copy(update={"train": train}))


def _suggested_rate(setup: Setup) -> float | None:
    if not (setup.start or setup.run.task.copies_weights(setup.options)):
        # Muon's updates are already scaled to their matrices.
        adamw = setup.run.train.optimizer.entry().name == "adamw"
        return from_scratch_rate(setup.options) if adamw else None
    origin = setup.start and setup.start.origin
    new_classes = len(setup.data.labels or ()) if setup.has_new_labels else 0
    model_type = origin.model_type if origin else None
    return fine_tuning_rate(setup.outline, model_type, new_classes, setup.steps)


def _anew(run: Run, teachers: list[Model]) -> Setup:
    assert isinstance(run.model, Family)
    data = run.data.prepare(_needs(run, run.model, None, teachers))
    settled = run.task.model_options(data, run.model)
    run.refuse_other_sizes(settled)
    options = run.model.changed(settled)
    return Setup(run.model_copy(update={"model": options}), data, options)


def _from_trained(run: Run, start: Pretrained, teachers: list[Model]) -> Setup:
    if "type" in start.changes:  # left from a run file whose model `model.from=...` replaces
        given, family = start.changes["type"], sources.options_of(start.source).entry().name
        if given != family:
            raise TzooError(f"model.type: {start.source} is of type {family}. Remove '{given}'.")
        start = Pretrained.model_validate({k: v for k, v in start.dump().items() if k != "type"})
    if "head" in start.changes:  # a new classifier needs a size until the data gives the true one
        asked_for = sources.options_of(start.source, **start.changes)
        if asked_for.head.predicts in ("classes", "token_classes") and not asked_for.num_classes:
            sized = {"from": start.source, **start.changes, "num_classes": 1}
            start = Pretrained.model_validate(sized)
    if run.train.steps == 0:  # nothing is learnt, so no teacher is needed
        run = run.model_copy(update={"task": run.task.scored})
    trained = recover(sources.outline(start.source, **start.changes), start.source, run.data)
    try:
        run.check_model(trained.options)
    except OptionError as error:
        raise TzooError(f"{error.key}: {error} (the model is {start.source}).") from None
    needs = _needs(run, trained.options, start.source, teachers)
    needs = provenance.needs_of(trained, needs, needs.trains)
    # Its labels stay, in their order, if they cover the data's.
    labels = tuple(trained.labels or ())
    needs = needs if needs.trains else replace(needs, labels=labels or None)
    data = run.data.prepare(needs)
    unguarded = run.format == 1 and not needs.trains
    if unguarded and provenance.draws_trained_rows(trained, run.data, data):
        data = run.data.prepare(needs := replace(needs, format=2))
    if data.labels and data.labels != labels and set(data.labels) <= set(distinct(labels)):
        data = run.data.prepare(replace(needs, labels=labels))
    provenance.check_held_out(trained, run.data, data, run.train.steps != 0, run.format)
    asked = run.task.model_options(data, trained.options)
    settled = {key: value for key, value in asked.items() if key not in _TRAINED_SIZES}
    run.refuse_other_sizes(settled)
    before, after = trained.options.dump(), trained.options.changed(settled).dump()
    changes = {key: value for key, value in settled.items() if before[key] != after[key]}
    start = Pretrained.model_validate({"from": start.source, **merge(start.changes, changes)})
    options = sources.options_of(start.source, **start.changes)
    return Setup(run.model_copy(update={"model": start}), data, options, trained)
