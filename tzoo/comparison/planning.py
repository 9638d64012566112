"""From an experiment to a plan, which validates every trial before the first one starts."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from tzoo.analysis.conformance import refuse_leaks
from tzoo.analysis.cost.counting import Cost, count_parameters, run_cost
from tzoo.analysis.cost.pairs import allowed_pairs
from tzoo.blocks.patterns.base import Pattern
from tzoo.comparison import identity, matching
from tzoo.comparison.changes import Changes, combinations
from tzoo.comparison.experiment import (
    FIRST_SEEDS,
    TOLERANCE,
    Cell,
    Experiment,
    Judging,
    find_baseline,
)
from tzoo.comparison.grid_extension import beyond
from tzoo.comparison.migration import inherited_name
from tzoo.comparison.plan import (
    MetricSpec,
    PatternImage,
    Plan,
    Request,
    Stage,
    TrialRecipe,
    Variant,
)
from tzoo.comparison.trials import Search
from tzoo.core.errors import TzooError
from tzoo.core.pages import as_png
from tzoo.hub import sources
from tzoo.models import storage
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.tasks.benchmarks.suite import Suite
from tzoo.training.adaptation import merge_lora
from tzoo.training.choices import choose, count_devices, pick_device
from tzoo.training.config import Pretrained, Run, overridden, read_run
from tzoo.training.memory import refuse_if_too_big
from tzoo.training.record import RunRecord
from tzoo.training.setup import Setup, prepare

PICTURE_SIDE = 128
EARLIER_STAGE = "the stage before"


class Planner:
    def __init__(
        self, experiment: Experiment, out: Path | None, local: bool, released: Plan | None = None
    ) -> None:
        """If `local`, the runs are also checked against this machine.

        `released` is the plan of a folder that release 0.1 began, whose runs keep their format.
        """
        self.out, self.released = out, released
        self.inherited: dict[str, str] = {}
        self.checked: set[str] = set()
        """The models that have passed the checks for leaks."""
        self.experiment, self.local = experiment, local
        # Runs are found by their hash, so renaming a variant trains nothing.
        folders = sorted(out.glob("trials/*-seed*")) if out else []
        stems = (folder.name.rpartition("-seed")[0] for folder in folders)
        self.names = {stem.rpartition("-")[2]: stem for stem in stems}
        self.setups: dict[str, Setup] = {}
        """By the name of their stage."""
        self.baseline: Setup | None = None
        self.parameters: dict[str, int] = {}
        self.budgets: dict[str, float] = {}
        """Both as the baseline has them, by scale."""

    def plan(self) -> Plan:
        experiment, cells = self.experiment, self.experiment.cells()
        written = experiment.as_written()
        tune = written.get("tune", {})
        points = list(zip(combinations(experiment.tune), combinations(tune), strict=True))
        # The baseline goes first, since it sets the size and the budget of the others.
        baseline = find_baseline(experiment.baseline, [(it.name, it.levels) for it in cells])
        ordered = sorted(cells, key=lambda cell: cell.name != baseline)
        self.trains = self._check_configs(ordered)
        recipes = {}
        for cell in ordered:
            with _blaming(cell):
                recipes[cell.name, cell.scale] = [self._recipe(cell, *point) for point in points]
        variants = [
            Variant(it.name, it.levels, recipes[it.name, it.scale], it.scale) for it in cells
        ]
        if tune:
            variants = [replace(it, tuned_at=self._tuned_at(it, variants)) for it in variants]
        seeds = experiment.all_seeds
        by_default = "seeds" not in experiment.model_fields_set and not self.released
        trained = any(recipe.trained for it in variants for recipe in it.recipes)
        if (experiment.adaptive or by_default) and not trained:  # each seed would score the same
            seeds = seeds[:1]
        suite = self._suite(variants)
        plan = Plan(
            experiment=written,
            judging=experiment.model_dump(mode="json", include=set(Judging.model_fields)),
            seeds=seeds,
            tune=tune,
            tuned_by=None,
            eval_lengths=sorted(set(experiment.eval_lengths)),
            prompts=list(experiment.prompts),
            measures=self._measures(variants, suite),
            variants=variants,
            benchmarks=suite.key if suite else None,
            inherited=self.inherited if self.released else None,
        )
        if experiment.adaptive:
            plan.request = Request(seeds, min(FIRST_SEEDS, len(seeds)), plan.asked.stages)
        for variant in variants:
            for split in {plan.split, *["val"] * bool(tune)} - variant.recipes[0].scoring.keys():
                raise TzooError(f"{variant.title}: data.{split}: a comparison needs it. Set it.")
        measure, _ = plan.measure(experiment)
        if measure.is_benchmark:  # it is test data, so tuning goes by the task's main metric
            measure, _ = plan.measure(Judging())
        plan.tuned_by = measure.name if tune else None
        return plan

    def widen(self, plan: Plan) -> bool:
        """Extends each finished search whose best value is at an edge. Returns whether any grew."""
        assert self.out
        before = len(plan.recipes)
        # Release 0.1 did not widen, and another choice would set its finished trials aside.
        most = 0 if self.released else self.experiment.widen
        # All are read first, since a scale may go by the search of another.
        searches = [Search.read(self.out, plan, variant) for variant in plan.variants]
        cells = self.experiment.cells()
        for cell, variant, search in zip(cells, plan.variants, searches, strict=True):
            for key in search.edges:
                assert search.chosen
                value = beyond(search.chosen.point[key], variant.tried(key))
                if value is not None and len(search.widened.get(key, [])) < most:
                    plain = search.chosen.point | {key: value}
                    written = {  # as the file has them, with the folder that a path is found in
                        k: values[plan.tune[k].index(plain[k])]
                        if plain[k] in plan.tune[k]
                        else plain[k]
                        for k, values in self.experiment.tune.items()
                    }
                    with suppress(TzooError):  # the option's own limit ends the search
                        variant.recipes.append(self._recipe(cell, written, plain))
        return len(plan.recipes) > before

    def _tuned_at(self, variant: Variant, variants: list[Variant]) -> str | None:
        """Under muP the best values hold at every size, so only the smallest one searches."""
        rungs = [each for each in variants if each.name == variant.name]
        models = (self.setups[stage].options for each in rungs for stage in each.stages)
        if not all(options.parametrization.transfers_rates for options in models):
            return None
        smallest = min(
            rungs, key=lambda it: (it.recipes[0].parameters, it.recipes[0].stages[-1].steps or 0)
        )
        return None if smallest is variant else smallest.scale

    def _check_configs(self, cells: list[Cell]) -> bool:
        """Finds the faults that need no data. Tells whether any variant's last stage trains."""
        lasts = []
        for cell in cells:
            with _blaming(cell):
                for point in combinations(self.experiment.tune):
                    stages = [*cell.stages[:-1], cell.stages[-1] | point]
                    runs = [
                        self._run(cell, each, EARLIER_STAGE * bool(index))
                        for index, each in enumerate(stages)
                    ]
                    lasts.append(runs[-1].train)
                    if lasts[-1].precision != lasts[0].precision:
                        raise TzooError(
                            f"train.precision: is {lasts[-1].precision}, and the baseline's is "
                            f"{lasts[0].precision}. All variants use one: set it in the base run."
                        )
        return any(train.steps != 0 for train in lasts)

    def _run(self, cell: Cell, changes: Changes, start: str) -> Run:
        base = overridden(self.experiment.base, cell.sizes) if cell.sizes else self.experiment.base
        base = base | ({"model": {"from": start}} if start else {})
        return read_run(overridden(base | ({"format": 1} if self.released else {}), changes))

    def _chain(self, cell: Cell, stages: list[Changes]) -> tuple[list[Setup], bool]:
        """Prepares each stage, starting it from an untrained copy of the previous stage's model.

        Also tells whether any stage draws weights, which follow the seed.
        """
        setups: list[Setup] = []
        with tempfile.TemporaryDirectory(prefix="tzoo-") as scratch:
            for number, changes in enumerate(stages):
                start = Path(scratch, str(number))
                if setups:
                    untrained = setups[-1].build_model()
                    merge_lora(untrained)
                    storage.save(untrained, start)
                run = self._run(cell, changes, str(start) if setups else "")
                setups.append(prepare(run, compared=True))
            self._check_extras(setups[-1])
            return setups, any(map(_draws_weights, setups))

    def _recipe(self, cell: Cell, point: Changes, plain: dict[str, Any]) -> TrialRecipe:
        setups, drawn = self._matched(cell, [*cell.stages[:-1], cell.stages[-1] | point])
        costs = [run_cost(setup) for setup in setups]
        if cell.budget and cell.budget.unit == "flops":
            for cost in costs:
                cost.require_counted()
        setups[-1] = self._levelled(cell, setups, costs)
        stages: list[Stage] = []
        key = None
        for setup, cost in zip(setups, costs, strict=True):
            if self.local:
                device = pick_device(setup.run.train)
                choose(setup, device)
                count_devices(setup.run.train)
                refuse_if_too_big(setup, device, setup.run.train.steps != 0)
            if (model := repr(setup.options.dump())) not in self.checked:
                refuse_leaks(setup.options)
                self.checked.add(model)
            record = RunRecord.of(setup, key)
            key = identity.run_key(record)
            name = self._name(cell, key, record, stages)
            config = setup.run.dump()
            if stages:
                config["model"]["from"] = EARLIER_STAGE
            steps = setup.steps if setup.run.train.steps != 0 else 0
            sizes = cost.flops_per_token, cost.memory_bytes, steps
            stages.append(Stage(name, config, *sizes, identity.inputs(record), record.trunk_key))
            self.setups[name] = setup
        last, cost = setups[-1], costs[-1]
        self.baseline = self.baseline or last
        pictures = list(dict.fromkeys(map(_picture, cost.plans)))
        keys = (
            identity.scoring_keys(last, self.baseline),
            identity.order_key(last),
            identity.context(last),
        )
        parameters, flops = cost.parameters, cost.forward_flops_per_token
        trained = drawn or any(stage.steps != 0 for stage in stages)
        epochs = steps / last.batches.per_epoch if steps else None
        return TrialRecipe(plain, stages, parameters, flops, *keys, pictures, trained, epochs)

    def _name(self, cell: Cell, key: str, record: RunRecord, before: list[Stage]) -> str:
        released, out = self.released, self.out
        if released and out and (name := inherited_name(out, released, key, record, before)):
            self.inherited[key] = name
            return name
        return self.names.setdefault(key, f"{_slug(f'{cell.scale} {cell.name}')}-{key}")

    def _matched(self, cell: Cell, stages: list[Changes]) -> tuple[list[Setup], bool]:
        setups, drawn = self._chain(cell, stages)
        if not self.experiment.match:
            return setups, drawn
        first, size = setups[0], count_parameters(setups[-1].options)
        parameters = self.parameters.setdefault(cell.scale, size)
        if abs(size - parameters) <= TOLERANCE * parameters:
            return setups, drawn
        if isinstance(first.run.model, Pretrained):
            raise TzooError("match: a trained model cannot be resized. Remove 'match' or 'from'.")
        wanted = parameters + count_parameters(first.options) - size
        width = matching.matching_width(first.options, self.experiment.match.width, wanted)
        return self._chain(
            cell, [{k: v for k, v in stages[0].items() if k not in width} | width, *stages[1:]]
        )

    def _levelled(self, cell: Cell, setups: list[Setup], costs: list[Cost]) -> Setup:
        """Gives the last stage the budget that earlier stages leave, and the shared precision."""
        last = setups[-1]
        if budget := cell.budget:
            stages = list(zip(setups, costs, strict=True))
            before = sum(matching.planned(budget.unit, *stage) for stage in stages[:-1])
            if cell.scale not in self.budgets:
                given = matching.given_amount(budget, costs[-1])
                self.budgets[cell.scale] = given or before + matching.planned(
                    budget.unit, *stages[-1]
                )
            spending = matching.spending(budget.unit, self.budgets[cell.scale] - before, costs[-1])
            last = _changed(last, spending)
            last.run.train.schedule.check(last.steps)
            return last
        if self.trains and last.run.train.steps == 0:  # on its own it would be scored in float32
            trained = _changed(last, {"train.steps": 1, "train.compile": False})
            precision = choose(trained, pick_device(last.run.train)).precision
            return _changed(last, {"train.precision": precision})
        return last

    def _check_extras(self, setup: Setup) -> None:
        run, limit = setup.run, setup.options.length_limit
        if self.experiment.prompts and not (setup.options.causal and run.task.predicts_tokens):
            raise TzooError("prompts: this model writes no text. Remove them.")
        for length in self.experiment.eval_lengths:
            if "length" not in type(run.data).model_fields:
                raise TzooError("eval_lengths: this data has no length. Remove it.")
            if length <= (limit or length):
                prepare(read_run(run, {"data.length": length}))

    def _suite(self, variants: list[Variant]) -> Suite | None:
        setups = [self.setups[variant.recipes[0].stages[-1].name] for variant in variants]
        asked = [variant.recipes[0].stages[-1].config["benchmarks"] for variant in variants]
        if any(each != asked[0] for each in asked):
            raise TzooError("benchmarks: all variants are scored on the same. Set them in base.")
        if not asked[0]:
            return None
        suite = Suite(setups[0].run.benchmarks)
        for setup in setups:
            suite.check(setup.outline)
        return suite

    def _measures(self, variants: list[Variant], suite: Suite | None) -> list[MetricSpec]:
        setups = [self.setups[variant.recipes[0].stages[-1].name] for variant in variants]
        tasks = [setup.run.task.scored.reporting(setup.options) for setup in setups]
        common = set.intersection(*({m.entry().name for m in task.metrics} for task in tasks))
        if not common:
            raise TzooError("task: the variants have no metric in common. Set task.metrics.")
        return [
            MetricSpec(name, metric.higher_is_better, metric.per_token and tasks[0].predicts_tokens)
            for metric in tasks[0].metrics
            if (name := metric.entry().name) in common
        ] + [MetricSpec(*each, False) for each in (suite.metrics() if suite else {}).items()]


