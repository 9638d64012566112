"""Answers against those of `transformers`, whose release 5 keeps the pipeline's span search."""

import pytest
import torch
import transformers

import tzoo
from tests.hub.checkpoints import assert_close, load_or_skip, with_tokenizer
from tzoo.data.passages import Reader
from tzoo.tasks.spans import span_logits


@torch.no_grad()
def answer_of_transformers(name, question, passage, length=384, overlap=128):
    from transformers.pipelines.document_question_answering import select_starts_ends

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    cutting = {"max_length": length, "stride": overlap, "return_overflowing_tokens": True}
    encoded, found = tokenizer(question, passage, truncation="only_second", **cutting), {}
    for row, window in enumerate(encoded.encodings):
        inputs = {key: torch.tensor([encoded[key][row]]) for key in tokenizer.model_input_names}
        barred = [[place > 0 and part != 1 for place, part in enumerate(window.sequence_ids)]]
        logits = (each.numpy() for each in model(**inputs)[:2])
        spans = select_starts_ends(*logits, barred, None, top_k=12)[:3]
        for first, last, score in zip(*spans, strict=True):
            start, end = (window.word_to_chars(window.token_to_word(it), 1) for it in (first, last))
            text = passage[start[0] : end[1]]
            new = {"answer": text, "start": start[0], "end": end[1], "score": 0}
            found.setdefault(text.lower(), new)["score"] += score
    return max(found.values(), key=lambda answer: answer["score"])


def assert_same_answer(model, name, question, passage, **windows):
    [found] = tzoo.predict(model, [{"question": question, "context": passage}])
    expected = answer_of_transformers(name, question, passage, **windows)
    assert found["score"] == pytest.approx(expected.pop("score"), rel=1e-3)
    assert {key: found[key] for key in expected} == expected


@pytest.mark.slow  # importing the pipelines takes seconds
def test_a_checkpoint_answers_over_windows_and_an_export_keeps_their_settings(tmp_path):
    model = tzoo.load(f"hf:{with_tokenizer('BertForQuestionAnswering', tmp_path)}")
    model.trained_length, model.answering = 30, {"overlap": 7, "unanswerable": False}
    tzoo.export(model, out := tmp_path / "out")
    back = tzoo.load(f"hf:{out}")
    assert (back.trained_length, back.answering) == (30, model.answering)
    passage = "The quick brown fox, unlike the lazy dog, jumps over fences. Cats sat on 12 mats."
    assert_same_answer(back, out, "Who?", passage, length=30, overlap=7)


@torch.no_grad()
def test_longformer_reads_the_question_globally(tmp_path):
    name = with_tokenizer("LongformerForQuestionAnswering", tmp_path)
    model = tzoo.load(f"hf:{name}")
    reader = Reader(model.tokenizer, 32, 0)
    batch = reader.batch(reader.windows("Who?", "The cat sat on the mat and the dog ran.")[0][:1])
    theirs = transformers.AutoModelForQuestionAnswering.from_pretrained(name)(batch["input_ids"])
    read = batch["candidates"]
    assert_close(span_logits(model, batch)[read], torch.stack(theirs[:2], -1)[read])


@pytest.mark.slow
def test_distilbert_finds_the_same_span_past_512_tokens():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    filler = " ".join(f"In year {year} the river froze early." for year in range(1800, 1870))
    passage = f"{filler} The bridge was designed by Marguerite Okonkwo. It still stands."
    model = load_or_skip(name)
    assert len(model.tokenizer.encode(filler)) > 512
    assert_same_answer(model, name, "Who designed the bridge?", passage)
