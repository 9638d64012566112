"""Several trials on one GPU. The trials themselves run on the CPU here."""

import pytest
import torch

import tzoo
from tzoo import TzooError
from tzoo.comparison import runner, scheduling, sharing
from tzoo.comparison.plan import Stage
from tzoo.training import pace
from tzoo.training import runner as training

GRID = {"grid": {"model.dim": [16, 32]}, "seeds": 2}


@pytest.fixture
def rounds(launched, monkeypatch):
    """A machine with one large GPU and eight cores. Lists each launch's jobs, shares and limit."""
    monkeypatch.setattr(scheduling, "visible_gpus", lambda: ["0"])
    monkeypatch.setattr(scheduling, "physical_cores", lambda: list(range(8)))
    monkeypatch.setattr(sharing, "gpu_memory", lambda: 80e9)
    monkeypatch.setattr(sharing, "_HOST_BYTES", 1)
    found, run = [], runner.LocalLauncher.run

    def noted(self, jobs, shares, at_once):
        found.append((jobs, shares, at_once))
        return run(self, jobs, shares, at_once)

    monkeypatch.setattr(runner.LocalLauncher, "run", noted)
    return found


@pytest.mark.parametrize(
    ("gigabytes", "cores", "changes", "count"),
    [
        (0.1, 32, {}, 8),
        (0.1, 6, {}, 3),
        (12, 32, {}, 4),
        (70, 32, {}, 1),
        (0.1, 32, {"seconds": 60}, 1),
        (0.1, 32, {"devices": 2}, 1),
    ],
)
def test_memory_and_cores_decide_how_many_share(gigabytes, cores, changes, count, rounds):
    train = {"strategy": "ddp", "devices": 1} | changes
    stage = Stage("stage", {"train": train}, 1, int(gigabytes * 1e9))
    assert sharing.trials_per_gpu([stage], cores, gpus=2) == count


def test_timings_come_from_one_short_run_alone(compare, rounds, monkeypatch):
    measured, measure = {}, pace.tokens_per_second

    def noted(setup, choices):
        return measured.setdefault(setup.options.dim, measure(setup, choices))

    monkeypatch.setattr(pace, "tokens_per_second", noted)
    found = compare(**GRID)
    (trials, shares, at_once), (timed, whole, alone) = rounds
    assert (len(trials), at_once, {gpu for it in shares for gpu in it.gpus}) == (4, 4, {"0"})
    assert (len(timed), alone, [len(it.cores) for it in whole]) == (2, 1, [8])
    for variant, speed in zip(found.variants, measured.values(), strict=True):
        assert variant["tokens_per_second"] == pytest.approx(speed)
        assert variant["seconds"] == pytest.approx(2 * 4 * 16 / speed)
    ends = found.curves.groupby(["variant", "seed"])["seconds"].max()
    assert sorted(set(ends)) == pytest.approx(sorted(it["seconds"] for it in found.variants))
    rounds.clear()
    compare(**GRID)
    assert not rounds


def test_a_failed_timing_keeps_the_scores_and_says_so(compare, rounds, monkeypatch):
    monkeypatch.setattr(pace, "tokens_per_second", lambda *_: 1 / 0)
    found = compare(seeds=2, variants={"a": {}})
    assert not found.failures
    assert "have not been timed alone" in (found.folder / "report.html").read_text()


def test_trials_that_run_out_of_memory_go_on_with_fewer_neighbours(compare, rounds, monkeypatch):
    train = training.train

    def crowded(run, *args, **kwargs):
        if run.model.dim == 32 and rounds[-1][2] > 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return train(run, *args, **kwargs)

    monkeypatch.setattr(training, "train", crowded)
    assert not compare(**GRID).failures
    assert [(len(jobs), at_once) for jobs, _, at_once in rounds[:3]] == [(4, 4), (2, 2), (2, 1)]


def test_a_budget_of_seconds_is_never_shared(base, rounds, tmp_path):
    base["train"] |= {"steps": None, "seconds": 0.1}
    with pytest.raises(TzooError, match="need as many GPUs, as a budget of seconds"):
        tzoo.compare({"base": base, **GRID}, tmp_path / "out", jobs=2)
