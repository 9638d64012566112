"""A part of the training examples, for learning from few labels."""

from dataclasses import replace

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.data.base import Needs
from tzoo.data.draw import stratified_order
from tzoo.data.pool import Pool, T


def with_train_fraction(pool: Pool[T], fraction: float, needs: Needs) -> Pool[T]:
    """Keeps a fixed draw of the training rows, in which each class has its share."""
    if fraction == 1 or "train" not in pool.splits:
        return pool
    rows = pool.splits["train"]
    strata = [row.answer if needs.form == "classes" else None for row in rows]
    order, members = stratified_order(strata)
    if (count := round(fraction * len(rows))) < len(members):
        raise TzooError(
            f"data.train_fraction: {fraction} of {len(rows):,} {pool.unit} is {count}, but at "
            f"least {len(members)} are needed, one for each class. Raise it."
        )
    # The order ends with one row of each class. Those go first, so that no class is lost.
    kept = np.sort(np.roll(order, len(members))[:count])
    return replace(pool, splits=pool.splits | {"train": [rows[row] for row in kept]})
