import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tzoo
from tzoo import TzooError
from tzoo.data.passages import Reader
from tzoo.data.questions import locate
from tzoo.tasks.distillation.losses import Logits, span_loss
from tzoo.tasks.spans import best_answers
from tzoo.training.config import read_run
from tzoo.training.error_analysis.examples import predictions_of
from tzoo.training.scoring import score
from tzoo.training.setup import prepare

FILLER = ["we", "saw", "it", "then", "left", "again", "slowly", "früh"]
KINDS = {"Who?": ["Ann", "Bob", "Eve Lin"], "Where?": ["Rome", "Oslo", "São Paulo"]}
MODEL = {"type": "encoder", "dim": 32, "depth": 1, "heads": 2, "dropout": 0}


def hub_rows(passages=20):
    """Two questions on each passage. Every fourth passage names no place."""
    draw, rows = random.Random(0), []
    for number in range(passages):
        answers = {question: draw.choice(names) for question, names in KINDS.items()}
        words = draw.choices(FILLER, k=draw.randint(5, 40))
        for answer in [*answers.values()][: 1 + (number % 4 > 0)]:
            words.insert(draw.randint(0, len(words)), answer)
        context = " ".join(words)
        for question, answer in answers.items():
            texts = [answer, answer.split()[0]][: len(answer.split())] * (answer in context)
            gold = {"text": texts, "answer_start": [context.index(text) for text in texts]}
            rows.append({"context": context, "question": question, "answers": gold})
    return rows


def as_squad(rows, **dumping):
    paragraphs = {}
    for row in rows:
        answers = pd.DataFrame(row["answers"]).to_dict("records")
        asked = {"question": row["question"], "answers": answers, "is_impossible": not answers}
        paragraphs.setdefault(row["context"], []).append(asked)
    article = {
        "title": "T",
        "paragraphs": [{"qas": q, "context": c} for c, q in paragraphs.items()],
    }
    return json.dumps({"version": "v2.0", "data": [article]}, **dumping)


def setup_of(train, task=(), **data):
    data = {"type": "table", "train": train, "val": 0.3, "length": 24, **data}
    return prepare(
        read_run(
            {"model": MODEL, "task": {"type": "question_answering", **dict(task)}, "data": data}
        )
    )


def test_every_shape_of_file_gives_the_same_examples(tmp_path):
    rows = hub_rows()
    frame, plain = pd.DataFrame(rows), [row | {"answers": row["answers"]["text"]} for row in rows]
    (tmp_path / "line.json").write_text(as_squad(rows))
    (tmp_path / "indented.json").write_text(as_squad(rows, indent=2), encoding="utf-8-sig")
    frame.to_parquet(tmp_path / "hub.parquet")
    frame.to_csv(tmp_path / "printed.csv")
    pd.read_parquet(tmp_path / "hub.parquet").to_csv(tmp_path / "arrays.csv")
    one_a_row = pd.DataFrame(plain).explode("answers").rename(columns={"answers": "Answer"})
    one_a_row.to_csv(tmp_path / "plain.csv", sep=";", index=False)
    expected = setup_of(rows).data
    for source in [*tmp_path.iterdir(), plain, one_a_row]:
        assert setup_of(source).data.fingerprints == expected.fingerprints, source
    train, val = ({row.texts[1] for row in split.rows} for split in expected.splits.values())
    assert len(val) == 6 and not train & val


def test_a_window_is_labelled_with_its_answer_or_with_its_first_token():
    setup = setup_of(hub_rows())
    split, tokenizer = setup.data.splits["train"], setup.data.tokenizer
    rows = np.arange(len(split))
    batch = setup.batch("train", rows, rows)
    assert batch["input_ids"].shape[1] == 24
    for ids, (first, last), row in zip(
        batch["input_ids"], batch["targets"], split.rows, strict=True
    ):
        gold = row.answer.texts[0] if row.answer.texts else "none"
        assert (first > 0) == (gold in tokenizer.decode(ids))
        assert tokenizer.decode(ids[first : last + 1]).strip() == (gold if first else "")
    model = setup.build_model()
    inputs = {key: it for key, it in batch.items() if key not in ("targets", "candidates")}
    logits = model(**inputs).where(batch["candidates"][..., None], -1e9)
    expected = sum(F.cross_entropy(logits[..., n], batch["targets"][:, n]) for n in (0, 1)) / 2
    task = setup.run.task
    torch.testing.assert_close(task.loss(model, batch, None) / task.count(batch), expected)


@pytest.fixture(scope="module")
def tokenizer():
    return setup_of(hub_rows()).data.tokenizer


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 90), st.integers(20, 50), st.integers(0, 10))
def test_windows_are_those_of_the_tokenizers_library(tokenizer, words, length, overlap):
    passage, backend = (
        " ".join(random.Random(words).choices(FILLER, k=words)),
        tokenizer.new_backend(),
    )
    backend.enable_truncation(length, stride=overlap, strategy="only_second")
    first, reader = backend.encode("Who?", passage), Reader(tokenizer, length, overlap)
    batch = reader.batch(reader.windows("Who?", passage)[0])
    for key, theirs in (("input_ids", "ids"), ("token_type_ids", "type_ids")):
        rows = zip(batch[key], batch["attention_mask"], strict=True)
        expected = [getattr(each, theirs) for each in (first, *first.overflowing)]
        assert [row[real].tolist() for row, real in rows] == expected


