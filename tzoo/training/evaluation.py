"""A trained model's metrics, on the data of its run or on other data."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tzoo.core.documents import merge, read_yaml
from tzoo.core.errors import TzooError, reporting_os_errors
from tzoo.core.notices import Notice
from tzoo.core.options import Options, as_written, parse
from tzoo.core.options import choose as choose_part
from tzoo.data.conll import CONLL_SUFFIXES
from tzoo.data.files import suffix_of
from tzoo.data.holdout import SPLITS
from tzoo.data.snapshot import is_dataset
from tzoo.hub import sources
from tzoo.models.base import Model
from tzoo.tasks.benchmarks.options import Benchmarks
from tzoo.tasks.benchmarks.scores import BenchmarkScores
from tzoo.tasks.benchmarks.suite import Suite
from tzoo.training import benchmarking
from tzoo.training.assessment import Assessment
from tzoo.training.choices import choose, describe_hardware, pick_device
from tzoo.training.config import Run, overridden
from tzoo.training.error_analysis import files as analysis_files
from tzoo.training.error_analysis.result import ErrorAnalysis
from tzoo.training.folder import RunFolder
from tzoo.training.record import data_hashes, own_code
from tzoo.training.relocation import has_lost_files, relocated
from tzoo.training.runner import on_devices
from tzoo.training.scoring import Scores, score
from tzoo.training.settings import Train
from tzoo.training.setup import Setup, prepare
from tzoo.training.sharding import mesh_for

if TYPE_CHECKING:
    from pandas import DataFrame

_KEPT = ("batch_size", "batch_tokens", "eval_batch_size", "accumulate", "strategy")
# The seed settles the weights of a block that is swapped in.
_READ = (*_KEPT, "accelerator", "devices", "precision", "seed")
_READ_BY_BENCHMARKS = ("accelerator", "precision", "seed", "strategy")
_LANGUAGE_TASKS = {"decoder": "causal_lm", "encoder": "masked_lm", "seq2seq": "seq2seq"}
_TASKS = {
    "classifier": "classification",
    "token_classifier": "token_classification",
    "span": "question_answering",
}
_DATA = {
    "causal_lm": "text",
    "masked_lm": "text",
    "span_corruption": "text",
    "seq2seq": "parallel",
    "contrastive": "captions",
}


class Metrics(dict[str, float]):
    """Metrics by name, with their `intervals`, trivial `baselines` and `notices`.

    Where the model answers each example, it also has `predictions`, `classes` and `confusion`.
    """

    def __init__(
        self,
        assessment: Assessment,
        benchmarks: BenchmarkScores,
        analyses: Mapping[str, ErrorAnalysis] | None = None,
        title: str = "",
    ) -> None:
        super().__init__(assessment.metrics | benchmarks.metrics)
        self.intervals = assessment.intervals | benchmarks.intervals
        self.baselines = assessment.baselines | benchmarks.baselines
        self.notices, self.by_position = (
            assessment.notices + benchmarks.notices,
            assessment.by_position,
        )
        self.records = benchmarks.records
        """For each task of the benchmarks, one record for each example."""
        self.analyses, self.title = analyses or {}, title

    @property
    def predictions(self) -> "DataFrame":
        """One row for each held-out example, with its place, text, label and prediction."""
        return _frame(analysis_files.table("predictions", self.analyses))

    @property
    def classes(self) -> "DataFrame":
        """One row for each split and class, with its precision, recall, F1 and support."""
        return _frame(analysis_files.table("classes", self.analyses))

    def confusion(self, split: str | None = None) -> "DataFrame":
        """Counts, with a row for each label and a column for each prediction.

        `split` is `test` by default, or `val` if there is no test data.
        """
        found = self.analyses.get(split or ("test" if "test" in self.analyses else "val"))
        if not (found and found.confusions):
            raise TzooError("a confusion matrix needs a scored split with one class an answer.")
        names = [each.label for each in found.classes]
        counts = [[found.confusions[label, given] for given in names] for label in names]
        return _frame(counts, index=names, columns=names)

    def save(self, folder: str | Path) -> list[Path]:
        """Writes the scores, the tables as CSV, and the page `errors.html`."""
        with reporting_os_errors():
            return analysis_files.write_files(
                Path(folder).expanduser(), self.title, self, self.analyses
            )


def _frame(rows: list[Any], **options: Any) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(rows, **options)


class _Benchmarking(Options):
    """What benchmarks read of an evaluation."""

    benchmarks: Benchmarks
    model: dict[str, Any] = as_written({})
    train: Train = as_written({})


def evaluate(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Metrics:
    """`overrides` changes the data, the task or the model's blocks, or names benchmarks."""
    overrides, assessment, analyses = overrides or {}, Assessment(), {}
    asked = _benchmarks_of(source, overrides)
    if suite := asked and Suite(asked.benchmarks):
        suite.check(sources.outline(source, **asked.model))
    if not suite or _has_data(source, overrides):
        others = {key: it for key, it in overrides.items() if key.split(".")[0] != "benchmarks"}
        setup = evaluation_setup(source, others)
        scores = on_devices(setup, _score_all)
        assessment = Assessment.of(setup, scores)
        for split, each in scores.items():
            if analysis := ErrorAnalysis.of(setup, split, each.records):
                analyses[split] = analysis
        assessment.notices[:0] = _changes_since_training(source, overrides, setup)
    benchmarks = BenchmarkScores()
    if asked and suite:
        benchmarks = benchmarking.score(suite, str(source), asked.train, asked.model)
    changes = (
        f"{key}={it}" for key, it in overrides.items() if isinstance(it, str | int | float | Path)
    )
    return Metrics(assessment, benchmarks, analyses, " ".join([str(source), *changes]))


