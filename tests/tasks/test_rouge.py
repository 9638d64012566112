"""ROUGE and SQuAD's metrics against their reference packages, and several references."""

import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics.functional.text import squad

from tzoo.core.options import choose
from tzoo.tasks.intervals import intervals

ROUGES = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL", "rouge_lsum": "rougeLsum"}
PIECES = ["a ", "The ", "cat ", "cats ", "running ", "runs", "\n", "it's ", "3.5", "für ", "-", "½"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)
QUICK = settings(max_examples=60, derandomize=True, deadline=None)


def score(metric, hypothesis, *references):
    record = {"hypothesis": hypothesis, "reference": references[0], "references": [*references]}
    return choose("metric", metric).compute([record])


@QUICK
@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=3), st.booleans())
def test_rouge_equals_rouge_score(hypothesis, references, stem):
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer([*ROUGES.values()], stem)
    expected = scorer.score_multi(references, hypothesis)
    for ours, theirs in ROUGES.items():
        found = score({"type": ours, "stem": stem}, hypothesis, *references)
        assert found == pytest.approx(expected[theirs].fmeasure, abs=1e-12)


@QUICK
@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=3))
def test_squad_metrics_equal_those_of_torchmetrics(hypothesis, references):
    gold = {"answers": {"text": references}, "id": "1"}
    for name, expected in squad({"prediction_text": hypothesis, "id": "1"}, gold).items():
        assert 100 * score(f"squad_{name}", hypothesis, *references) == pytest.approx(
            expected.item(), 1e-5
        )


@pytest.mark.parametrize("metric", ["rouge_1", "rouge_l", "rouge_lsum", "squad_f1"])
@pytest.mark.parametrize(
    ("hypothesis", "reference"),
    [("Кошка спит", "кошка ест"), ("猫睡", "猫吃"), ("बिल्ली सोती", "बिल्ली खाती"), ("กิน", "กิจ")],
)
def test_other_scripts_are_scored(metric, hypothesis, reference):
    assert score(metric, hypothesis, reference) == 0.5


def test_options_change_the_words_and_the_sentences():
    assert score("rouge_1", "für", "fär") == 1  # as in rouge-score, both are "f r"
    assert score({"type": "rouge_1", "tokenize": "unicode"}, "für", "fär") == 0
    assert score({"type": "rouge_1", "tokenize": "ascii"}, "猫", "猫") == 0
    swapped = "Dogs bark. Cats purr.", "Cats purr.\nDogs bark a lot."
    assert score({"type": "rouge_lsum", "split_sentences": True}, *swapped[::-1]) == 0.8
    assert score("rouge_lsum", swapped[0], swapped[1].replace("\n", " ")) == 0.4


def test_a_source_counts_once_against_all_of_its_references():
    written = ["the cat sat on the mat", "a dog ran far away from home"]
    golds = [
        ["the cat sat on a mat", "a cat is on the mat", "cats sit"],
        ["a dog ran far from home"],
    ]
    records = [
        {
            "hypothesis": text,
            "reference": one,
            "references": own,
            "weight": 1 / len(own),
            "group": n,
        }
        for n, (text, own) in enumerate(zip(written, golds, strict=True))
        for one in own
    ]
    streams = [[golds[0][0], golds[1][0]], [golds[0][1], None], [golds[0][2], None]]
    for name, corpus in (("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)):
        assert choose("metric", name).compute(records) == corpus(written, streams).score
    rouge = choose("metric", "rouge_l")
    each = [score("rouge_l", text, *own) for text, own in zip(written, golds, strict=True)]
    assert rouge.compute(records) == pytest.approx(sum(each) / 2)
    once = [records[0] | {"weight": 1}, records[-1]]
    assert intervals([rouge], records)["rouge_l"] == pytest.approx(
        intervals([rouge], once)["rouge_l"]
    )
