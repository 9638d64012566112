"""A run that only scores a trained model never takes its training rows for held-out ones."""

import pytest

import tzoo
from tests.training.runs import tiny, train


def test_a_run_without_steps_refuses_a_fraction_that_its_model_has_learnt(data, tmp_path):
    run = tiny(data, "classification", data__val=0.2, data__test=None, steps=1)
    trained = train(run, tmp_path / "trained")
    scoring = run.dump() | {"model": {"from": str(trained.folder)}, "train": {"steps": 0}}

    same = tzoo.train(scoring, tmp_path / "same", progress=False)
    assert same.metrics["val/loss"] == pytest.approx(trained.metrics["val/loss"])

    redrawn = {"data.val": 0.5}
    with pytest.raises(tzoo.TzooError, match="not the one that its run held out"):
        tzoo.train(scoring, tmp_path / "redrawn", redrawn, progress=False)
    assert not (tmp_path / "redrawn").exists()
    with pytest.raises(tzoo.TzooError, match="not the one that its run held out"):
        tzoo.train(scoring, tmp_path / "later", redrawn | {"model.from": str(same.folder)})

    further = tzoo.train(scoring, tmp_path / "further", redrawn | {"train.steps": 1}, False)
    assert further.metrics["train/steps"] == 1