def _has_data(source: str | Path, overrides: Mapping[str, Any]) -> bool:
    return bool(_run_of(source)) or "data" in merge({}, overrides)


def _benchmarks_of(source: str | Path, overrides: Mapping[str, Any]) -> _Benchmarking | None:
    """Those that `overrides` name, or else the run's own, unless other data is to be scored."""
    given, folder, own = overridden({}, overrides), _run_of(source), dict[str, Any]()
    if folder:
        stored = read_yaml(folder.config)
        own["train"] = {"precision": stored["train"]["precision"]}
        own["benchmarks"] = [] if "data" in given else stored.get("benchmarks", [])
    document = merge(own, overrides)
    if not document.get("benchmarks"):
        return None
    if _has_data(source, overrides):
        document = {key: it for key, it in document.items() if key in _Benchmarking.model_fields}
        return parse(_Benchmarking, document)
    asked = parse(_Benchmarking, document)
    read = [*_READ_BY_BENCHMARKS, *["devices"] * asked.train.shards]
    for key in document.get("train", {}).keys() - {*read}:
        raise TzooError(
            f"train.{key}: benchmarks would not read it. Remove it; they read {', '.join(read)}."
        )
    return asked


def assess(source: str | Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Scores]:
    """Each held-out split's scores, with the record of every example."""
    return on_devices(evaluation_setup(source, overrides), _score_all)


def evaluation_setup(source: str | Path, overrides: Mapping[str, Any] | None) -> Setup:
    overrides = overrides or {}
    if folder := _run_of(source):
        try:
            return _on_own_data(source, folder, overrides)
        except TzooError:
            if not (alone := _without_own_files(_own_run(folder), merge({}, overrides))):
                raise
        return _prepared(source, alone, overrides)
    if "data" not in merge({}, overrides):
        sources.options_of(source)  # a mistyped source is the first thing to mend
        raise TzooError(
            f"{source}: name the data to evaluate on, as in data.test=FILE, or benchmarks=NAME."
        )
    model = sources.outline(source)
    implied = _implied_run(model, merge({}, overrides))
    if not (model.data_options and model.task and model.task["type"] == implied["task"]["type"]):
        return _prepared(source, implied, overrides)
    try:
        return _prepared(source, implied | {"data": model.data_options}, overrides)
    except TzooError:
        with suppress(TzooError):  # the files may be of the usual kind, unlike those of training
            return _prepared(source, implied, overrides)
        raise


def _run_of(source: str | Path) -> RunFolder | None:
    """The finished run that `source` is, or the run that it is a checkpoint of."""
    path = Path(source).expanduser()
    folder = RunFolder.of_checkpoint(path) or RunFolder(path)
    has_model = folder.path != path or folder.result.exists()
    return folder if has_model and folder.config.exists() else None


def _prepared(source: str | Path, document: dict[str, Any], overrides: Mapping[str, Any]) -> Setup:
    document = overridden(document | {"model": {"from": str(source)}}, {"train.steps": 0})
    run = parse(Run, overridden(document, overrides))
    if run.train.steps != 0:
        raise TzooError("train: evaluation takes no budget. Fine-tune with `tzoo train`.")
    for key in merge({}, overrides).get("train", {}).keys() - {"steps", *_READ}:
        raise TzooError(
            f"train.{key}: evaluation would not read it. Remove it; it reads {', '.join(_READ)}."
        )
    return prepare(run)


