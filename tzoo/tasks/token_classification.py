"""One label for each word."""

from itertools import chain, islice

import numpy as np

from tzoo.data.base import Batch, Split
from tzoo.models.base import Model
from tzoo.tasks.base import Record
from tzoo.tasks.classification import Classification

_LEAST_AT_ONCE = 8


class TokenClassification(Classification):
    """Give each word a label, read at its first token: named entities, parts of speech."""

    families = ("encoder", "decoder")
    form = "tags"
    head = "token_classifier"

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        """The windows of a long example make one record, so an entity may cross their border."""
        windows: list[Record] = []
        # However many windows there are, a pass holds no more than the batch's size.
        size = max(len(rows), _LEAST_AT_ONCE)
        for start in range(0, len(batch["targets"]), size):
            part = {key: value[start : start + size] for key, value in batch.items()}
            windows += super().records(model, part, split, rows, final)
        pending = iter(windows)
        return [_joined(list(islice(pending, count))) for count in split.batch_rows(rows)]


def _joined(records: list[Record]) -> Record:
    columns = {key: [record[key] for record in records] for key in records[0]}
    return {
        key: list(chain(*values)) if isinstance(values[0], list) else sum(values)
        for key, values in columns.items()
    }
