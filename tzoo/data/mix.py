"""Several data sets as one, in text-to-text form (Raffel et al., 2020)."""

from dataclasses import replace
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import Choice, Options
from tzoo.data.base import Form, Needs
from tzoo.data.examples import Example, ExampleSource, PooledSource
from tzoo.data.hashes import hash_set
from tzoo.data.holdout import SPLITS
from tzoo.data.layout import Layout, prefixed
from tzoo.data.pool import Pool


class MixComponent(Options):
    """One data set of a mix."""

    prefix: str
    """Put before each source, with a space, to tell the model what is asked."""
    data: Annotated[ExampleSource, Choice("data")]
    """A table, parallel files or a named set of sentences. A class is written out as its name."""
    repeat: Annotated[float, Field(gt=0, le=1000)] = 1
    """How often each training example occurs in an epoch; 0.5 keeps a fixed half of them."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if not isinstance(self.data, ExampleSource) or "pairs" not in self.data.forms:
            raise OptionError("data", "cannot be mixed; use a table or parallel files")
        for key in ExampleSource.model_fields:
            if getattr(self.data, key) is not None:
                raise OptionError(f"data.{key}", "is shared by the whole mix; set it there")
        return self

    def prefixed(self, pool: Pool[Example]) -> Pool[Example]:
        splits = dict(pool.splits)
        if (rows := splits.get("train")) and self.repeat != 1:
            count = max(1, round(self.repeat * len(rows)))
            drawn = np.resize(np.random.RandomState(0).permutation(len(rows)), count)
            splits["train"] = [rows[row] for row in np.sort(drawn)]
        splits = {
            name: [row._replace(texts=(prefixed(self.prefix, row.texts[0]),)) for row in rows]
            for name, rows in splits.items()
        }
        layouts = [
            replace(layout, prefix=prefixed(self.prefix, layout.prefix).rstrip())
            for layout in pool.layouts or [Layout(("text",), "joined")]
        ]
        return replace(pool, splits=splits, layouts=tuple(layouts))


class Mix(PooledSource):
    """The examples of all `sets` together, under one tokenizer."""

    forms: ClassVar[tuple[Form, ...]] = ("pairs",)

    sets: Annotated[tuple[MixComponent, ...], Field(min_length=1)]
    """Each has a `prefix`, its `data`, and optionally `repeat`."""

    def shared_prefix(self, needs: Needs) -> str:
        """The sets' prefixes say what is asked, so they replace that of a model's earlier job."""
        if any(each.prefix.strip() for each in self.sets):
            return needs.prefix or ""
        return super().shared_prefix(needs)

    def pool(self, needs: Needs) -> Pool[Example]:
        for each in self.sets:
            each.data.refuse_unread(needs)
        drawn = _drawn_together([each.data.pool(needs) for each in self.sets], needs)
        pools = [each.prefixed(pool) for each, pool in zip(self.sets, drawn, strict=True)]
        joined = {name: [row for it in pools for row in it.splits.get(name, [])] for name in SPLITS}
        held_out = {n: hash_set(*(it.held_out.get(n, ()) for it in pools)) for n in SPLITS[1:]}
        return Pool(
            {name: rows for name, rows in joined.items() if rows},
            layouts=tuple(layout for pool in pools for layout in pool.layouts),
            notices=tuple(notice for pool in pools for notice in pool.notices),
            held_out=held_out,
        )


def _drawn_together(pools: list[Pool[Example]], needs: Needs) -> list[Pool[Example]]:
    """Splits all sets so that none trains on what another holds out, as source or as target."""

    def freedom(number: int) -> tuple[bool, int]:
        return bool(pools[number].fractions), len(pools[number].splits.get("train", []))

    drawn, taken = list(pools), dict[str, np.ndarray]()
    for number in sorted(range(len(pools)), key=freedom):
        try:
            pool = drawn[number] = pools[number].drawn(needs, taken)
        except TzooError as error:
            shared = " What another set trains on counts as trained on." * bool(needs.history)
            raise TzooError(f"data.sets.{number}: {error}{shared}") from None
        needs = replace(needs, history=needs.history.merged(pool.learnt()))
        for name, keys in pool.held_out.items():
            targets = [target for row in pool.hashes(name) for target in row.answer[:1]]
            taken[name] = hash_set(taken.get(name, ()), keys, targets)
    return drawn
