"""Source and target files with one sentence a line."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from tzoo.core.errors import TzooError
from tzoo.core.options import Options
from tzoo.data.base import Form, Needs
from tzoo.data.examples import Example, PooledSource, hashed
from tzoo.data.files import Encoding, Files, expand, read_lines
from tzoo.data.holdout import Fraction, UserFiles, files_by_split
from tzoo.data.pool import Pool


class Sides(Options):
    """Files whose lines translate each other. Also written as a list, `[source, target]`."""

    source: Files
    """A file, folder or glob, or a list of them."""
    target: Files
    """As many files as in `source`, in the same order."""

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, given: Any) -> Any:
        if isinstance(given, list | tuple) and len(given) == 2:
            return {"source": given[0], "target": given[1]}
        if not isinstance(given, Mapping | Sides):
            raise ValueError("expected {source: FILE, target: FILE}")
        return given

    def read(self, encoding: str = "utf-8") -> list[Example]:
        sources, targets = expand(self.source), expand(self.target)
        if len(sources) != len(targets):
            raise TzooError(
                f"{sources[0]}: is one of {len(sources)} source files, but there are "
                f"{len(targets)} target files. Give one for each."
            )
        examples = []
        for source, target in zip(sources, targets, strict=True):
            left, right = ([*map(str.strip, read_lines(f, encoding))] for f in (source, target))
            for lines, other in ((left, right), (right, left)):
                while len(lines) > len(other) and not lines[-1]:  # blank lines at the very end
                    lines.pop()
            if len(left) != len(right):
                raise TzooError(
                    f"{source} has {len(left)} lines but {target} has {len(right)}. "
                    "Each line needs its translation on the same line of the other file."
                )
            pairs = zip(left, right, strict=True)
            examples += [Example((text,), answer) for text, answer in pairs if text or answer]
        return examples


class Parallel(UserFiles, PooledSource):
    """Pairs of files, plain or gzipped, with one sentence a line."""

    forms: ClassVar[tuple[Form, ...]] = ("pairs",)

    train: Sides | None = None  # type: ignore[assignment]
    """`{source: FILE, target: FILE}`. Unset to evaluate only."""
    val: Fraction | Sides | None = 0.1  # type: ignore[assignment]
    """Files like `train`, or a fraction of its lines."""
    test: Fraction | Sides | None = None  # type: ignore[assignment]
    """Like `val`, and scored once, after training."""
    encoding: Encoding = "utf-8"
    """How the files were saved."""

    @model_validator(mode="before")
    @classmethod
    def _take_datasets(cls, given: Any) -> Any:
        return given  # rows from Python go to `table`; here a list is [source, target]

    def pool(self, needs: Needs) -> Pool[Example]:
        given = self.files()
        sources, targets = (
            files_by_split({name: getattr(sides, side) for name, sides in given.items()}, needs)
            for side in ("source", "target")
        )
        splits = {
            name: Sides(source=tuple(sources[name]), target=tuple(targets[name])).read(
                self.encoding
            )
            for name in given
        }
        return Pool(hashed(splits, "pairs"), self.fractions(), "lines")