def _on_own_data(source: str | Path, folder: RunFolder, overrides: Mapping[str, Any]) -> Setup:
    """Prepares the run's own data, from its original paths or from where the project has moved."""
    stored, record = _own_run(folder), folder.record()
    moved = stored | {"data": relocated(stored["data"], folder.path)}
    if moved == stored:
        return _prepared(source, stored, overrides)
    outcomes: list[Setup | TzooError] = []
    for document in (stored, moved):
        try:
            setup = _prepared(source, document, overrides)
        except TzooError as error:
            outcomes.append(error)
            continue
        if not (record and record.data_changes(data_hashes(setup.data))):
            return setup
        outcomes.append(setup)
    for outcome in outcomes:
        if isinstance(outcome, Setup):
            return outcome
    raise next(error for error in outcomes if isinstance(error, TzooError))


def _without_own_files(stored: dict[str, Any], asked: Mapping[str, Any]) -> dict[str, Any] | None:
    """The run without its splits, if some of their files are gone and others are to be scored."""
    data, given = stored["data"], asked.get("data")
    files = [given.get(split) for split in SPLITS[1:]] if isinstance(given, Mapping) else []
    scores_files = any(not isinstance(each, int | float | None) for each in files)
    if not (scores_files and has_lost_files([data.get(split) for split in SPLITS])):
        return None
    return stored | {"data": {key: value for key, value in data.items() if key not in SPLITS}}


def _changes_since_training(
    source: str | Path, overrides: Mapping[str, Any], setup: Setup
) -> list[Notice]:
    """Returns a notice for each change to code, data or model since the run was trained."""
    if not ((folder := _run_of(source)) and (record := folder.record())):
        return []
    asked = merge({}, overrides).keys()
    changes = [] if "model" in asked else record.code_changes(own_code(setup))
    same_task = setup.run.task.entry().name == _own_run(folder)["task"]["type"]
    if same_task and not asked & {"data", "format"}:
        changes += record.data_changes(data_hashes(setup.data))
    if folder.path == Path(source).expanduser() and folder.model_has_changed():
        changes.append("the saved model has been replaced")
    return [Notice("changed", "", f"Since this run was trained, {each}.") for each in changes]


def _own_run(folder: RunFolder) -> dict[str, Any]:
    """The run's task, data and batch sizes; on the same hardware also its precision."""
    stored = read_yaml(folder.config)
    train = {key: stored["train"][key] for key in _KEPT}
    if made := folder.choices_on(describe_hardware(pick_device(parse(Train, {})))["device"]):
        train["precision"] = made.precision
    task = choose_part("task", stored["task"], folder.config).scored
    data = {key: value for key, value in stored["data"].items() if not key.endswith("tokenizer")}
    return {"format": stored["format"], "task": task.dump(), "data": data, "train": train}


def _implied_run(model: Model, asked: Mapping[str, Any]) -> dict[str, Any]:
    """The task that the model was trained on or that its head suggests, and data of that kind."""
    options: dict[str, Any] = model.options.dump() | {"type": model.options.interface}
    head = options["head"]["type"]
    implied = _LANGUAGE_TASKS.get(options["type"]) if head == "lm" else _TASKS.get(head)
    if options["type"] == "dual_encoder":
        implied = "contrastive"
    if implied == "classification" and options["num_classes"] == 1:
        implied = "regression"
    task = merge(model.task or implied, asked.get("task") or {})
    if "type" not in (task := {"type": task} if isinstance(task, str) else task):
        raise TzooError("task: this model has no head to tell its task by. Add task=NAME.")
    return {"task": task, "data": _implied_data(model, task["type"], asked["data"])}


def _implied_data(model: Model, task: str, asked: Any) -> dict[str, Any]:
    files = [asked.get(split) for split in SPLITS] if isinstance(asked, Mapping) else []
    suffixes = {suffix_of(Path(file)) for file in files if isinstance(file, str | Path)}
    if task == "token_classification" and suffixes & CONLL_SUFFIXES:
        return {"type": "conll"}
    if task == "seq2seq" and (suffixes or any(map(is_dataset, files))):
        return {"type": "table"}  # parallel files come in twos
    return {"type": _DATA.get(task, "images" if model.preprocess else "table")}


def _score_all(setup: Setup) -> dict[str, Scores]:
    device = pick_device(setup.run.train)
    model = setup.build_model(mesh_for(setup, device)).to(device)
    precision = choose(setup, device).precision
    splits = (split for split in ("val", "test") if split in setup.data.splits)
    return {split: score(model, setup, split, precision) for split in splits}
