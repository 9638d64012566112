"""A run's benchmarks: checked before any training, and then scored on a model."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import cached_property, lru_cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TextIO

import numpy as np
from jinja2 import UndefinedError
from jinja2.sandbox import SandboxedEnvironment

from tzoo.core.errors import TzooError, is_out_of_memory
from tzoo.core.notices import Notice
from tzoo.core.process import environment, preserved
from tzoo.data.cache import key_of
from tzoo.data.holdout import SPLITS
from tzoo.models.base import Model
from tzoo.tasks.benchmarks import examples
from tzoo.tasks.benchmarks.options import Benchmark
from tzoo.tasks.benchmarks.scores import BenchmarkScores, metric_name

_SEED = 1234  # the harness's own, so that it draws the same examples


class Suite:
    """Making one finds the tasks, and refuses those that are unknown or would run code."""

    def __init__(self, benchmarks: Sequence[Benchmark]) -> None:
        self.benchmarks = benchmarks
        try:
            self.version = version("lm_eval")
        except PackageNotFoundError:
            raise TzooError("benchmarks: they need `pip install 'tzoo[benchmarks]'`.") from None
        with _harness():
            from tzoo.tasks.benchmarks.catalogue import Selection

            self.selections = [Selection(benchmark) for benchmark in benchmarks]

    @cached_property
    def key(self) -> str:
        """A hash of the options, the task files and their data."""
        return key_of([selection.content() for selection in self.selections])

    @cached_property
    def loaded(self) -> list[tuple[Benchmark, Any]]:
        """Each benchmark with its tasks and groups, whose first request is known to build."""
        found, names = [], set()
        for selection in self.selections:
            benchmark = selection.benchmark
            with _harness(), _blaming(benchmark):
                loaded = selection.load()
                for name, task in loaded["tasks"].items():
                    _prepare(name, task, benchmark, selection.is_own(name))
            for name in (*loaded["tasks"], *loaded["groups"]):
                if name in names or name in SPLITS:
                    fix = "is a split's name. Rename it" if name in SPLITS else "is listed twice"
                    raise benchmark.fault(f"'{name}' {fix}.")
                names.add(name)
            found.append((benchmark, loaded))
        return found

    def check(self, model: Model) -> None:
        """Raises now what would fail after training. The model may be an outline."""
        with _harness():
            from tzoo.tasks.benchmarks.model import HarnessModel

            readers = [HarnessModel(model, it.max_length) for it in self.benchmarks]
            for reader, (_, loaded) in zip(readers, self.loaded, strict=True):
                for name, task in loaded["tasks"].items():
                    if task.OUTPUT_TYPE == "generate_until":
                        reader.generation(name, task.config.generation_kwargs)

    def metrics(self) -> dict[str, bool]:
        """The name of each metric that will be reported, and whether higher is better."""
        found = {}
        for _, loaded in self.loaded:
            owners: list[Any] = [(name, [task], None) for name, task in loaded["tasks"].items()]
            for name, group in loaded["groups"].items():
                owners.append((name, group.get_all_tasks(), group.aggregate_metric_list or []))
            for name, tasks, aggregated in owners:
                for metric, filter_name, higher in (it for task in tasks for it in _reports(task)):
                    if aggregated is None or any(
                        it.metric == metric and filter_name in (it.filter_list or [filter_name])
                        for it in aggregated
                    ):
                        found[metric_name(name, metric, filter_name)] = higher
        return found

    def score(self, model: Model) -> BenchmarkScores:
        """Runs the model where it is, and in its own type."""
        scores = BenchmarkScores()
        for benchmark, loaded in self.loaded:
            with _harness(), _blaming(benchmark):
                _score(model, benchmark, loaded, scores)
        return scores


def _prepare(name: str, task: Any, benchmark: Benchmark, is_own: bool) -> None:
    if getattr(task, "MULTIMODAL", False):
        raise benchmark.fault(f"'{name}' needs a model that reads images or sound.")
    usual, asked = task.get_config("num_fewshot"), benchmark.num_fewshot
    if usual == 0 and asked:  # the harness would ignore the option
        raise benchmark.fault(f"num_fewshot: '{name}' is defined without examples. Remove it.")
    task.set_config("num_fewshot", usual or 0 if asked is None else asked)
    if not is_own:  # its published scores include whatever faults its data has
        task.build_all_requests(limit=1)
        return
    try:
        with _harness(finalize=examples.refuse_missing):
            examples.check_examples(task, benchmark.limit)
        examples.check_shots(task)
        task.build_all_requests(limit=1)
        examples.check_metrics(task)
    except TzooError as error:
        raise benchmark.fault(f"{name}: {error}") from None


def _reports(task: Any) -> Iterator[tuple[str, str, bool]]:
    filters = [it["name"] for it in task.get_config("filter_list") or [{"name": "none"}]]
    for metric, higher in task.higher_is_better().items():
        yield from ((metric, filter_name, bool(higher)) for filter_name in filters)


def _score(model: Model, benchmark: Benchmark, loaded: Any, scores: BenchmarkScores) -> None:
    from lm_eval import evaluate

    from tzoo.tasks.benchmarks.model import HarnessModel

    reader = HarnessModel(model, benchmark.max_length)
    tasks, groups = loaded["tasks"], loaded["groups"]
    for task in tasks.values():
        task.set_fewshot_seed(_SEED)
    # A task that runs code has been refused already, unless it is trusted.
    results = evaluate(
        reader, loaded, benchmark.limit, bootstrap_iters=0, confirm_run_unsafe_code=True
    )
    for name, task in tasks.items():
        scores.add_task(name, task, results)
        scores.tasks[name] = {
            "version": str(task.VERSION),
            "num_fewshot": task.get_config("num_fewshot"),
            "examples": len(scores.records[name]),
            "max_length": reader.max_length,
        }
    for group in groups.values():
        scores.add_group(group, results)
    members = {it for group in groups.values() if group.has_aggregation for it in group.child_names}
    for name in (it for it in (*tasks, *groups) if it not in members):
        scores.note_chance(name)
    about = benchmark.name or ", ".join(it for it in (*groups, *tasks) if it not in members)
    total = reader.requests
    if cut := reader.cut:
        has_shots = any(task.get_config("num_fewshot") for task in tasks.values())
        fix = "Lower num_fewshot, or raise" if has_shots else "Train on longer rows, or raise"
        text = (
            f"{cut:,} of {total:,} requests lost the start of their context, as the model reads "
            f"{reader.max_length:,} tokens. {fix} max_length."
        )
        scores.notices.append(Notice("cut", about, text))
    if unknown := reader.unknown:
        text = (
            f"{unknown:,} of {total:,} requests hold text that the vocabulary lacks, which is "
            "scored as the unknown token. A byte or bpe tokenizer spells everything."
        )
        scores.notices.append(Notice("unknown", about, text))


@contextmanager
def _blaming(benchmark: Benchmark) -> Iterator[None]:
    """The harness checks little, so a faulty task can raise anything."""
    try:
        yield
    except TzooError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = error.__cause__ or error  # `datasets` wraps what is wrong with a file
        cause = f"{type(reason).__name__}: {' '.join(str(reason).split())[:400]}".rstrip(".: ")
        advice = "Check the task's file, and that its data can be reached."
        if isinstance(reason, UndefinedError):
            advice = (
                "A template names a column that the data lacks. A CSV file needs its header in "
                "the first row, and `delimiter` in dataset_kwargs unless it has commas."
            )
        raise benchmark.fault(
            f"the harness cannot run {benchmark.name or benchmark.path} ({cause}). {advice}"
        ) from error


@contextmanager
def _harness(finalize: Callable[[Any], Any] | None = None) -> Iterator[None]:
    """Seeds the harness as its own command does, and keeps its templates from running code."""
    # Otherwise `datasets` reports to a server even when it reads a local file.
    with preserved(), environment({"HF_UPDATE_DOWNLOAD_COUNTS": "0"}):
        from lm_eval import utils

        random.seed(0)
        np.random.seed(_SEED)
        usual = utils.env
        sandbox = SandboxedEnvironment(
            undefined=usual.undefined,
            keep_trailing_newline=usual.keep_trailing_newline,
            finalize=finalize,
        )
        sandbox.filters.update(usual.filters)
        # The harness would compile a template again for each example.
        sandbox.from_string = lru_cache(256)(sandbox.from_string)  # type: ignore[method-assign,assignment]
        utils.env = sandbox
        try:
            with redirect_stderr(sys.stderr if sys.stderr.isatty() else _WithoutBars(sys.stderr)):
                yield
        finally:
            utils.env = usual


class _WithoutBars:
    """Keeps progress bars, which the harness always draws, out of a log."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return self.stream.write(text) if text.strip() and text[0] != "\r" else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
