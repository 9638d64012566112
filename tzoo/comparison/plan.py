"""A resolved experiment, stored as plan.json: with the trials' folders, all that a report needs."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tzoo.comparison.experiment import Judging, find_baseline
from tzoo.comparison.looks import InterimAnalysis
from tzoo.core.errors import TzooError, suggest
from tzoo.core.options import parse
from tzoo.core.storage import read_versioned, write_json

FILE = "plan.json"
FORMAT = 2
NEUTRAL_METRIC = "bits_per_byte"


@dataclass(frozen=True)
class Stage:
    """The config of one training run, without its seed."""

    name: str
    """Ends with a hash of everything that decides its result, earlier stages included."""
    config: dict[str, Any]
    flops_per_token: float
    memory_bytes: int
    """An estimate, for deciding how many trials fit at once."""
    steps: int | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    """Hashes of the data, models and code that were planned with, as in a `RunRecord`."""
    trunk: str | None = None
    """The same for stages that differ in their budgets alone, and can go on from each other."""

    @property
    def devices(self) -> int:
        asked = self.config["train"]["devices"]
        return 1 if asked == "auto" else asked

    def folder(self, seed: int) -> str:
        return f"trials/{self.name}-seed{seed}"

    def log(self, seed: int) -> str:
        return f"logs/{self.name}-seed{seed}.log"


@dataclass(frozen=True)
class PatternImage:
    """An image of the query-key pairs that one attention pattern allows."""

    name: str
    length: int
    share: float
    """The fraction of all query-key pairs that are allowed."""
    png: str
    """The image as a base64 PNG."""


@dataclass(frozen=True)
class TrialRecipe:
    """A variant at one point of the tuning grid."""

    point: dict[str, Any]
    stages: list[Stage]
    parameters: int
    forward_flops_per_token: float
    scoring: dict[str, str]
    """Hashes of what a score depends on besides the model: task, val, test and tokenizer."""
    order: str
    """A hash of what, with the seed, decides the training batches."""
    context: str
    """How much of a text the model is shown when it is scored."""
    patterns: list[PatternImage]
    trained: bool = True
    """False if it only scores a model whose weights are all given, so that no seed matters."""
    epochs: float | None = None
    """How many times the last stage reads its training data, if that is known beforehand."""


@dataclass(frozen=True)
class Variant:
    name: str
    levels: dict[str, str]
    recipes: list[TrialRecipe]
    """One recipe for each point of the tuning grid, or just one without tuning."""
    scale: str = ""
    """A ladder lists each variant once for each scale, under the same name."""
    tuned_at: str | None = None
    """Under muP, the smaller scale whose search it goes by, instead of one of its own."""

    @property
    def title(self) -> str:
        return f"{self.name} at {self.scale}" if self.scale else self.name

    @property
    def stages(self) -> list[str]:
        """The last stage of each recipe."""
        return [recipe.stages[-1].name for recipe in self.recipes]

    def tried(self, key: str) -> list[Any]:
        """The distinct values of a tuned key."""
        values = [recipe.point[key] for recipe in self.recipes]
        return [value for index, value in enumerate(values) if value not in values[:index]]


@dataclass(frozen=True)
class Rules:
    """What verdicts go by, in terms that outlast a variant's renaming."""

    baseline: list[str]
    """Its `Variant.stages`, at every scale."""
    metric: str
    margin: float | None
    confidence: float


@dataclass(frozen=True)
class Request:
    """The seeds that one command asked of a folder."""

    seeds: list[int]
    first: int
    """How many of them every variant gets. Fewer than all under `seeds: auto`."""
    stages: list[str]
    """The name of each recipe's last stage, to tell whether a rerun tests the same variants."""
    variants: list[list[str]] | None = None
    """The same stages by variant. None stands for one each."""
    rules: Rules | None = None


@dataclass(frozen=True)
class MetricSpec:
    """A metric as a comparison uses it."""

    name: str
    higher_is_better: bool
    per_token: bool

    @property
    def is_benchmark(self) -> bool:
        """A benchmark's metric begins with its task, and belongs to no split."""
        return "/" in self.name

    def on(self, split: str) -> str:
        """Its name among a trial's metrics."""
        return self.name if self.is_benchmark else f"{split}/{self.name}"


