"""A model knows what it was trained on, and none of that is ever drawn as held out."""

import json
import os
import stat

import pytest

import tzoo
from tests.training.runs import scores, tiny, train
from tzoo.models import storage
from tzoo.training.config import read_run
from tzoo.training.setup import prepare

ROWS = [(f"text number {n}", "ab"[n % 2]) for n in range(60)]


def save(file, rows):
    file.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    return str(file)


def run_on(file, model=None, task="classification", **data):
    model = {"from": str(model)} if model else {"type": "encoder", "dim": 8, "depth": 1, "heads": 1}
    data = {"type": "table", "train": file, "val": 0.2, **data}
    return read_run({"model": model, "task": task, "data": data, "train": {"steps": 1}})


def texts(run, split):
    data = prepare(run).data
    found = data.splits[split].inputs
    return {data.tokenizer.decode(found[row]).lower() for row in range(len(found.lengths))}


def saved(run, folder):
    return storage.save(prepare(run).build_model(), folder)


def test_a_run_without_steps_refuses_a_fraction_that_its_model_has_learnt(data, tmp_path):
    run = tiny(data, "classification", data__val=0.2, data__test=None, steps=1)
    trained = train(run, tmp_path / "trained")
    assert tzoo.evaluate(trained.folder) == pytest.approx(scores(trained.metrics))
    scoring = run.dump() | {"model": {"from": str(trained.folder)}, "train": {"steps": 0}}

    same = tzoo.train(scoring, tmp_path / "same", progress=False)
    assert same.metrics["val/loss"] == pytest.approx(trained.metrics["val/loss"])

    for change in ({}, {"model.from": str(same.folder)}, {"train.steps": 1}):
        with pytest.raises(tzoo.TzooError, match="trained on 33 of these rows, so only 8"):
            tzoo.train(scoring, tmp_path / "redrawn", change | {"data.val": 0.5}, progress=False)
    assert not (tmp_path / "redrawn").exists()


def test_every_earlier_run_counts_however_the_file_has_changed(tmp_path):
    first = run_on(save(tmp_path / "a.csv", ROWS))
    one = saved(first, tmp_path / "one")
    other = [(f"other text {n}", label) for n, (_, label) in enumerate(ROWS)]
    two = saved(run_on(save(tmp_path / "b.csv", other), one), tmp_path / "two")
    edited = [("a new row", "a"), *((text.upper(), label) for text, label in ROWS[::-1])]
    assert texts(run_on(save(tmp_path / "c.csv", edited), two), "val") == texts(first, "val")


def test_a_student_is_kept_from_what_its_teacher_learnt(tmp_path):
    first = run_on(save(tmp_path / "a.csv", ROWS))
    teacher = saved(first, tmp_path / "teacher")
    task = {"type": "distillation", "task": "classification", "teacher": str(teacher)}
    reordered = save(tmp_path / "b.csv", ROWS[::-1])
    assert texts(run_on(reordered, task=task), "val") == texts(first, "val")

    other = save(tmp_path / "c.csv", [(f"other {text}", label) for text, label in ROWS])
    student = saved(run_on(other, task=task), tmp_path / "student")
    assert texts(run_on(reordered, student), "val") == texts(first, "val")


def test_a_further_run_on_the_same_data_counts_the_earlier_ones(tmp_path):
    file = save(tmp_path / "a.csv", ROWS)
    one = saved(run_on(file), tmp_path / "one")
    two = saved(run_on(file, one), tmp_path / "two")
    assert [prepare(run_on(file, start)).data.repeats for start in (None, one, two)] == [0, 1, 2]


def test_a_model_without_hashes_refuses_any_other_draw_of_its_file(tmp_path):
    from tzoo.training.provenance import training_data

    setup = prepare(run_on(file := save(tmp_path / "a.csv", ROWS)))
    model = setup.build_model()
    model.history, model.trained_on = (
        type(model.history)(),
        training_data(setup.run.data, setup.data),
    )
    folder = storage.save(model, tmp_path / "old")
    assert texts(run_on(file, folder), "val") == texts(run_on(file), "val")
    save(tmp_path / "a.csv", [("a new row", "a"), *ROWS])
    with pytest.raises(tzoo.TzooError, match="not the one that its run held out"):
        prepare(run_on(file, folder))


def test_a_saved_model_follows_the_umask_and_needs_its_hashes(tmp_path):
    before = os.umask(0o027)
    try:
        folder = saved(run_on(save(tmp_path / "a.csv", ROWS)), tmp_path / "model")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o640}
    assert json.loads((folder / "config.json").read_text())["layouts"][0]["columns"] == ["text"]
    (folder / storage.HISTORY).write_bytes(b"damaged")
    with pytest.raises(tzoo.TzooError, match=r"history\.hashes: unreadable"):
        tzoo.load(folder)


def test_format_1_draws_anew_to_evaluate_and_flags_its_overlap_in_training(tmp_path):
    first = run_on(save(tmp_path / "a.csv", ROWS))
    later = run_on(save(tmp_path / "b.csv", [("new", "a"), *ROWS]), saved(first, tmp_path / "one"))
    assert texts(read_run(later, {"format": 1, "train.steps": 0}), "val") == texts(first, "val")
    [notice] = prepare(read_run(later, {"format": 1})).data.notices
    assert notice.kind == "overlap" and "earlier run" in notice.text
