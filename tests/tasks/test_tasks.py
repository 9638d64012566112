"""What must hold for every task."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score

from tzoo import TzooError
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.data.base import IGNORED

# Distillation wraps these, and a contrastive loss is no sum over separate rows.
PLAIN = [name for name in registry.entries("task") if name not in ("distillation", "contrastive")]
CASES = [*PLAIN, "packed", "pairs", "causal_classification", "images"]
CASES += ["seq2seq_pairs"]
SHORT = {name: {"task.generation.max_new_tokens": 6} for name in ("seq2seq", "summarization")}


def plain_outputs(it, batch):
    inputs = {key: value for key, value in batch.items() if key != "targets"}
    if it.model.options.entry().name == "seq2seq":
        start = torch.full((len(batch["targets"]), 1), it.data.tokenizer.start_id)
        earlier = batch["targets"].view(len(start), -1)[:, :-1].clamp(min=0)
        inputs["decoder_input_ids"] = torch.cat([start, earlier], 1)
        inputs.pop("token_type_ids", None)
    return it.model(**inputs)


# These tasks' own files hold their losses against a reference.
APART = ("masked_image", "question_answering", "summarization")


@pytest.mark.parametrize("name", [name for name in CASES if name not in APART])
def test_the_reported_loss_is_the_plain_formula(case, name):
    it = case(name)
    batch = it.batch(it.rows)
    outputs, targets = plain_outputs(it, batch), batch["targets"]
    metrics = it.task.summarize(it.records(it.rows, final=False))
    if name == "regression":
        expected = F.mse_loss(outputs[:, 0], targets)
        assert metrics["rmse"] == pytest.approx(expected.sqrt().item())
    elif name == "multi_label":
        expected = F.binary_cross_entropy_with_logits(outputs, targets)
    else:
        expected = F.cross_entropy(outputs.flatten(0, -2), targets.flatten())
        hits = (outputs.argmax(-1) == targets)[targets != IGNORED]
        assert metrics["accuracy"] == pytest.approx(hits.double().mean().item())
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    if name != "seq2seq":  # which smooths its labels by default
        mean = it.task.loss(it.model, batch, None) / it.task.count(batch)
        if name == "regression":  # which learns in deviations of its training targets
            expected = expected / it.data.splits["train"].labels.var()
        assert mean.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_rows_scored_alone_give_the_figures_of_one_batch(case, name):
    it = case(name, SHORT.get(name))
    with torch.no_grad():
        together = it.records(it.rows)
        alone = [record for row in it.rows for record in it.records([row])]
    assert set(together[0]) == set(it.task.keeps)
    assert list(it.task.summarize(together)) == [m.entry().name for m in it.task.metrics]
    assert it.task.summarize(alone) == pytest.approx(it.task.summarize(together), rel=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_split_training_batch_adds_up_to_the_whole(case, name):
    it = case(name)
    whole, *parts = (it.batch(rows, "train", 3) for rows in ([0, 1, 2, 3], [0], [1, 2, 3]))
    assert sum(map(it.task.count, parts)) == it.task.count(whole)
    loss = it.task.loss(it.model, whole, None)
    torch.testing.assert_close(sum(it.task.loss(it.model, part, None) for part in parts), loss)
    loss.backward()
    assert all(parameter.grad is not None for parameter in it.model.parameters())


@pytest.mark.parametrize("name", ["seq2seq", "classification", "token_classification"])
def test_labels_are_smoothed_in_training_only(case, name):
    it, plain = (case(name, {"task.label_smoothing": share}) for share in (0.2, 0))
    batch = it.batch(it.rows)
    logits, targets = plain_outputs(it, batch).flatten(0, -2), batch["targets"].flatten()
    expected = F.cross_entropy(logits, targets, label_smoothing=0.2, reduction="sum")
    torch.testing.assert_close(it.task.loss(it.model, batch, None), expected)
    assert it.records(it.rows, final=False) == plain.records(it.rows, final=False)


@pytest.mark.parametrize("name", ["seq2seq", "span_corruption"])
def test_a_prefix_pattern_does_not_show_the_decoder_its_targets(case, name):
    prefix, causal = (case(name, {"model.attention": pattern}) for pattern in ("prefix", "dense"))
    losses = [it.task.loss(it.model, it.batch(it.rows), None) for it in (prefix, causal)]
    torch.testing.assert_close(*losses)


def test_macro_f1_counts_each_word_once(case):
    it = case("token_classification")
    batch = it.batch(it.rows)
    words = batch["targets"] != IGNORED
    predicted = plain_outputs(it, batch).argmax(-1)[words]
    expected = f1_score(batch["targets"][words], predicted, average="macro")
    assert it.task.summarize(it.records(it.rows))["macro_f1"] == pytest.approx(expected)


def test_regression_counts_a_target_of_minus_100(case):
    it = case("regression")
    batch = it.batch(range(48), "train")
    assert (batch["targets"] == IGNORED).any()
    assert it.task.count(batch) == 48


def test_sentence_pairs_get_token_types(case):
    it = case("pairs")
    assert it.model.options.token_types == 2
    assert it.batch([0])["token_type_ids"].unique().tolist() == [0, 1]


def test_a_head_keeps_the_options_that_were_given(case):
    it = case("classification", {"model.head": {"type": "classifier", "pooling": "mean"}})
    assert (it.model.options.head.pooling, it.model.options.num_classes) == ("mean", 2)


def test_images_take_the_size_that_the_model_asks_for(case):
    it = case("images", {"model.image_size": 16, "model.channels": 3})
    assert it.batch([0])["pixel_values"].shape == (1, 3, 16, 16)


def test_texts_are_generated_only_for_final_records_that_need_them(case):
    it = case("seq2seq", SHORT["seq2seq"])
    assert list(it.task.summarize(it.records([0], final=False))) == ["loss", "accuracy"]
    final = it.records(it.rows)
    assert max(len(record["hypothesis"].replace("[UNK]", "?")) for record in final) in range(1, 7)
    assert [record["reference"] for record in final] == it.data.splits["val"].references(it.rows)
    assert "tok:13a" in it.task.signatures(final)["bleu"]
    assert "hypothesis" not in case("seq2seq", {"task.metrics": "loss"}).records([0])[0]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"type": "causal_lm", "metrics": "bleu"}, "'bleu' does not apply to causal_lm"),
        ({"type": "masked_lm", "metrics": "bits_per_byte"}, "does not apply"),
        ({"type": "regression", "metrics": "perplexity"}, "does not apply"),
        ({"type": "seq2seq", "metrics": ["bleu", "bleu"]}, "listed twice"),
        (
            {"type": "seq2seq", "generation": {"num_return_sequences": 2, "num_beams": 2}},
            "one text",
        ),
        ({"type": "seq2seq", "generation": {"temperature": 0.7}}, "greedy or beam"),
        ({"type": "masked_lm", "masked": 1}, "add up to more than 1"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(task, message):
    with pytest.raises(TzooError, match=message):
        choose("task", task)
