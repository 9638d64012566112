"""A run with a raised budget ends, to the last bit, as one that had that budget from the start."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback

import tzoo
from tests.training.runs import assert_same_run, log, scores, tiny, train, train_until, weights
from tzoo.core.errors import TzooError
from tzoo.training import runner
from tzoo.training.budget import Progress
from tzoo.training.config import read_run
from tzoo.training.schedules import WarmupStableDecay

WSD = {"type": "wsd", "warmup": 2}
CONSTANT = {"type": "constant", "warmup": 2}


class Steps(Callback):
    count = 0

    def on_before_optimizer_step(self, *_):
        self.count += 1


def result(out):
    return json.loads((out / "result.json").read_text())


def kept(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*"))


@given(st.integers(100, 10**6), st.integers(0, 10**6), st.floats(0.01, 0.5), st.floats(0, 1))
def test_wsd_shares_its_trunk_with_every_longer_run(steps, more, cooldown, where):
    schedule, step = WarmupStableDecay(cooldown=cooldown), int(where * (steps - 1))
    plateau = min(1, (step + 1) / 50)
    done = max(0, step / steps - (1 - cooldown)) / cooldown
    assert schedule.factor(step, steps) == pytest.approx(plateau * (1 - done**0.5), abs=1e-6)
    if step < schedule.trunk(steps):
        assert schedule.factor(step, steps) == schedule.factor(step, steps + more) == plateau


@pytest.mark.parametrize(
    ("settings", "budget", "shorter", "longer", "fork"),
    [
        ({"schedule": CONSTANT, "ema": 0.9, "model__dropout": 0.2}, "steps", 7, 12, 7),
        ({"schedule": WSD, "optimizer": "muon", "task": "masked_lm"}, "epochs", 1.7, 2.5, None),
        ({"schedule": WSD, "lora": True, "accumulate": 2}, "tokens", 1100, 1700, None),
        ({"schedule": WSD | {"shape": "linear"}, "keep_best": True}, "steps", 10, 11, 8),
        ({"schedule": "constant"}, "steps", 4, 6, 4),
        ({"schedule": "wsd"}, "steps", 30, 41, 0),
    ],
    ids=["constant", "epochs", "tokens", "keep_best", "no warm-up yet", "too short to share"],
)
def test_a_raised_budget_gives_the_longer_run(
    settings, budget, shorter, longer, fork, data, tmp_path
):
    short, long = (tiny(data, **settings, eval_every=3, **{budget: n}) for n in (shorter, longer))
    out, steps = tmp_path / "raised", Steps()
    first = train(short, out)
    before = weights(out), log(out), result(out)
    raised, whole = train(long, out, steps), train(long, tmp_path / "whole")
    assert_same_run(out, whole.folder)
    assert scores(raised.metrics) == scores(whole.metrics)
    fork = result(out)["continued_from"] if fork is None else fork
    assert fork == 0 or fork >= 0.75 * first.metrics["train/steps"]
    assert steps.count == whole.metrics["train/steps"] - fork
    assert kept(out) == kept(whole.folder)
    (earlier,) = (out / "earlier").iterdir()
    torch.testing.assert_close(weights(earlier), before[0], rtol=0, atol=0)
    assert (log(earlier), result(earlier)) == before[1:]
    assert train(short, earlier).metrics == first.metrics


def test_the_last_validation_of_the_shorter_run_chooses_nothing(data, tmp_path, monkeypatch):
    # The loss is at its lowest on step 5, which only the shorter run validates.
    note, losses = Progress.note_validation, {3: 2.0, 5: 1.0, 6: 3.0, 8: 4.0}
    monkeypatch.setattr(
        Progress, "note_validation", lambda it, run, _: note(it, run, {"loss": losses[it.step]})
    )
    short, long = (
        tiny(data, schedule=CONSTANT, keep_best=True, monitor="loss", eval_every=3, steps=steps)
        for steps in (5, 8)
    )
    assert train(short, tmp_path / "raised").metrics["train/best_step"] == 5
    assert train(long, tmp_path / "raised").metrics["train/best_step"] == 3
    assert result(tmp_path / "raised")["continued_from"] == 5
    assert_same_run(tmp_path / "raised", train(long, tmp_path / "whole").folder)


def test_an_unfinished_run_takes_a_lower_budget_that_it_has_not_passed(data, tmp_path):
    long, short = (tiny(data, schedule=WSD, eval_every=5, steps=steps) for steps in (50, 10))
    train_until(6, long, tmp_path / "cut")
    with pytest.raises(TzooError, match="At step 6 it is already past it"):
        train(tiny(data, schedule=WSD, steps=5), tmp_path / "cut")
    train(short, tmp_path / "cut")
    assert not (tmp_path / "cut" / "earlier").exists()
    assert_same_run(tmp_path / "cut", train(short, tmp_path / "whole").folder)


@pytest.mark.parametrize(
    ("settings", "why", "fix"),
    [
        ({}, "Under the cosine schedule the rate of a step depends on the budget", None),
        (
            {"schedule": CONSTANT | {"warmup": 0.3}},
            "Add train.schedule.warmup=1.5 ",
            {"schedule": CONSTANT | {"warmup": 1.5}},
        ),
        ({"schedule": WSD, "keep_best": True}, "Add train.eval_every=1 ", {"eval_every": 1}),
    ],
)
def test_what_cannot_be_exact_is_refused_with_the_reason(settings, why, fix, data, tmp_path):
    out = train(tiny(data, **settings, steps=5), tmp_path / "run").folder
    files = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    with pytest.raises(TzooError, match=why) as refusal:
        train(tiny(data, **settings, steps=12), out)
    assert "train.steps: was 5, is now 12" in str(refusal.value)
    assert files == {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    if fix:
        mended = tiny(data, **settings | fix, steps=12)
        train(mended, out)
        assert result(out)["continued_from"] >= 4
        whole = train(mended, tmp_path / "whole").folder
        torch.testing.assert_close(weights(out), weights(whole), rtol=0, atol=0)


def test_four_budgets_share_one_trunk(data, tmp_path):
    budgets, steps = (5, 10, 20, 40), Steps()
    runs = {n: tiny(data, schedule=WSD, eval_every=20, steps=n) for n in budgets}
    other_seed = train(tiny(data, schedule=WSD, steps=12, seed=1), tmp_path / "other").folder
    trunks = [other_seed, tmp_path / "missing", *(tmp_path / str(n) for n in budgets)]
    for n, run in runs.items():
        runner.train(run, tmp_path / str(n), False, callbacks=[steps], trunks=trunks)
    assert steps.count <= 0.65 * sum(budgets)
    for n, run in runs.items():
        assert_same_run(tmp_path / str(n), train(run, tmp_path / f"alone-{n}").folder)


@pytest.mark.parametrize("settings", [{"ema": 0.9}, {"lora": True, "precision": "bf16-true"}])
def test_a_kept_checkpoint_is_the_model_of_a_run_that_ends_there(settings, data, tmp_path):
    out = tmp_path / "run"
    train_until(7, tiny(data, **settings, schedule=CONSTANT, keep_every=2, checkpoint_every=1), out)
    assert kept(out) == [2, 4, 6, 7]
    with pytest.raises(TzooError, match=r"name a checkpoint such as .*step-00000007"):
        tzoo.load(out)
    short = train(tiny(data, **settings, schedule=CONSTANT, steps=2), tmp_path / "short")
    checkpoint = out / "checkpoints" / "step-00000002"
    assert tzoo.evaluate(checkpoint) == tzoo.evaluate(short.folder)
    moved = shutil.copytree(checkpoint, tmp_path / "moved")
    loaded = tzoo.load(moved)
    torch.testing.assert_close(loaded.state_dict(), short.model.state_dict(), rtol=0, atol=0)
    assert loaded.tokenizer.fingerprint == short.model.tokenizer.fingerprint
    tuned = [
        train(
            read_run(tiny(data, steps=2).dump() | {"model": {"from": str(start)}}), tmp_path / name
        ).folder
        for name, start in {"a": moved, "b": short.folder}.items()
    ]
    assert_same_run(*tuned)
