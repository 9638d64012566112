"""Several labels an example, class weights and top-5, against scikit-learn and transformers."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_class_weight

import tzoo
from tzoo import TzooError
from tzoo.core.options import choose
from tzoo.tasks.classification import Classification
from tzoo.tasks.intervals import intervals
from tzoo.tasks.multi_label import MultiLabel
from tzoo.tasks.trivial import from_answers

NAMES = ["micro_f1", "macro_f1", "mean_average_precision", "accuracy", "hamming_loss", "loss"]


def records_of(task, logits, targets, monkeypatch):
    monkeypatch.setattr(type(task), "outputs", lambda *_: torch.tensor(logits))
    model = SimpleNamespace(labels=[f"l{index}" for index in range(logits.shape[1])])
    return task.records(model, {"targets": torch.tensor(targets)}, None, None, True)


def by_scikit_learn(wanted, logits, threshold=0.5):
    shares = 1 / (1 + np.exp(-logits))
    given = shares > threshold
    return {
        "micro_f1": sk.f1_score(wanted, given, average="micro", zero_division=0),
        "macro_f1": sk.f1_score(wanted, given, average="macro", zero_division=0),
        "mean_average_precision": sk.average_precision_score(wanted, shares),
        "accuracy": sk.accuracy_score(wanted, given),
        "hamming_loss": sk.hamming_loss(wanted, given),
        "loss": sk.log_loss(wanted.ravel(), shares.ravel(), labels=[0, 1]),
    }


@pytest.mark.filterwarnings("ignore:No positive class")
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([0, 0.05, 0.5]), st.sampled_from([0.3, 0.5, 0.999]))
def test_the_metrics_of_label_sets_are_scikit_learns(seed, rate, threshold):
    draw = np.random.default_rng(seed)
    wanted = (draw.random((12, 4)) < rate).astype(float)
    logits = (2 * wanted - 1 + draw.normal(size=wanted.shape)).round()  # with ties
    task = MultiLabel(threshold=threshold, metrics=NAMES)
    with pytest.MonkeyPatch.context() as patch:
        found = task.summarize(records_of(task, logits, wanted, patch))
    assert found == pytest.approx(by_scikit_learn(wanted, logits, threshold))


def test_their_intervals_are_as_wide_as_a_bootstraps(monkeypatch):
    draw, task = np.random.default_rng(0), MultiLabel(metrics=NAMES)
    wanted = (draw.random((300, 3)) < 0.3).astype(float)
    records = records_of(task, 2 * wanted - 1 + draw.normal(size=wanted.shape), wanted, monkeypatch)
    samples = [
        task.summarize([records[i] for i in draw.integers(300, size=300)]) for _ in range(60)
    ]
    found = intervals(task.metrics, records)
    for name in NAMES:
        spread = np.std([sample[name] for sample in samples])
        assert found[name][1] - found[name][0] == pytest.approx(2 * 1.96 * spread, rel=0.3)


def test_the_trivial_baseline_is_the_best_constant_answer(monkeypatch):
    task = MultiLabel(metrics=NAMES)
    wanted = (np.random.default_rng(0).random((40, 3)) < [0.6, 0.4, 0.1]).astype(float)
    guesses = from_answers(records_of(task, np.zeros((40, 3)), wanted, monkeypatch))
    found = {name: it for guess in guesses for name, it in task.summarize(guess.records).items()}
    constants = [by_scikit_learn(wanted, np.tile(it, (40, 1)) - 0.5) for it in np.ndindex(2, 2, 2)]
    for name, best in {"micro_f1": max, "accuracy": max, "hamming_loss": min}.items():
        assert found[name] == pytest.approx(best(each[name] for each in constants))
    prior = by_scikit_learn(wanted, np.tile(-np.log(1 / wanted.mean(0) - 1), (40, 1)))
    for name in ("loss", "mean_average_precision"):
        assert found[name] == pytest.approx(prior[name])


def test_top_5_is_scikit_learns_and_ties_do_not_flatter_it(monkeypatch):
    draw, task = np.random.default_rng(0), Classification(metrics="top5_accuracy")
    logits, targets = draw.normal(size=(40, 8)), np.arange(40) % 8
    found = task.summarize(records_of(task, logits, targets, monkeypatch))
    assert found == {"top5_accuracy": sk.top_k_accuracy_score(targets, logits, k=5)}
    assert task.summarize(records_of(task, 0 * logits, targets, monkeypatch)) == {
        "top5_accuracy": 5 / 8
    }


@pytest.mark.parametrize("name", ["classification", "token_classification"])
def test_class_weights_are_scikit_learns_and_leave_the_scores_alone(case, name):
    plain, balanced = case(name), case(name, {"task.class_weights": "balanced"})
    batch = plain.batch(range(len(plain.data.splits["train"])), "train")
    logits, targets = (
        plain.task.outputs(plain.model, batch).flatten(0, -2),
        batch["targets"].flatten(),
    )
    weights = compute_class_weight(
        "balanced", classes=np.arange(2), y=targets[targets >= 0].numpy()
    )
    named = case(name, {"task.class_weights": {plain.data.labels[1]: 3}})
    for it, own in ((balanced, weights), (named, [1, 3])):
        expected = F.cross_entropy(logits, targets, torch.tensor(own).float(), reduction="sum")
        torch.testing.assert_close(it.task.loss(it.model, batch, None), expected)
    assert balanced.records(plain.rows) == plain.records(plain.rows)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task.class_weights": {"yess": 2}}, "no label 'yess'. Did you mean 'yes'"),
        ({"task.class_weights": {"yes": 0, "no": 0}}, "every weight is 0"),
        ({"task.class_weights": "auto"}, "'balanced'"),
        ({"task.metrics": "top5_accuracy"}, "with 2 classes"),
        ({"task.metrics": "micro_f1"}, "does not apply"),
        ({"task": {"type": "multi_label", "metrics": "perplexity"}}, "does not apply"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_training(case, changes, message):
    with pytest.raises(TzooError, match=message):
        case("classification", changes)


def test_a_weight_may_name_a_label_with_a_dot_or_a_number():
    weights = {"sci.med": 2, 1: 3}
    assert choose("task", {"type": "multi_label", "class_weights": weights}).class_weights == {
        "sci.med": 2,
        "1": 3,
    }


def test_balanced_labels_weigh_their_presence_as_much_as_their_absence(case):
    it = case("multi_label", {"task.class_weights": "balanced"})
    batch = it.batch(range(len(it.data.splits["train"])), "train")
    targets = batch["targets"]
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - targets).sum(0) / targets.sum(0))
    expected = loss(it.task.outputs(it.model, batch), targets)
    torch.testing.assert_close(it.task.loss(it.model, batch, None) / it.task.count(batch), expected)


def test_a_new_head_starts_at_each_labels_frequency(case):
    it = case("multi_label")
    shares = it.batch(range(len(it.data.splits["train"])), "train")["targets"].mean(0)
    torch.testing.assert_close(it.model.head.output.bias.sigmoid(), shares)


def test_a_multi_label_checkpoint_behaves_as_in_transformers_in_and_out(tmp_path):
    import transformers

    from tests.hub.checkpoints import with_tokenizer

    kind = {"problem_type": "multi_label_classification"}
    source = with_tokenizer("BertForSequenceClassification", tmp_path / "in", **kind)
    texts, labels = ["the cat sat", "a dog ran in paris"], [["no", "maybe"], []]
    ours = tzoo.predict(f"hf:{source}", texts)
    tzoo.save(tzoo.load(f"hf:{source}"), tmp_path / "saved")
    for folder in (source, str(tzoo.export(tzoo.load(tmp_path / "saved"), tmp_path / "out"))):
        pipeline = transformers.pipeline("text-classification", folder, top_k=None)
        for own, theirs in zip(ours, pipeline(texts), strict=True):
            shares = {it["label"]: it["score"] for it in theirs}
            assert own["probabilities"] == pytest.approx(shares, abs=1e-5)
            assert own["labels"] == [name for name, share in shares.items() if share > 0.5]
    rows = [json.dumps({"text": t, "label": own}) for t, own in zip(texts, labels, strict=True)]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    scores = tzoo.evaluate(f"hf:{source}", {"data.test": tmp_path / "a.jsonl"})
    inputs = pipeline.tokenizer(texts, padding=True, return_tensors="pt")
    expected = pipeline.model(**inputs, labels=torch.tensor([[1.0, 0, 1], [0, 0, 0]])).loss
    assert scores["test/loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.slow
def test_the_shortest_run_learns_and_predicts_by_its_threshold(tmp_path):
    draw, words = random.Random(0), ["cat", "dog", "eel", *(f"w{n}" for n in range(20))]
    texts = [draw.sample(words, 5) for _ in range(600)]
    rows = [f"{' '.join(it)},{';'.join(w for w in it if w in words[:3])}" for it in texts]
    (tmp_path / "a.csv").write_text("\n".join(["text,labels", *rows]))
    run = {"model": {"type": "encoder", "dim": 32, "depth": 1, "heads": 2}, "task": "multi_label"}
    run |= {"data": {"type": "table", "train": tmp_path / "a.csv"}, "train": {"steps": 300}}
    result = tzoo.train(run, tmp_path / "run", progress=False)
    assert result.metrics["val/micro_f1"] > 0.95
    found = tzoo.predict(tmp_path / "run", ["w1 eel w2 cat w5", "w3 w4 w6 w7 w8"])
    assert [sorted(it["labels"]) for it in found] == [["cat", "eel"], []]
    result.model.task["threshold"] = 1e-9
    assert len(tzoo.predict(result.model, "w3 w4", top_k=1)[0]["labels"]) == 3