def test_an_answer_is_the_likeliest_span_that_is_short_enough():
    setup = setup_of(hub_rows(), {"max_answer_length": 3}, tokenizer="char", length=64)
    model, reader, text = setup.build_model(), setup.data.splits["val"].reader, "we saw Rome"
    windows, _ = reader.windows("Who?", text)
    logits, opening = torch.full((reader.size(windows[0]), 2), -30.0), reader.opening(windows[0])
    logits[opening + 3, 0] = logits[opening + 10, 1] = 9
    logits[opening + 5, 1] = 8
    logits[opening + 1, 1] = 8.5  # before the start
    best = best_answers(model, reader, windows, [logits], 1).ranked[0]
    assert (best.answer, best.start, best.end) == ("saw", 3, 6)
    logits[0] = 12
    assert best_answers(model, reader, windows, [logits], 1).ranked[0].answer == ""
    model.answering["unanswerable"] = False
    assert best_answers(model, reader, windows, [logits], 1).ranked[0].answer == "saw"


@pytest.mark.parametrize(
    ("answer", "start", "span"),
    [("art", None, (8, 11)), ("art", 14, (13, 16)), ("ART art", None, (8, 16)), ("x", 0, None)],
)
def test_an_answer_is_found_as_a_word_near_its_stated_place(answer, start, span):
    assert locate(answer, "a party art\r\nart", start) == span


def test_an_answer_outside_its_passage_is_not_learnt_but_is_scored():
    rows = hub_rows()
    rows[0] |= {"answers": "Zoe"}
    setup = setup_of(rows, val=[row | {"question": "Who now?"} for row in rows[:6:2]])
    texts = [notice.text for notice in setup.data.notices if "not in their" in notice.text]
    assert "left out" in texts[0] and "cannot be found" in texts[1]
    assert all(row.answer.texts != ("Zoe",) for row in setup.data.splits["train"].rows)
    assert score(setup.build_model(), setup, "val").records[0]["references"] == ["Zoe"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"answers": "free text"}, {}, "is not in its 'context'.*seq2seq"),
        ({"answers": ""}, {}, "empty in every row"),
        ({"answers": {"txt": 1}}, {}, "Give a text, a list of texts"),
        ({"question": " "}, {}, "'question' is empty"),
        ({"context": "Ann", "answers": "Ann"}, {}, "on one passage"),
        ({}, {"text": "question"}, "name two columns"),
        ({}, {"task": {"overlap": 20}}, "more than half of a window"),
    ],
)
def test_unusable_data_gets_one_message(change, options, message):
    with pytest.raises(TzooError, match=message):
        setup_of([row | change for row in hub_rows()], **options)


def test_an_answer_is_listed_as_an_error_only_if_exact_match_counts_it_as_one():
    records = [{"hypothesis": it, "reference": "the Rome"} for it in ("rome.", "Oslo", "")]
    found = predictions_of(setup_of(hub_rows()), "val", records)
    assert [each.correct for each in found] == [True, False, False]


def test_a_student_matches_starts_and_ends_over_each_rows_tokens():
    candidates = torch.tensor([[1, 0, 1, 1], [1, 1, 0, 0]]).bool()
    ours, theirs = torch.randn(2, 5, 2, generator=torch.Generator().manual_seed(0))
    rows = zip((ours / 2).split([3, 2]), (theirs / 2).split([3, 2]), strict=True)
    expected = sum(F.kl_div(a.log_softmax(0), b.softmax(0), reduction="sum") for a, b in rows)
    torch.testing.assert_close(span_loss(Logits(ours), Logits(theirs), candidates, 2), 4 * expected)


def test_a_model_learns_and_predicts_what_was_scored(tmp_path):
    asked = [
        row | {"question": q} for row in hub_rows(100)[1::2] for q in ("Where?", "Which city?")
    ]
    (file := tmp_path / "squad.json").write_text(as_squad(asked))
    setup = setup_of(file, val=0.1)
    train = {"steps": 60, "optimizer.lr": 0.01, "precision": "32-true", "eval_every": 60}
    result = tzoo.train(setup.run.dump() | {"train": {}}, tmp_path / "run", {"train": train})
    assert result.metrics["val/squad_f1"] > 0.9
    model = tzoo.load(tmp_path / "run")
    records, rows = score(model, setup, "val").records, setup.data.splits["val"].rows
    assert len({record["group"] for record in records}) == len(records) / 2
    found = {each["input"]: each for each in tzoo.predict(model, file)}
    assert [found[row.texts]["answer"] for row in rows] == [it["hypothesis"] for it in records]
    assert "" in {each["answer"] for each in found.values()}
    assert all(text[it["start"] : it["end"]] == it["answer"] for (_, text), it in found.items())
