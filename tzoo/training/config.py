"""The run file: a model, a task, data, and how to train."""

import json
import logging
import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from tzoo.core import registry
from tzoo.core.documents import merge, read_yaml
from tzoo.core.errors import OptionError, TzooError, suggest
from tzoo.core.options import Choice, Options, as_written, parse, part_class, with_types
from tzoo.core.outputs import RUN
from tzoo.core.shipped import find_config
from tzoo.data.base import DataSource
from tzoo.hub.naming import Source
from tzoo.models.base import Family
from tzoo.models.migration import from_format_1
from tzoo.tasks.base import Metric, Task
from tzoo.tasks.benchmarks.options import Benchmarks
from tzoo.training.schedules import Schedule
from tzoo.training.settings import ALTERNATIVES, BUDGETS, Train

_SIZES = {
    "vocab_size": "Remove it, or size the tokenizer: {type: bpe, vocab_size: N} in data.tokenizer.",
    "target_vocab_size": "Remove it, or size data.target_tokenizer.",
    "num_classes": "Remove it, or check the labels.",
}


class Pretrained(Options):
    """A trained model to start from; further keys change its options."""

    model_config = ConfigDict(extra="allow")
    source: Source = Field(alias="from")
    """`hf:NAME`, `hf:FOLDER`, a model folder or a run folder."""
    _changes: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _keep_places(cls, given: Any, validate: Any) -> Self:
        """Keeps the changes with their file and line, since they are validated only later."""
        start = validate(given)
        if isinstance(given, Mapping):
            start._changes = {key: value for key, value in given.items() if key != "from"}
        return start

    @property
    def changes(self) -> dict[str, Any]:
        return self._changes


class Run(Options):
    """Everything that decides a training run."""

    format: Literal[1, 2] = 2
    """The version of this file's format. Format 1 keeps the splits and defaults of release 0.1."""
    model: Annotated[Family | Pretrained, Choice("model")]
    """A family or preset with its options, or `from:` a trained model."""
    task: Annotated[Task, Choice("task")]
    """The objective and its metrics."""
    data: Annotated[DataSource, Choice("data")]
    """Where the examples come from."""
    train: Train = as_written({})
    """How to train."""
    benchmarks: Benchmarks = ()
    """Tasks of lm-evaluation-harness on which the trained decoder is scored."""
    _written_sizes: dict[str, Any] = PrivateAttr(default_factory=dict)
    _leaves_budget: bool = PrivateAttr(False)

    @model_validator(mode="wrap")
    @classmethod
    def _fill_defaults_of_data(cls, given: Any, validate: Any) -> Self:
        run = validate(_with_defaults_of_data(given))
        if isinstance(given, Mapping) and isinstance(train := given.get("train", {}), Mapping):
            run._leaves_budget = all(train.get(key) is None for key in BUDGETS)
        return run

    @property
    def leaves_budget(self) -> bool:
        """No budget was written, so `train.steps` is only its default."""
        return self._leaves_budget

    @model_validator(mode="wrap")
    @classmethod
    def _note_written_sizes(cls, given: Any, validate: Any) -> Self:
        """Notes the sizes that a user wrote. Data overrides a preset's or a stored config's."""
        run = validate(given)
        model = given.get("model") if isinstance(given, Mapping) and "format" not in given else None
        if isinstance(model, Mapping):
            run._written_sizes = {key: model[key] for key in _SIZES if model.get(key)}
        return run

    def refuse_other_sizes(self, settled: Mapping[str, Any]) -> None:
        """`settled` holds the options of the model that the data and the task decide."""
        for key, written in self._written_sizes.items():
            if settled.get(key, written) != written:
                raise TzooError(
                    f"model.{key}: is {written}, but the data needs {settled[key]}. {_SIZES[key]}"
                )

    @field_validator("model", mode="wrap")
    @classmethod
    def _take_trained(cls, given: Any, choose: Any, info: ValidationInfo) -> Any:
        if isinstance(given, Pretrained) or (isinstance(given, Mapping) and "from" in given):
            return Pretrained.model_validate(given)
        old = info.data.get("format") == 1 and isinstance(given, Mapping | str)
        return choose(from_format_1(given) if old else given)

    @field_validator("task")
    @classmethod
    def _keep_stored_defaults(cls, task: Task, info: ValidationInfo) -> Task:
        return task.as_format_1() if info.data.get("format") == 1 else task

    @field_serializer("model")
    def _dump_model(self, model: Family | Pretrained) -> dict[str, Any]:
        return model.dump()

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [metric.entry().name for metric in self.task.metrics]
        if (watched := self.train.monitor) and watched.removeprefix("val/") not in names:
            message = f"the task has no metric '{watched}'. {suggest(watched, names)}"
            raise OptionError("train.monitor", message)
        if isinstance(self.model, Family):
            self.check_model(self.model)
        return self

    def check_model(self, model: Family) -> None:
        """Raises an OptionError unless the model, the task, the data and the settings agree."""
        family, task, data = (part.entry().name for part in (model, self.task, self.data))
        if not {family, model.interface} & set(self.task.families):
            fitting = " or ".join(self.task.families)
            raise OptionError("task", f"{task} trains a model of type {fitting}, not {family}")
        if self.task.needs(model).form not in self.data.forms:
            raise OptionError("data", f"{data} data does not hold the examples that {task} needs")
        if self.data.images != model.images:
            holds = "images" if self.data.images else "text"
            raise OptionError("data", f"{data} data holds {holds}, which {family} does not read")
        if model.quantization and self.train.steps != 0:
            raise OptionError("model.quantization", NO_INT8_TRAINING)
        optimizer, scaling = self.train.optimizer, model.parametrization
        trains = self.train.steps != 0
        if trains and scaling.transfers_rates and not optimizer.follows_parametrization:
            names = scaling.entry().name, optimizer.entry().name
            message = "{} has no rule for the rates of {}. Use adamw or muon".format(*names)
            raise OptionError("train.optimizer", message)
        if trains and (self.train.batch_size or math.inf) < self.task.rows_together:
            message = f"the task mixes {self.task.rows_together} examples at a time. Raise it"
            raise OptionError("train.batch_size", message)
        if (model.couples_batch or self.task.couples_batch) and self.train.accumulate > 1:
            raise OptionError("train.accumulate", NO_ACCUMULATION)

    @property
    def monitored(self) -> Metric:
        """The metric that `keep_best` and `early_stopping` watch."""
        name = (self.train.monitor or "").removeprefix("val/")
        return next(m for m in self.task.metrics if name in ("", m.entry().name))


