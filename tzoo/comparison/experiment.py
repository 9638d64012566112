"""The experiment file: one run, the ways to vary it, and the rules of the comparison."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)

from tzoo.comparison.changes import Changes, combinations, describe, flatten, label
from tzoo.core.documents import LocatedStr, merge, read_yaml
from tzoo.core.errors import OptionError, TzooError, suggest
from tzoo.core.options import Options, parse
from tzoo.core.shipped import find_config

MAX_TRIALS = 10_000
MAX_SCALES = 100
TUNING_SEED = 1_000_003
FIRST_SEEDS = 3
TOLERANCE = 0.02
"""Amounts this close to the baseline's count as equal."""
RUN_SECTIONS = ("model", "task", "data", "train")
DURATIONS = ("steps", "epochs", "tokens", "seconds")
_OF_SCALE = ("budget", "variants")


def _dotted(given: Any) -> Any:
    return dict(flatten(given)) if isinstance(given, Mapping) else {} if given is None else given


Factors = Annotated[dict[Any, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_dotted)]


class Budget(Options):
    """One quantity that all variants spend alike; without an amount, as much as the baseline."""

    unit: Literal["tokens", "flops", "seconds"]
    amount: PositiveFloat | None = None
    tokens_per_parameter: PositiveFloat | None = None
    """Instead of an amount: what the baseline spends on this many tokens for each parameter."""

    @property
    def sets_length(self) -> bool:
        """Whether it decides how long the baseline trains, too."""
        return bool(self.amount or self.tokens_per_parameter)

    @model_serializer
    def _as_written(self) -> dict[str, Any]:
        if self.tokens_per_parameter:
            return {"tokens_per_parameter": self.tokens_per_parameter, "equal": self.unit}
        return {self.unit: self.amount}


def _name_unit(given: Any) -> Any:
    if given is None:
        return None
    written = dict(given) if isinstance(given, Mapping) else {str(given): None}
    if "tokens_per_parameter" in written:
        ratio, unit = written.pop("tokens_per_parameter"), written.pop("equal", "tokens")
        if written or ratio is None or unit not in ("tokens", "flops"):
            raise ValueError(
                "expected {tokens_per_parameter: 20}, and beside it at most 'equal: flops'"
            )
        return {"unit": unit, "tokens_per_parameter": ratio}
    if len(written) != 1:
        raise ValueError("hold one thing equal: tokens, flops or seconds")
    return dict(zip(("unit", "amount"), written.popitem(), strict=True))


WrittenBudget = Annotated[Budget | None, BeforeValidator(_name_unit)]


class Scale(Options):
    """One rung of a scaling ladder."""

    changes: Changes
    """To the base run. They are written directly under the scale's name."""
    budget: WrittenBudget = None
    """Instead of the experiment's."""
    variants: dict[Any, Changes] = Field(default_factory=dict)
    """Further changes to some variants at this scale, by their names."""

    @model_serializer
    def _as_written(self) -> dict[str, Any]:
        own = {"budget": self.budget and self.budget.dump(), "variants": self.variants}
        return self.changes | {key: value for key, value in own.items() if value}


def _gather_changes(given: Any) -> Any:
    if not isinstance(given, Mapping | None):
        raise ValueError("expected changes to the run, as in {model.dim: 64}")
    changes = dict(given or {})
    own = {key: changes.pop(key) for key in list(changes) if key in _OF_SCALE}
    return own | {"changes": changes}


WrittenScale = Annotated[Scale, BeforeValidator(_gather_changes)]


class Match(Options):
    """Brings every variant to the baseline's size."""

    type: Literal["parameters"] = "parameters"
    width: Annotated[str, Field(pattern=r"^model\.")] = "model.feedforward.hidden"
    """The option that is adjusted."""


class Slurm(Options):
    """What each trial asks of the cluster under `--launcher slurm`."""

    partition: str | None = None
    account: str | None = None
    minutes: PositiveInt = 240
    """A trial that needs longer is queued again, and resumes from its last checkpoint."""
    cores: PositiveInt = 1
    """For each of the trial's devices."""
    gpus: bool = False
    """Asks for one GPU for each of the trial's devices."""
    memory_gb: PositiveInt | None = None
    sbatch: dict[str, str] = Field(default_factory=dict)
    """Further options of `sbatch`, by their long names."""


