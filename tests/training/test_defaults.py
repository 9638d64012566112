"""Defaults follow the model and the data, and what cannot work is refused before the first step."""

import json

import pytest
import torch

import tzoo
from tests.training.runs import log, tiny, train
from tzoo.core.options import choose
from tzoo.decoding.texts import complete
from tzoo.models.transfer import skeleton
from tzoo.training.config import read_run
from tzoo.training.learning_rate import fine_tuning_rate
from tzoo.training.setup import prepare

WIDE = {"type": "encoder", "dim": 192, "depth": 4, "heads": 2}


def reviews(model, good="good", bad="bad", words=("lovely", "awful"), **settings):
    rows = [
        (f"{w} film {n}", y) for n in range(30) for w, y in zip(words, (good, bad), strict=True)
    ]
    data = {"type": "table", "train": rows[:48], "val": rows[48:]}
    settings = {"batch_size": 8, "precision": "32-true", **settings}
    return read_run({"model": model, "task": "classification", "data": data, "train": settings})


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return str(train(reviews(WIDE, steps=1), tmp_path_factory.mktemp("wide")).folder)


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 3.1e-4),
        ({"freeze": 2}, 3.1e-4),
        ({"freeze": 4}, 1e-3),
        ({"lora": True}, 1e-3),
        ({"optimizer": {"lr": 0.5}}, 0.5),
    ],
)
def test_the_rate_follows_what_is_trained(wide, settings, rate):
    assert prepare(reviews({"from": wide}, **settings)).run.train.optimizer.lr == rate
    assert prepare(reviews(WIDE)).run.train.optimizer.lr == 1e-3


@pytest.mark.parametrize(
    ("model", "optimizer", "rate"),
    [({}, "adamw", 5e-4), ({"norm_position": "post"}, "adamw", 1.6e-4), ({}, "muon", 0.02)],
)
def test_a_wide_new_model_gets_a_lower_rate(model, optimizer, rate):
    run = reviews(WIDE | {"dim": 640} | model, optimizer=optimizer)
    assert prepare(run).run.train.optimizer.lr == pytest.approx(rate, rel=0.05)


