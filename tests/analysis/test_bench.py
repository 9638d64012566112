import pytest

from tzoo import TzooError
from tzoo.analysis.cost import bench as benchmarks
from tzoo.analysis.cost.bench import LEAD, bench, overtakes_at
from tzoo.analysis.cost.counting import count_parameters
from tzoo.core.options import choose

WINDOW = {"type": "sliding_window", "window": 8}


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr("tzoo.analysis.cost.timing.TIMING_SECONDS", 0)


def model(family, **options):
    sizes = {} if family == "vit" else {"vocab_size": 32}
    return choose("model", {"type": family, "dim": 16, "depth": 1, "heads": 2, **sizes, **options})


def test_the_crossover_of_a_linear_and_a_quadratic_cost_is_where_they_meet():
    lengths = (256, 512, 1024, 2048)
    linear, quadratic = {n: 700 * n * LEAD for n in lengths}, {n: n * n for n in lengths}
    assert overtakes_at(linear, quadratic) == 700
    assert overtakes_at(quadratic, linear) is None
    assert overtakes_at(linear, {n: 9 * n * n for n in lengths}) == 256
    assert overtakes_at(quadratic, quadratic) is None
    assert overtakes_at(linear, {256: 1, 512: 1}) == 1024  # the rival ran out of memory


@pytest.mark.parametrize(
    ("family", "phases"),
    [("decoder", 3), ("seq2seq", 3), ("encoder", 2), ("vit", 2)],
)
def test_every_family_is_measured_beside_its_dense_twin(family, phases):
    options = model(family, attention=WINDOW, position="learned")
    found = bench({"window": options}, [16, 36])
    assert not found.skipped
    assert len({(it.name, it.length, it.phase) for it in found.measurements}) == 2 * 2 * phases
    assert {(it.name, it.against) for it in found.crossovers} == {("window", "window, made dense")}


def test_memory_is_each_phases_own_and_shows_what_the_pattern_saves():
    dense = model("decoder", kernel="reference")
    sparse = model("decoder", attention=WINDOW, kernel="tiled")
    found = bench({"dense": dense, "window": sparse}, [1024])
    peak = {(it.name, it.phase): it.peak_memory_bytes for it in found.measurements}
    scores, weights = 2 * 1024**2 * 4, 4 * count_parameters(dense)
    assert peak["window", "prefill"] < scores / 2 < scores < peak["dense", "prefill"]
    cache = 2 * 1024 * 16 * 4
    assert weights < peak["window", "decode"] < weights + cache < peak["dense", "decode"]


def test_a_model_that_gets_too_slow_is_not_tried_further(monkeypatch):
    monkeypatch.setattr(benchmarks, "PATIENCE_SECONDS", 0)
    found = bench({"slow": model("encoder")}, [8, 16])
    assert {it.length for it in found.measurements} == {8}
    assert found.skipped == ["slow stops after 8: it takes too long."]


def test_a_length_of_zero_is_refused():
    with pytest.raises(TzooError, match="at least 1"):
        bench({"a": model("encoder")}, [0])


def test_a_length_that_would_take_hours_is_refused_without_running():
    large = {"large": model("decoder", dim=256, depth=4)}
    with pytest.raises(TzooError, match=r"stops before 1,000,000: a step (needs|would take)"):
        bench(large, [10**6])