class AutoSeeds(Options):
    """Adds seeds to the variants that have no verdict yet."""

    type: Literal["auto"] = "auto"
    max: Annotated[int, Field(ge=FIRST_SEEDS, le=1000)] = 20
    """The most seeds that a variant gets."""


class Judging(Options):
    """The rules that can change without training again."""

    title: str | None = None
    """The report's heading; by default the file's name."""
    baseline: str | None = None
    """The variant that the others are held against; by default the first."""
    metric: str | None = None
    """What variants are judged by; by default the task's main metric. `loss@256` is at a length."""
    margin: PositiveFloat | None = None
    """The largest difference that does not matter, in the metric's units."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """Holds for all verdicts together."""


class Experiment(Judging):
    """Variants of one run, each trained at every point of a grid with every seed."""

    base: Changes
    """A run: a path, a shipped name, or written in place."""
    variants: dict[str, Changes | None] = Field(default_factory=dict)
    """Changes to the run, by name; the first is the baseline. `stages` lists runs in sequence."""
    grid: Factors = Field(default_factory=dict)
    """Values for keys of the run; every combination is trained."""
    scales: dict[str, WrittenScale] = Field(default_factory=dict, max_length=MAX_SCALES)
    """Sizes of the base run, by name. Each has its own baseline, budget and verdicts."""
    seeds: tuple[Annotated[int, Field(ge=0, lt=2**63)], ...] = (0, 1, 2)
    """How many seeds, a list of them, or `auto` or `{max: 20}` for as many as verdicts need."""
    budget: WrittenBudget = None
    """`tokens`, `flops` or `seconds`; `{flops: 1e12}`; or `{tokens_per_parameter: 20}`."""
    match: Match | None = None
    """`parameters`, or the option to adjust: `{width: model.dim}`."""
    tune: Factors = Field(default_factory=dict)
    """Values to choose among for each variant, on validation data and a seed of its own."""
    widen: Annotated[int, Field(ge=0, le=100)] = 3
    """How many values `tune` may add to each key, while the best one lies at an edge."""
    eval_lengths: tuple[PositiveInt, ...] = ()
    """Lengths at which each trained model is also scored."""
    prompts: tuple[str, ...] = ()
    """Inputs for the report's samples; by default the first validation examples."""
    deployment: bool = False
    """Also reports each model's size on disk, and its latency, timed once all training is over."""
    slurm: Slurm = Field(default_factory=Slurm)

    @field_validator("seeds", mode="wrap")
    @classmethod
    def _count_seeds(cls, given: Any, validate: Any) -> Any:
        if given == "auto" or isinstance(given, Mapping | AutoSeeds):
            return AutoSeeds.model_validate({} if given == "auto" else given)
        if isinstance(given, list | tuple):
            return validate(given)
        if type(given) is not int or not 1 <= given <= MAX_TRIALS:
            raise ValueError(
                f"expected a number of seeds from 1 to {MAX_TRIALS:,}, a list, auto or {{max: 20}}"
            )
        return tuple(range(given))

    @field_serializer("seeds")
    def _dump_seeds(self, seeds: Any) -> Any:
        return {"max": seeds.max} if isinstance(seeds, AutoSeeds) else list(seeds)

    @property
    def adaptive(self) -> bool:
        return isinstance(self.seeds, AutoSeeds)

    @property
    def all_seeds(self) -> list[int]:
        """Every seed that may be trained."""
        seeds: Any = self.seeds
        return list(range(seeds.max) if self.adaptive else seeds)

    @field_validator("match", mode="before")
    @classmethod
    def _name_type(cls, given: Any) -> Any:
        return {"type": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        seeds = self.all_seeds
        if not seeds or len({*seeds, TUNING_SEED}) <= len(seeds):
            raise OptionError("seeds", f"list different seeds; {TUNING_SEED} is kept for tuning")
        if not (self.variants or self.grid or self.scales):
            raise OptionError("variants", "nothing to compare; add 'variants', 'grid' or 'scales'")
        for kind, names in {"variant": [*self.variants], "scale": [*self.scales]}.items():
            if any(not name.strip() or not name.isprintable() for name in names):
                raise OptionError(f"{kind}s", f"give each {kind} a visible name on one line")
        cells = max(len(self.variants), 1) * math.prod(map(len, self.grid.values()))
        cells *= max(len(self.scales), 1)
        searched = math.prod(map(len, self.tune.values())) if self.tune else 0
        if (trials := cells * (len(seeds) + searched)) > MAX_TRIALS:
            raise ValueError(f"this makes {trials:,} trials; the most is {MAX_TRIALS:,}")
        for key, values in [*self.grid.items(), *self.tune.items()]:
            if len(set(map(label, values))) < len(values):
                raise _refusal(key, "a value is listed twice. Remove one")
        for scale in self._scales.values():
            for name in (name for name in scale.variants if name not in self.variants):
                raise _refusal(name, f"no such variant. Name one of {label(list(self.variants))}")
            self._check_each_key_has_one_setter(scale)
        return self

    @property
    def _scales(self) -> dict[str, Scale]:
        """An experiment without scales has one, which changes nothing."""
        return self.scales or {"": Scale(changes={})}

    def _check_each_key_has_one_setter(self, scale: Scale) -> None:
        taken, budget = {"train.seed": "seeds"}, scale.budget or self.budget
        if budget:
            taken |= {f"train.{unit}": "budget" for unit in DURATIONS}
        sizes = dict(flatten(scale.changes))
        if budget and not budget.sets_length:  # then a scale may say how long its baseline trains
            sizes = {key: value for key, value in sizes.items() if taken.get(key) != "budget"}
        claims: list[tuple[Changes, str | None]] = [(self.grid, "grid"), (self.tune, "tune")]
        claims += [(changes, None) for changes in scale.variants.values()]
        claims += [(sizes, "scales")]
        claims += [(_stages(variant)[-1], None) for variant in self.variants.values()]
        for changes, claimant in claims:
            for key, _ in flatten(changes):
                if setter := taken.get(key.removesuffix(".type")):
                    raise _refusal(key, f"'{setter}' sets this too. Keep one of the two")
                if claimant:
                    taken[key.removesuffix(".type")] = claimant

    def as_written(self) -> dict[str, Any]:
        """Plain values from which the same experiment can be read, without its defaults."""
        given = {key for key in self.model_fields_set if getattr(self, key) or key == "widen"}
        return self.model_dump(mode="json", include=given, fallback=repr)

    def cells(self) -> list["Cell"]:
        """At each scale, each variant at each point of the grid."""
        cells = []
        for (rung, scale), (name, variant), point in itertools.product(
            self._scales.items(), (self.variants or {"": None}).items(), combinations(self.grid)
        ):
            title = f"{name} ({describe(point)})" if name and point else name or describe(point)
            levels = {str(key): label(value) for key, value in point.items()}
            levels = {"variant": name, **levels} if len(self.variants) > 1 else levels
            stages = _stages(_laid_over(variant or {}, scale.variants.get(name, {})), point)
            budget = scale.budget or self.budget
            cells.append(Cell(title or "base", levels, stages, rung, scale.changes, budget))
        return cells


@dataclass(frozen=True)
class Cell:
    """One row of the comparison."""

    name: str
    levels: dict[str, str]
    """Its value of each factor: the variant's name and each key of the grid."""
    stages: list[Changes]
    """The changes to the base run, for each stage in turn."""
    scale: str
    """Empty without `scales`."""
    sizes: Changes
    """The scale's changes, which come before those of the stages."""
    budget: Budget | None


def ladder_advice(written: Mapping[str, Any]) -> list[str]:
    """Points an experiment, as written, to `scales` if it has a grid over the width instead."""
    if len((written.get("grid") or {}).get("model.dim", ())) < 2 or written.get("match"):
        return []
    return [
        "A grid over model.dim judges every size against one baseline, on one budget. To give "
        "each size its own, and see whether a lead lasts, list the sizes under 'scales' instead, "
        "as in scales: {small: {model.dim: 64}, large: {model.dim: 256}}."
    ]


def find_baseline(name: str | None, rows: Sequence[tuple[str, Mapping[str, str]]]) -> str:
    """The name of the baseline's row. A variant's name selects its first grid point."""
    names = [each for each, _ in rows]
    variants = [levels.get("variant") for _, levels in rows]
    if name is None or name in names or name in variants:
        return names[0 if name is None else (names if name in names else variants).index(name)]
    place = f"{name.place}: " if isinstance(name, LocatedStr) else ""
    raise TzooError(
        f"{place}baseline: no variant named '{name}'. {suggest(name, dict.fromkeys(names))}"
    )


def read_experiment(
    source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Experiment:
    """The experiment in a file or mapping. Overrides such as `train.steps` change its base run."""
    path = None if isinstance(source, Mapping) else find_config(source)
    document = dict(source) if isinstance(source, Mapping) else read_yaml(find_config(source))
    document.setdefault("title", path and path.stem)
    if "base" not in document and "model" in document:
        raise TzooError(f"{source}: this is a run. Name it under 'base' in an experiment file.")
    changes = with_own_margin(overrides)
    of_run = {key: changes.pop(key) for key in list(changes) if key.split(".")[0] in RUN_SECTIONS}
    document = _with_base(_overridden(_with_base(document), changes))
    if of_run and isinstance(document.get("base"), Mapping):
        from tzoo.training.config import overridden

        document["base"] = overridden(document["base"], of_run)
    experiment = parse(Experiment, document, path)
    cells = experiment.cells()
    budgeted = DURATIONS if all(it.budget and it.budget.sets_length for it in cells) else ()
    for key, _ in flatten(of_run):
        if key == "train.seed":
            raise _refusal(key, "'seeds' sets this. Write seeds=[7] instead")
        if key in (f"train.{unit}" for unit in budgeted):
            raise _refusal(key, "'budget' sets this. Change that, or add budget=null")
        if all(_alternatives(key) & dict(flatten(it.sizes)).keys() for it in cells):
            raise _refusal(key, f"every scale sets this. Write scales.NAME.{key} instead")
    return experiment


def with_own_margin(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """Resets `margin` if the overrides change `metric`, since it is in the metric's units."""
    return ({"margin": None} if "metric" in (overrides or {}) else {}) | dict(overrides or {})


def _overridden(document: dict[str, Any], overrides: Changes) -> dict[str, Any]:
    """Merges overrides. A variant or scale gets them as dotted keys, or its own would still win."""
    for key, value in overrides.items():
        section, _, rest = key.partition(".")
        entries = document.get(section) if section in ("variants", "scales") else None
        for name, entry in entries.items() if isinstance(entries, Mapping) else ():
            own = rest.removeprefix(f"{name}.")
            if own != rest and own.split(".")[0] in RUN_SECTIONS and isinstance(entry, Mapping):
                entries = dict(document[section]) | {name: _laid_over(dict(entry), {own: value})}
                document = document | {section: entries}
                break
        else:
            document = merge(document, {key: value})
    return document


def _with_base(document: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(name := document.get("base"), str | Path):
        return document
    try:
        file = find_config(name, getattr(name, "folder", Path()))
    except TzooError as error:
        raise TzooError(f"{getattr(name, 'place', 'experiment')}: base: {error}") from None
    return {**document, "base": read_yaml(file)}


def _alternatives(key: str) -> set[str]:
    durations = {f"train.{unit}" for unit in DURATIONS}
    return durations if key in durations else {key}


def _laid_over(changes: Changes, later: Changes) -> Changes:
    return changes | {key: merge(changes.get(key), value) for key, value in later.items()}


def _stages(variant: Changes | None, point: Changes | None = None) -> list[Changes]:
    """A variant's own keys and the grid's apply to every stage; a stage's keys come last."""
    shared = dict(variant or {})
    key = next((key for key in shared if key == "stages"), "stages")
    stages = shared.pop("stages", [{}])
    if not (stages and isinstance(stages, list) and all(isinstance(s, dict) for s in stages)):
        raise _refusal(key, "expected a list with the changes of each stage, as in [{}, {}]")
    shared |= point or {}
    # A later stage starts from the previous model, so only its own `model` keys apply.
    later = {key: value for key, value in shared.items() if key.split(".")[0] != "model"}
    return [shared | stages[0], *(later | stage for stage in stages[1:])]


def _refusal(key: str, message: str) -> TzooError:
    return TzooError(f"{getattr(key, 'place', 'experiment')}: {key}: {message}.")