def test_the_chosen_rate_is_used_and_recorded(wide, tmp_path):
    train(reviews({"from": wide}, steps=2, schedule={"type": "constant", "warmup": 0}), tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["choices"]["lr"] == 3.1e-4
    assert [row["lr"] for row in log(tmp_path)] == [3.1e-4] * 2


def test_a_student_that_starts_as_its_teacher_is_fine_tuned(wide):
    run = reviews(WIDE | {"depth": 1}).dump()
    rates = {}
    for recipe in ("distilbert", "soft_targets"):
        task = {"type": "distillation", "task": "classification", "teacher": wide, "recipe": recipe}
        rates[recipe] = prepare(read_run(run | {"task": task})).run.train.optimizer.lr
    assert rates == {"distilbert": 6.3e-4, "soft_targets": 1e-3}


def test_many_new_classes_raise_the_rate_of_a_short_run_only():
    bert = skeleton(choose("model", {"type": "bert_base", "vocab_size": 100}))
    usual = fine_tuning_rate(bert, "bert", 2, 90)
    assert 2e-5 <= usual <= 5e-5  # the range that Devlin et al. (2019) recommend
    assert fine_tuning_rate(bert, "bert", 32, 90) == pytest.approx(4 * usual, rel=0.05)
    assert fine_tuning_rate(bert, "bert", 32, 5000) == usual


def test_other_labels_get_a_new_output_layer(tmp_path):
    model = {"type": "encoder", "dim": 32, "depth": 1, "heads": 2}
    first = train(
        reviews(model, "positive", "negative", steps=60, optimizer={"lr": 0.01}), tmp_path / "a"
    )
    start = {"from": str(first.folder)}
    kept = prepare(reviews(start, "positive", "negative")).build_model()
    assert not kept.changes and torch.equal(kept.head.output.weight, first.model.head.output.weight)
    run = reviews(start, "good", "poor", steps=5, optimizer={"lr": 1e-5})
    assert set(prepare(run).build_model().changes) == {"head.output.weight", "head.output.bias"}
    assert train(run, tmp_path / "b").metrics["val/accuracy"] == 1


@pytest.mark.parametrize("size", ["vocab_size", "num_classes"])
def test_a_size_that_the_data_would_replace_is_refused(size):
    with pytest.raises(tzoo.TzooError, match=f"model.{size}: is 5000, but the data needs"):
        prepare(reviews(WIDE | {size: 5000}))
    stored = prepare(reviews({"type": "bert_base", "depth": 1, "num_classes": 2})).run.dump()
    assert prepare(read_run(stored, {"data.tokenizer": "byte"})).options.vocab_size == 261


def test_a_warm_up_longer_than_the_run_is_refused(data, tmp_path):
    with pytest.raises(tzoo.TzooError, match="warmup"):
        train(tiny(data, steps=10, schedule__warmup=4000), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_override_that_shortens_the_run_shortens_the_warm_up(data):
    run = tiny(data, steps=1000, schedule__warmup=100)
    assert prepare(read_run(run, {"train.steps": 20})).run.train.schedule.warmup == 0.1
    assert prepare(read_run(run, {"train.steps": 200})).run.train.schedule.warmup == 100
    with pytest.raises(tzoo.TzooError, match="warmup"):
        prepare(read_run(run, {"train.steps": 20, "train.schedule.warmup": 100}))


LONG = [
    ("fox", "the quick brown fox jumps over a lazy dog"),
    ("box", "pack my box with five dozen big liquor jugs"),
]


def translation(model, **settings):
    task = {"type": "seq2seq", "metrics": ["exact_match", "bleu"]}
    data = {"type": "table", "train": LONG * 2, "val": LONG}
    data |= {} if "from" in model else {"tokenizer": "char"}
    settings = {"batch_size": 2, "precision": "32-true", **settings}
    return read_run({"model": model, "task": task, "data": data, "train": settings})


@pytest.fixture(scope="module")
def perfect(tmp_path_factory):
    model = {"type": "seq2seq", "dim": 48, "depth": 1, "heads": 2, "dropout": 0}
    run = translation(model, steps=250, optimizer={"lr": 0.008}, eval_every=1000)
    return train(run, tmp_path_factory.mktemp("perfect"))


def test_targets_far_longer_than_their_sources_are_written_whole(perfect):
    assert perfect.metrics["val/bleu"] == pytest.approx(100)
    assert complete(perfect.model, ["fox"]) == [LONG[0][1]]
    assert "cut" not in [notice.kind for notice in perfect.notices]


def test_texts_that_a_limit_cuts_are_counted(perfect):
    found = tzoo.evaluate(perfect.folder, {"task.generation.max_new_tokens": 42})
    assert found["val/exact_match"] == 0.5
    assert any("ended 1 of 2 generated texts" in notice.text for notice in found.notices)


def with_generation(perfect, folder, **settings):
    model = tzoo.load(perfect.folder)
    model.generation = settings
    tzoo.save(model, folder)
    return {"from": str(folder)}


def test_scores_use_the_models_own_generation_settings(perfect, tmp_path):
    start = with_generation(perfect, tmp_path, no_repeat_ngram_size=1)
    run = translation(start, steps=0)
    assert train(run, tmp_path.with_name("own")).metrics["val/exact_match"] == 0
    given = read_run(run, {"task.generation.no_repeat_ngram_size": 0})
    assert train(given, tmp_path.with_name("given")).metrics["val/exact_match"] == 1


def test_a_checkpoints_short_limit_gives_way_to_longer_targets(perfect, tmp_path):
    start = with_generation(perfect, tmp_path / "start", max_length=20)
    result = train(translation(start, steps=1, optimizer={"lr": 1e-8}), tmp_path / "run")
    assert result.metrics["val/exact_match"] == 1


def test_generation_that_cannot_work_is_refused_before_the_first_step(perfect, tmp_path):
    start = with_generation(perfect, tmp_path / "start", watermarking_config={"bias": 2})
    with pytest.raises(tzoo.TzooError, match="watermarking_config"):
        train(translation(start, steps=5), tmp_path / "run")
    assert not (tmp_path / "run").exists()
