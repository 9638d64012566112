"""The splits of any data that is made of separate examples."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from tzoo.core.notices import Notice
from tzoo.data.base import Data, Needs
from tzoo.data.draw import draw, size_notices, stratified_order
from tzoo.data.hashes import Hashes, hash_set
from tzoo.data.history import SeenData, keys_of
from tzoo.data.holdout import hold_out, wanted_rows, with_drawn
from tzoo.data.labels import absent_labels, rarest_labels
from tzoo.data.layout import Layout
from tzoo.data.notices import absent_class_notices, overlap_notices, unlearnt_label_notices


class Item(Protocol):
    @property
    def answer(self) -> Any: ...

    @property
    def hashes(self) -> Any: ...


T = TypeVar("T", bound=Item)


@dataclass(frozen=True)
class Pool(Generic[T]):
    """Examples by split, and the fractions of the training ones that are yet to be held out."""

    splits: dict[str, list[T]]
    fractions: Mapping[str, float] = field(default_factory=dict)
    unit: str = "examples"
    layouts: tuple[Layout, ...] = ()
    notices: tuple[Notice, ...] = ()
    held_out: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By split, the keys that have been drawn."""

    def drawn(self, needs: Needs, taken: Mapping[str, np.ndarray] | None = None) -> Self:
        """Holds out the fractions, stratified by class. See `draw` for `taken`."""

        def stratum(row: T) -> Hashable:
            # Pretraining holds out the same images as the fine-tuning that follows it.
            return row.answer if needs.form in ("classes", "images") else None

        if not self.fractions:
            return self
        if needs.format == 1:
            splits = hold_out(self.splits, self.fractions, stratum)
            keys = {name: keys_of([row.hashes for row in splits[name]]) for name in self.fractions}
            return replace(self, splits=splits, fractions={})._holding_out(keys)
        strata: Sequence[Hashable] = [*map(stratum, self.splits["train"])]
        if needs.form == "label_sets":
            strata = rarest_labels([row.answer for row in self.splits["train"]])
        order, members = stratified_order(strata)
        wanted = wanted_rows(self.fractions, len(order), len(members))
        hashes, history = self.hashes("train"), needs.history
        all_keys = keys_of(hashes)
        seen = history.holds(hashes) & ~history.was_held_out(all_keys)
        barred = seen.copy()
        barred[[rows[-1] for rows in members if not seen[rows].any()]] = True
        drawn = draw(order, all_keys, wanted, barred, history, taken, members)
        notices, distinct = [], len(hash_set(all_keys))
        for name, count in wanted.items():
            share = len(hash_set(all_keys[drawn[name]])) / distinct
            costly = share * (share >= max(1 / 3, 1.5 * count / len(order)))
            got, trained = len(drawn[name]), int(seen.sum())
            notices += size_notices(name, got, count, self.unit, trained, costly)
        splits = with_drawn(self.splits, drawn)
        divided = replace(self, splits=splits, fractions={}, notices=(*self.notices, *notices))
        return divided._holding_out({n: all_keys[at] for n, at in drawn.items() if n != "train"})

    def _holding_out(self, keys: Mapping[str, np.ndarray]) -> Self:
        """The draw of format 1 may leave a copy in training, which is then not held out."""
        trained = keys_of(self.hashes("train"))
        held_out = {name: hash_set(each[~np.isin(each, trained)]) for name, each in keys.items()}
        return replace(self, held_out=held_out)

    def hashes(self, split: str) -> list[Hashes]:
        return [row.hashes for row in self.splits.get(split, [])]

    def learnt(self) -> SeenData:
        """The hashes of the examples that a model will train on, and of those held out from it."""
        return SeenData.of(self.hashes("train"), self.held_out)

    def _absent(self, split: str, data: Data) -> list[str]:
        answers = [row.answer for row in self.splits.get(split, [])]
        return absent_labels(answers, data.labels) if data.labels else []

    def record(self, data: Data, needs: Needs) -> None:
        """Notes in `data` what training will hold, and which held-out examples overlap with it."""
        data.earlier, data.learnt, data.layouts = needs.history, self.learnt(), self.layouts
        data.notices += self.notices
        if needs.form == "label_sets" and needs.trains:
            data.notices += unlearnt_label_notices(self._absent("train", data))
        for name in (name for name in self.splits if name != "train"):
            data.written[name] = [
                (getattr(row, "place", ""), getattr(row, "texts", ())) for row in self.splits[name]
            ]
            if needs.form in ("classes", "label_sets"):
                data.notices += absent_class_notices(name, self._absent(name, data))
            if data.learnt or data.earlier:
                rows = self.hashes(name)
                now, before = (it.holds(rows, False) for it in (data.learnt, data.earlier))
                drawn, kept = (it.was_held_out(keys_of(rows)) for it in (data.learnt, data.earlier))
                if not needs.trains:  # what was held out from the model stays unseen
                    now = now & ~kept
                # The draw of format 1 may take what an earlier run trained on.
                found = np.where(drawn, before & ~kept, now | before)
                data.counts[f"{name}/in_train"] = count = int(found.sum())
                amount = f"{count:,} of its {len(rows):,} {self.unit}"
                data.notices += overlap_notices(name, amount, count > 0, (found & ~now).any())
