"""Words, entities and their places in raw text."""

import pytest
import torch

import tzoo
from tests.hub.checkpoints import with_tokenizer
from tzoo.data.tokenizer_types import Byte
from tzoo.tasks import tagging

TEXT = ' She left (Paris)  for "São Paulo", didn\'t she? 未来 हिन्दी 🙂'
WORDS = ["She", "left", "(", "Paris", ")", "for", '"', "São", "Paulo", '"', ",", "didn't", "she"]
WORDS += ["?", "未", "来", "हिन्दी", "🙂"]


@pytest.mark.parametrize("name", ["fitted", "RobertaModel", "XLMRobertaModel", "LlamaModel"])
def test_a_word_in_brackets_or_quotes_is_tagged_at_its_own_first_piece(name, tmp_path):
    tokenizer = Byte().fit(lambda: [""]).reframed("cls", "sep")
    if name != "fitted":
        tokenizer = tzoo.load(f"hf:{with_tokenizer(name, tmp_path)}").tokenizer
    _, ids, words = tagging.read(tokenizer, TEXT)
    assert [TEXT[word.start : word.end] for word in words] == WORDS
    assert tokenizer.decode([ids[words[3].token]]) == "P"


def test_a_long_text_is_tagged_in_windows_that_give_each_word_its_context():
    window = {"type": "sliding_window", "window": 2}
    model = tzoo.build(
        "encoder",
        **{"vocab_size": 261, "dim": 16, "depth": 1, "heads": 2, "init": {"std": 0.5}},
        **{"head": "token_classifier", "num_classes": 3, "attention": window},
    )
    model.tokenizer = Byte().fit(lambda: [""]).reframed("cls", "sep")
    texts = [" ".join(map(str, torch.randint(30, (size,)).tolist())) for size in (60, 2, 25)]
    whole = tzoo.predict(model, texts)
    model.trained_length, lengths = 18, []
    model.register_forward_pre_hook(
        lambda _, __, inputs: lengths.append(inputs["input_ids"].shape[1]), with_kwargs=True
    )
    for found, expected in zip(tzoo.predict(model, texts, batch_size=4), whole, strict=True):
        assert found["words"] == [pytest.approx(word, abs=1e-4) for word in expected["words"]]
    assert max(lengths) == 18


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X O I-Y", [("X", "a b"), ("X", "c"), ("Y", "e")]),
        ("B-X E-X S-X S-X I-X", [("X", "a b"), ("X", "c"), ("X", "d"), ("X", "e")]),
        ("U-X B-X L-X I-X I-Y", [("X", "a"), ("X", "b c"), ("X", "d"), ("Y", "e")]),
        ("NOUN NOUN O O VERB", [("NOUN", "a b"), ("VERB", "e")]),
    ],
)
def test_tags_of_each_scheme_make_entities(tags, expected):
    words = [
        {"label": tag, "probability": 1, "start": 2 * place, "end": 2 * place + 1}
        for place, tag in enumerate(tags.split())
    ]
    assert [(it["label"], it["text"]) for it in tagging.entities("a b c d e", words)] == expected