NO_INT8_TRAINING = (
    "an int8 model cannot be trained. Train with model.quantization=null, then quantize the "
    "result: with `tzoo quantize`, or in a further stage with train.steps=0"
)
NO_ACCUMULATION = (
    "a contrastive or balance loss is taken over the whole batch, so accumulation would change "
    "the gradient. Save memory with train.activation_checkpointing or more devices instead"
)


def read_run(
    source: str | Path | Mapping[str, Any] | Run,
    overrides: Mapping[str, Any] | None = None,
    folder: Path | None = None,
) -> Run:
    """The run in a file, under a shipped name or in a mapping, with dotted `overrides`.

    If an earlier release began the run in `folder`, it keeps that release's splits and defaults.
    """
    if folder and _began_in_format_1(folder) and isinstance(overrides or {}, Mapping):
        overrides = {"format": 1, **(overrides or {})}
    if isinstance(source, Run) and not overrides:
        return source
    path = find_config(source) if isinstance(source, str | Path) else None
    document = read_yaml(path) if path else source.dump() if isinstance(source, Run) else source
    assert isinstance(document, Mapping)
    if "base" in document and "model" not in document:
        raise TzooError(f"{path or 'the run'}: this is an experiment. Run it with `tzoo compare`.")
    return parse(Run, overridden(document, overrides or {}), path)


def _with_defaults_of_data(document: Any) -> Any:
    data = document.get("data") if isinstance(document, Mapping) else None
    entry = isinstance(data, Mapping) and registry.entries("data").get(str(data.get("type")))
    if not (entry and entry.target):
        return document
    return cast(type[DataSource], part_class(entry)).with_run_defaults(document)


def _began_in_format_1(folder: Path) -> bool:
    return (
        RUN.is_at(folder) and json.loads((folder / RUN.marker).read_bytes())["run"]["format"] == 1
    )


def overridden(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` merged in; one of several alternatives, such as budgets, replaces the others."""
    if not isinstance(overrides, Mapping):
        raise TzooError("overrides are a mapping of dotted keys, as in {'train.steps': 100}.")
    document = with_types(Run, merge({}, document))
    new = merge({}, {key: value for key, value in overrides.items() if key.startswith("train")})
    old, given = document.get("train"), new.get("train")
    if isinstance(old, Mapping) and isinstance(given, Mapping):
        replaced = [keys for keys in ALTERNATIVES if any(given.get(k) is not None for k in keys)]
        document["train"] = {k: v for k, v in old.items() if not any(k in ks for ks in replaced)}
        _shorten_warm_up(document["train"], old.get("steps"), given)
    return merge(document, overrides)


def _shorten_warm_up(train: dict[str, Any], steps: Any, given: Mapping[str, Any]) -> None:
    """An override such as `train.steps=5` leaves the warm-up the share of the run that it had."""
    schedule, fewer = train.get("schedule"), given.get("steps")
    warmup = schedule.get("warmup") if isinstance(schedule, Mapping) else None
    steps = steps if type(steps) is int else math.inf
    if type(warmup) is type(fewer) is int and 0 < fewer < warmup < steps:
        share = warmup / steps or Schedule.model_fields["warmup"].default
        train["schedule"] = merge(schedule, {"warmup": share})
        if "schedule" not in given:
            _note_once(f"A warm-up of {warmup} steps outlasts {fewer}, so it takes {share:.0%}.")


@cache
def _note_once(text: str) -> None:
    logging.getLogger("tzoo").warning(text)