@contextmanager
def _blaming(cell: Cell) -> Iterator[None]:
    try:
        yield
    except TzooError as error:
        where = f" at the scale '{cell.scale}'" if cell.scale else ""
        raise TzooError(f"{error} (In the variant '{cell.name}'{where}.)") from None


def _changed(setup: Setup, changes: dict[str, Any]) -> Setup:
    return replace(setup, run=read_run(setup.run, changes))


def _draws_weights(setup: Setup) -> bool:
    start = setup.run.model
    return not isinstance(start, Pretrained) or sources.draws_weights(start.source, **start.changes)


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", name.lower())[:48].strip("-") or "variant"


def _picture(plan: AttentionPlan) -> PatternImage:
    """Draws the mask. Each row is one sampled query, and each column averages adjacent keys."""
    assert plan.pattern
    length = len(plan.keys)
    side = min(length, PICTURE_SIDE)
    queries = torch.linspace(0, length - 1, side).round().long()
    allowed = plan.rows(queries).mask[0, :1].float()
    density = torch.nn.functional.adaptive_avg_pool1d(allowed, side)[0].sqrt().numpy()
    ink = np.array([38, 62, 110])
    pixels = (255 - density[..., None] * (255 - ink)).astype(np.uint8)
    png = as_png(Image.fromarray(pixels))
    return PatternImage(
        cast(Pattern, plan.pattern).entry().name, length, allowed_pairs(plan) / length**2, png
    )
