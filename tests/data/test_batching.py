from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tzoo.core.errors import TzooError
from tzoo.data.base import Split
from tzoo.data.batching import TrainingBatches, evaluation_batches


class Sized(SimpleNamespace):
    lengths = width = None

    local_order = Split.local_order

    def __len__(self):
        return self.count


def sentences(lengths):
    return Sized(count=len(lengths), lengths=np.array(lengths))


def epoch(batches, number=0):
    return [batches[number * batches.per_epoch + i][0] for i in range(batches.per_epoch)]


LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=80)


@given(LENGTHS, st.integers(1, 20), st.booleans(), st.integers(0, 3))
def test_each_epoch_holds_every_example_in_full_batches(lengths, size, by_length, number):
    rows = epoch(TrainingBatches(sentences(lengths), 0, size, by_length=by_length), number)
    assert {len(batch) for batch in rows} == {size}
    assert set(np.concatenate(rows)) == set(range(len(lengths)))
    assert len(rows) == -(-len(lengths) // size)


@given(LENGTHS, st.integers(40, 200), st.integers(0, 3))
def test_a_token_budget_counts_padding_and_takes_each_example_once(lengths, tokens, number):
    split = sentences(lengths)
    training = epoch(TrainingBatches(split, 0, tokens=tokens), number)
    for rows in (training, [rows for rows, _ in evaluation_batches(split, tokens=tokens)]):
        assert all(len(batch) * split.lengths[batch].max() <= tokens for batch in rows)
        assert sorted(np.concatenate(rows)) == list(range(len(lengths)))


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    split = sentences(np.arange(50) % 7 + 1)
    walked = TrainingBatches(split, 3, 8)
    for step in [*range(20), 5]:
        np.testing.assert_equal(walked[step], TrainingBatches(split, 3, 8)[step])
    assert not np.array_equal(epoch(walked), epoch(walked, 1))
    assert not np.array_equal(epoch(walked), epoch(TrainingBatches(split, 4, 8)))
    assert len({seed for step in range(20) for seed in walked[step][1]}) == 160


def test_grouping_by_length_removes_most_padding():
    split = sentences(np.random.default_rng(0).integers(1, 60, 4000))

    def filled(by_length):
        rows = epoch(TrainingBatches(split, 0, 32, by_length=by_length))
        return split.lengths.sum() / sum(32 * split.lengths[batch].max() for batch in rows)

    assert filled(False) < 0.6 and filled(True) > 0.95


def test_evaluation_seeds_do_not_depend_on_the_batch_size():
    def seeds(size):
        batches = evaluation_batches(Sized(count=13), size)
        return [pair for batch in batches for pair in zip(*batch, strict=True)]

    assert seeds(3) == seeds(5) and len(seeds(3)) == 13


def test_a_budget_over_rows_of_one_width_sets_the_size():
    assert len(TrainingBatches(Sized(count=9, width=10), 0, tokens=45)[0][0]) == 4


@pytest.mark.parametrize(
    ("split", "message"), [(sentences([5, 30]), "example of 30"), (Sized(count=3), "images")]
)
def test_a_budget_that_cannot_be_kept_is_refused(split, message):
    with pytest.raises(TzooError, match=message):
        TrainingBatches(split, 0, tokens=20)
