from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

from tzoo import TzooError
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.core.uncertainty import student
from tzoo.tasks.base import Metric, by_row
from tzoo.tasks.intervals import influence, intervals
from tzoo.tasks.records import load_records, save_records


class Right(Metric):
    higher_is_better = True
    reads = ("correct",)

    def compute(self, records):
        return sum(record["correct"] for record in records) / len(records)


def answers(right, count):
    return [{"correct": int(row < right), "count": 1} for row in range(count)]


def interval(name, records, **options):
    return intervals([choose("metric", name)], records, **options).get(name)


def drawn(rng, count):
    """Records for every metric, from a model that is right on most examples."""
    tags, words = np.array(["O", "B-X", "I-X", "B-Y"]), np.array([*"abcdefgh"])
    labels, reference = rng.integers(4, size=(count, 3)), rng.integers(8, size=(count, 8))
    hard = rng.beta(1, 3, (count, 1))

    def spoiled(true, kinds):
        return np.where(rng.random(true.shape) < hard, rng.integers(kinds, size=true.shape), true)

    predictions, value = spoiled(labels, 4), 1.7e9 + rng.normal(size=count)
    return by_row(
        loss=rng.gamma(1, 3, count),
        count=[3] * count,
        bytes=rng.integers(3, 12, count),
        correct=(labels == predictions).sum(1),
        labels=tags[labels],
        predictions=tags[predictions],
        reference=[" ".join(row) for row in words[reference]],
        hypothesis=[" ".join(row) for row in words[spoiled(reference, 8)]],
        value=value,
        estimate=value + rng.normal(size=count),
        caption_rank=rng.geometric(0.3, count),
        image_rank=rng.geometric(0.4, count),
    )


BUILT_IN = [
    name
    for name in registry.entries("metric")
    if set(choose("metric", name).reads) <= drawn(np.random.default_rng(0), 1)[0].keys()
]


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_jackknife_from_sums_equals_computing_the_metric_without_each_example(name):
    metric, records = choose("metric", name), drawn(np.random.default_rng(1), 12)
    without = np.array([metric.compute(records[:i] + records[i + 1 :]) for i in range(12)])
    found = influence(metric, records)
    assert found.value == pytest.approx(metric.compute(records))
    assert found.parts == pytest.approx((without.mean() - without) * np.sqrt(11 / 12), abs=1e-9)


@pytest.mark.parametrize(
    "name", ["loss", "accuracy", "macro_f1", "entity_f1", "bleu", "rmse", "pearson"]
)
def test_intervals_from_60_examples_cover_the_score_on_all(name):
    rng = np.random.default_rng(2)
    population = drawn(rng, 3000)
    truth = choose("metric", name).compute(population)
    found = [
        interval(name, [population[i] for i in rng.integers(3000, size=60)]) for _ in range(200)
    ]
    assert 0.91 <= np.mean([low <= truth <= high for low, high in found]) < 1


@pytest.mark.parametrize(("right", "count"), [(60, 60), (0, 60), (53, 60), (9000, 10_000)])
def test_accuracy_gets_wilsons_interval_also_when_every_answer_is_right(right, count):
    low, high = interval("accuracy", answers(right, count))
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert low <= right / count <= high
    assert (low, high) == pytest.approx(tuple(expected), abs=0.06 * (high - low))


def test_running_text_is_left_out_by_blocks_so_that_slow_drift_counts():
    rng, covered = np.random.default_rng(3), {True: 0, False: 0}
    for _ in range(200):
        losses = 5 + np.repeat(rng.normal(size=50), 8) + rng.normal(size=400) / 4
        for running in covered:
            low, high = interval("loss", by_row(loss=losses, count=[1] * 400), running_text=running)
            covered[running] += low <= 5 <= high
    assert covered[False] < 130 < 182 < covered[True]


def test_copies_in_one_group_narrow_no_interval():
    once = answers(40, 60)
    copies = [record | {"group": row} for row, record in enumerate(once) for _ in range(5)]
    assert interval("accuracy", copies) == pytest.approx(interval("accuracy", once))


@pytest.mark.parametrize("count", [60, 5000])
def test_a_metric_with_only_compute_gets_an_interval(count):
    shuffled = list(np.random.default_rng(4).permutation(answers(count * 2 // 3, count)))
    low, high = influence(Right(), shuffled).interval(student(0.05, 59))
    assert (high - low) / 2 == pytest.approx(1.96 * np.sqrt(2 / 9 / count), rel=0.3)


def test_no_interval_is_better_than_one_of_zero_width():
    class Bounded(Right):
        bounds: ClassVar = (0, 1)

    assert influence(Right(), answers(60, 60)).interval(1.96) is None
    assert influence(Bounded(), answers(60, 60)).interval(1.96) == pytest.approx(
        (0.94, 1), abs=1e-3
    )
    assert interval("accuracy", answers(1, 1)) is None
    assert interval("loss", by_row(loss=[1, np.inf, np.nan], count=[1] * 3)) is None
    assert interval("loss", by_row(loss=[1.0, 0.0], count=[1, 0])) is None
    assert interval("bleu", answers(3, 5)) is None


def test_records_come_back_as_they_were_saved(tmp_path):
    records = drawn(np.random.default_rng(5), 50)
    records[0] |= {"caption_rank": None, "labels": [], "hypothesis": "naïve\n猫"}
    save_records(tmp_path / "val.parquet", [r | {"own": object()} for r in records], True)
    stored = load_records(tmp_path / "val.parquet")
    assert (stored.records, stored.running_text) == (records, True)


def test_other_files_are_not_taken_for_records(tmp_path):
    pq.write_table(pa.table({"loss": [1.0]}, metadata={"format": "9"}), tmp_path / "newer")
    (tmp_path / "damaged").write_text("PAR1")
    for name, message in {"newer": "Upgrade tzoo", "damaged": "cannot be read"}.items():
        with pytest.raises(TzooError, match=message):
            load_records(tmp_path / name)
