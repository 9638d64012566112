"""An entry of a run's `benchmarks`."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, PrivateAttr, model_validator

from tzoo.core.errors import TzooError
from tzoo.core.options import Options, UserPath

SUFFIXES = (".yaml", ".yml")


class Benchmark(Options):
    """Tasks of lm-evaluation-harness. A text alone is a `name`, unless it looks like a path."""

    name: str | None = None
    """A task, group or tag of the harness or of `path`; if unset, all that `path` defines."""
    path: UserPath | None = None
    """A task file of your own, or a folder of them."""
    num_fewshot: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Solved examples before each question; if unset, as the task says."""
    limit: PositiveInt | None = None
    """Scores only this many first examples of each task."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens that the model reads at once; if unset, as many as it was trained on."""
    _place: str | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _take_a_text(cls, given: Any, validate: Any) -> Self:
        if isinstance(given, cls):
            return given
        if isinstance(given, str | Path):
            is_path = isinstance(given, Path) or "/" in given or given.endswith(SUFFIXES)
            given = {"path" if is_path else "name": given}
        benchmark = validate(given)
        if not (benchmark.name or benchmark.path):
            raise ValueError("give a task's name, or the path of a task file")
        benchmark._place = getattr(given.get("name") or given.get("path"), "place", None)
        return benchmark

    def fault(self, message: str) -> TzooError:
        return TzooError(f"{f'{self._place}: ' * bool(self._place)}benchmarks: {message}")


def _listed(given: Any) -> Any:
    return () if given is None else given if isinstance(given, list | tuple) else [given]


Benchmarks = Annotated[tuple[Benchmark, ...], BeforeValidator(_listed)]