@dataclass
class Plan:
    experiment: dict[str, Any]
    """The experiment with its base run and overrides written in."""
    judging: dict[str, Any]
    seeds: list[int]
    tune: dict[str, list[Any]]
    tuned_by: str | None
    """The metric that tuning goes by; it stays when a report is rebuilt with another."""
    eval_lengths: list[int]
    prompts: list[str]
    measures: list[MetricSpec]
    """The metrics that every variant reports, the main one first."""
    variants: list[Variant]
    benchmarks: str | None = None
    """A hash of the benchmarks that every variant is scored on, if there are any."""
    shares: int = 0
    """Into how many parts this machine was divided, so that later trials are timed alike."""
    request: Request | None = None
    """The seeds that this plan's command asked for. None means all of `seeds` at once."""
    earlier: list[Request] = field(default_factory=list)
    """The seeds that earlier commands asked for. Each has spent part of alpha."""
    inherited: dict[str, str] | None = None
    """In a folder of release 0.1, the name that it gave to each stage, by the current key."""

    @property
    def asked(self) -> Request:
        stages = [recipe.stages[-1].name for recipe in self.recipes]
        return self.request or Request(self.seeds, len(self.seeds), stages)

    def as_earlier(self) -> Request:
        """What later commands must remember of this one."""
        rules = self.rules(parse(Judging, self.judging))
        return replace(self.asked, variants=[it.stages for it in self.variants], rules=rules)

    @property
    def related(self) -> list[Request]:
        """The earlier commands that compared some of these variants with each other."""
        stages = set(self.asked.stages)
        return [each for each in self.earlier if len(stages.intersection(each.stages)) > 1]

    @property
    def dropped(self) -> int:
        """How many variants earlier commands held against any of these, and this one leaves out."""
        now = {stage for variant in self.variants for stage in variant.stages}
        known, count = set(now), 0
        for request in (each for each in self.earlier if now.intersection(each.stages)):
            for stages in request.variants or [[stage] for stage in request.stages]:
                count += known.isdisjoint(stages)
                known.update(stages)
        return count

    def rules(self, judging: Judging) -> Rules:
        baseline, metric = self.baseline(judging), self.measure(judging)[0]
        stages = [stage for it in self.variants if it.name == baseline for stage in it.stages]
        return Rules(stages, metric.name, judging.margin, judging.confidence)

    def changed_rules(self, judging: Judging) -> list[str]:
        """Those that are not as when these variants were first judged, and could make a verdict."""
        earlier = (request.rules for request in self.related if request.rules)
        first, now = next(earlier, self.rules(parse(Judging, self.judging))), self.rules(judging)
        changed = {
            "baseline": set(first.baseline).isdisjoint(now.baseline),
            "metric": now.metric != first.metric,
            "margin": now.margin not in (None, first.margin),
            "confidence": now.confidence < first.confidence,
        }
        return [name for name in changed if changed[name]]

    @property
    def adaptive(self) -> bool:
        return self.asked.first < len(self.seeds)

    @property
    def looks(self) -> list[InterimAnalysis]:
        """The looks of earlier commands whose seeds these continue, and then this command's."""
        now, looks = self.asked, list[InterimAnalysis]()
        asked = list(dict.fromkeys((tuple(it.seeds), it.first) for it in (*self.related, now)))
        # The same seeds again are the same look, and one seed gives a trained model no verdict.
        asked = asked[: asked.index((tuple(now.seeds), now.first)) + 1]
        asked = [each for each in asked[:-1] if len(each[0]) > 1] + asked[-1:]
        began_auto = asked[0][1] < len(asked[0][0])
        for number, (seeds, first) in enumerate(asked, 1):
            shared = min(len(seeds), len(now.seeds))
            if list(seeds[:shared]) == now.seeds[:shared]:
                seen = max((look.last for look in looks), default=0)
                start = max(first, seen + 1) if seen < len(seeds) else first
                looks.append(InterimAnalysis(start, len(seeds), number, began_auto))
        return looks

    def baseline(self, judging: Judging) -> str:
        return find_baseline(judging.baseline, [(it.name, it.levels) for it in self.variants])

    @property
    def scales(self) -> list[str]:
        """Their names. Without `scales` there is one, whose name is empty."""
        return list(dict.fromkeys(variant.scale for variant in self.variants))

    @property
    def recipes(self) -> list[TrialRecipe]:
        return [recipe for variant in self.variants for recipe in variant.recipes]

    @property
    def split(self) -> str:
        """The split of the final score: `test` if every variant has one, and else `val`."""
        return "test" if all("test" in recipe.scoring for recipe in self.recipes) else "val"

    def measure(self, judging: Judging) -> tuple[MetricSpec, str | None]:
        """The metric to judge by, and why, if it is not the one that was asked for."""
        known = {measure.name: measure for measure in self.measures}
        asked = (judging.metric or self.measures[0].name).removeprefix(f"{self.split}/")
        name, at, length = (asked, "", "") if "/" in asked else asked.partition("@")
        if name not in known:
            raise TzooError(f"metric: not every variant reports '{name}'. {suggest(name, known)}")
        if at and length not in map(str, self.eval_lengths):
            raise TzooError(f"metric: '{asked}' needs {length} among eval_lengths. Add it there.")
        why = None
        tokenizers = {recipe.scoring["tokenizer"] for recipe in self.recipes}
        if known[name].per_token and len(tokenizers) > 1 and NEUTRAL_METRIC in known:
            why = f"The tokenizers differ, so {name} per token cannot be compared"
            if judging.margin:
                raise TzooError(
                    f"margin: {why}. Set 'metric: {NEUTRAL_METRIC}' and give the margin in that."
                )
            name, why = NEUTRAL_METRIC, f"{why}: variants are judged by bits per byte."
        return MetricSpec(
            name + at + length, known[name].higher_is_better, known[name].per_token
        ), why

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, asdict(self), FORMAT)

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / FILE).is_file():
            raise TzooError(f"{folder}: holds no {FILE}. Name a folder that 'tzoo compare' wrote.")
        version, content = read_versioned(folder / FILE, FORMAT)
        plan = parse(cls, content, folder / FILE)
        if version == 1:
            plan.inherited = {}
            for variant in plan.variants:
                variant.recipes[:] = [
                    replace(it, trained=trains(it.stages)) for it in variant.recipes
                ]
        return plan


def trains(stages: list[Stage]) -> bool:
    """Whether any weight is learnt, or the model is built from its seed."""
    configs = [stage.config for stage in stages]
    return any(it["train"]["steps"] != 0 or "from" not in it["model"] for it in configs)
