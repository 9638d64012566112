import math
import random

import numpy as np
import pytest
import sacrebleu
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sklearn

from tzoo import TzooError
from tzoo.core import registry
from tzoo.core.options import choose


def compute(metric, records):
    return choose("metric", metric).compute(records)


def texts(hypotheses, references):
    return [{"hypothesis": h, "reference": r} for h, r in zip(hypotheses, references, strict=True)]


label_pairs = st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abcde")), min_size=1)
numbers = st.integers(-1000, 1000).map(lambda n: n / 7)


@given(st.lists(label_pairs, min_size=1, max_size=4))
def test_accuracy_and_macro_f1_equal_sklearns(rows):
    records = [
        {
            "labels": [a for a, _ in row],
            "predictions": [b for _, b in row],
            "correct": sum(a == b for a, b in row),
            "count": len(row),
        }
        for row in rows
    ]
    true, predicted = zip(*(pair for row in rows for pair in row), strict=True)
    assert compute("accuracy", records) == pytest.approx(sklearn.accuracy_score(true, predicted))
    expected = sklearn.f1_score(true, predicted, average="macro")
    assert compute("macro_f1", records) == pytest.approx(expected)


@given(st.lists(st.tuples(numbers, numbers), min_size=2))
def test_rmse_and_pearson_equal_sklearns_and_scipys(pairs):
    values, estimates = zip(*pairs, strict=True)
    assume(np.ptp(values) and np.ptp(estimates))
    records = [{"value": v, "estimate": e} for v, e in pairs]
    expected = sklearn.root_mean_squared_error(values, estimates)
    assert compute("rmse", records) == pytest.approx(expected)
    assert compute("pearson", records) == pytest.approx(
        stats.pearsonr(values, estimates)[0], abs=1e-9
    )


def test_a_constant_prediction_has_no_correlation():
    assert compute("pearson", [{"value": v, "estimate": 2.0} for v in (1.0, 2.0, 4.0)]) == 0


def test_losses_are_averaged_over_tokens_and_not_over_rows():
    records = [{"loss": 2.0, "count": 1, "bytes": 3}, {"loss": 4.0, "count": 3, "bytes": 9}]
    assert compute("loss", records) == 1.5
    assert compute("perplexity", records) == pytest.approx(math.exp(1.5))
    assert compute("bits_per_byte", records) == pytest.approx(0.5 * math.log2(math.e))


def test_a_split_with_nothing_to_score_is_an_error():
    with pytest.raises(TzooError, match="nothing to score"):
        compute("loss", [{"loss": 0.0, "count": 0}])


@pytest.mark.parametrize(
    ("true", "predicted", "expected"),
    [
        ("B-PER I-PER O B-LOC", "B-PER I-PER O B-LOC", 1),
        ("B-PER I-PER O B-LOC", "B-PER O O B-LOC", 0.5),  # half an entity earns nothing
        ("B-PER B-PER", "B-PER I-PER", 0),
        ("B-PER I-PER O", "I-PER I-PER O", 1),
        ("B-PER I-LOC", "B-PER B-LOC", 1),
        ("S-PER B-LOC E-LOC", "S-PER S-LOC S-LOC", 0.4),
        ("U-PER B-LOC L-LOC", "U-PER U-LOC U-LOC", 0.4),  # BILOU
        ("U-PER U-PER B-X I-X L-X", "S-PER S-PER B-X I-X E-X", 1),
        ("I-PER I-PER B-PER I-LOC", "I-PER I-PER I-PER I-LOC", 0.4),  # IOB1
        ("O O", "O O", 0),
    ],
)
def test_entity_f1_counts_whole_entities(true, predicted, expected):
    records = [{"labels": true.split(), "predictions": predicted.split()}]
    assert compute("entity_f1", records) == pytest.approx(expected)


def test_entity_f1_refuses_tags_that_mark_no_entities():
    with pytest.raises(TzooError, match="not 'NOUN'"):
        compute("entity_f1", [{"labels": ["NOUN"], "predictions": ["NOUN"]}])


@pytest.mark.parametrize(
    ("tokenize", "hypothesis", "reference"),
    [
        ("13a", "A man rides his red bike, slowly.", "A man rides a red bike, slowly."),
        ("13a", "Мужчина едет на красном велосипеде домой", "Мужчина едет на красном велосипеде"),
        ("zh", "人工智能的未来发展很快", "人工智能的未来发展很好"),
        ("char", "これはとてもおもしろい本です", "これはとてもおもしろい話です"),
        ("char", "ฉันชอบกินข้าวมาก", "ฉันชอบกินข้าวผัด"),
    ],
)
def test_bleu_and_chrf_equal_sacrebleus_in_each_script(tokenize, hypothesis, reference):
    records = texts([hypothesis], [reference])
    scorer = sacrebleu.BLEU(tokenize=tokenize)
    expected = scorer.corpus_score([hypothesis], [[reference]]).score
    assert compute("bleu", records) == expected > 30
    assert choose("metric", "bleu").signature(records) == str(scorer.get_signature())
    assert compute("chrf", records) == sacrebleu.corpus_chrf([hypothesis], [[reference]]).score


def test_tokenized_text_is_scored_as_it_stands_and_without_a_warning(caplog):
    hypotheses = ["the man &apos;s dog runs in a park ."] * 101
    references = ["the man &apos;s dog runs in the park ."] * 101
    score = compute({"type": "bleu", "tokenize": "none"}, texts(hypotheses, references))
    assert not caplog.records
    assert score == sacrebleu.corpus_bleu(hypotheses, [references], tokenize="none").score
    assert score != compute("bleu", texts(hypotheses, references))


def test_exact_match_ignores_only_spaces_at_the_ends():
    assert compute("exact_match", texts(["a b ", "a  b", "A b", ""], ["a b"] * 4)) == 0.25


@pytest.mark.parametrize("name", registry.entries("metric"))
def test_the_order_of_the_records_does_not_change_a_bit(name):
    rng = random.Random(0)
    records = [
        {"loss": rng.random() * 10 ** rng.randrange(3), "count": 70, "bytes": 90}
        | {"correct": rng.randrange(7), "value": rng.random(), "estimate": rng.random()}
        | {key: rng.choices(["O", "B-X", "I-X"], k=5) for key in ("labels", "predictions")}
        | {key: " ".join(rng.choices("ab", k=4)) for key in ("hypothesis", "reference")}
        | {key: rng.choice([None, 1, 3, 9]) for key in ("caption_rank", "image_rank")}
        | {"correct_top5": rng.randrange(7), "wrong": rng.randrange(3), "decisions": 3}
        | {"hits": ["O"], "logits": [rng.random(), 0.5, 1], "label_indices": [rng.randrange(3)]}
        for _ in range(101)
    ]
    assert compute(name, records) == compute(name, rng.sample(records, len(records))) > -1
