"""Guessing ahead writes what plain decoding writes, in fewer passes."""

import copy
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tzoo
from tests.decoding.test_generate import build, variants
from tests.decoding.test_static import EVERYTHING, RULES
from tzoo.decoding import rows, speculation, static
from tzoo.decoding.guessing import PromptLookup
from tzoo.decoding.rows import Rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = torch.tensor([[3, 4, 5, 6, 7, 3, 4]])
OTHER_PARTS = [
    pytest.param(EVERYTHING, id="hybrid"),
    pytest.param({"projection": "latent"}, id="latent"),
    pytest.param({"modifiers": ["canon"]}, id="canon"),
]


def written(model, **options):
    """The new tokens, and the scores from which each was chosen."""
    seen = []

    def watch(ids, scores):
        seen.append(scores.clone())
        return scores

    options = {"max_new_tokens": 24} | options
    output = tzoo.generate(model, PROMPT, logits_processor=[watch], **options)
    return output[0, -len(seen) :].tolist(), torch.cat(seen)


def guess_with_mistakes(monkeypatch, answer):
    class Oracle:
        worthwhile, is_free = 0.01, True

        def __init__(self, source, text):
            self.written, self.random = (
                len(text) - (1 if source else PROMPT.shape[1]),
                random.Random(0),
            )

        def append(self, token):
            self.written += 1

        def guess(self, count):
            if self.written % 7 == 1:  # single steps come between the others
                return []
            right = answer[self.written : self.written + count]
            return [it if self.random.random() < 0.75 else (it + 1) % 23 for it in right]

    monkeypatch.setattr(speculation, "PromptLookup", Oracle)


@pytest.fixture
def passes(monkeypatch):
    """How many tokens each pass after the prompt reads."""
    sizes, read = [], Rows._read_alone

    def counted(self, ids):
        sizes.append(ids.shape[1])
        return read(self, ids)

    monkeypatch.setattr(Rows, "_read_alone", counted)
    return sizes


@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
@pytest.mark.parametrize("options", [*variants(), *OTHER_PARTS])
def test_wrong_guesses_leave_no_trace_in_any_block(family, options, monkeypatch, passes):
    model = build(family, **options)
    tokens, scores = written(model, prompt_lookup_num_tokens=0, cache_implementation="dynamic")
    guess_with_mistakes(monkeypatch, tokens)
    monkeypatch.setattr(rows, "PLAIN_STEPS", 1)
    monkeypatch.setattr(static, "RESERVED", 12)  # so that the buffers grow on the way
    for cache in ("dynamic", None):
        passes.clear()
        found, found_scores = written(model, cache_implementation=cache)
        assert found == tokens
        torch.testing.assert_close(found_scores, scores, atol=1e-3, rtol=1e-4)
        assert len(passes) < 19


@pytest.mark.parametrize("options", [RULES, {"temperature": 0.7, "seed": 3}, {"context": 10}])
def test_rules_draws_and_a_full_context_give_the_same_text(options, passes):
    model = build()
    plain, _ = written(model, prompt_lookup_num_tokens=0, **options)
    passes.clear()
    assert written(model, assistant_model=copy.deepcopy(model), **options)[0] == plain
    assert len(passes) < len(plain)


@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
def test_a_good_draft_saves_passes_and_a_bad_one_changes_nothing(family, passes):
    model = build(family, position="learned", max_length=40)
    plain, _ = written(model, prompt_lookup_num_tokens=0)
    bad = build(family, attention="gated_delta", position="learned", max_length=12).train()
    assert written(model, assistant_model=bad)[0] == plain
    assert bad.training
    passes.clear()
    assert written(model, assistant_model=copy.deepcopy(model))[0] == plain
    assert len(passes) <= 12


def test_a_text_that_quotes_nothing_reads_one_token_a_pass(passes):
    written(build(), no_repeat_ngram_size=2, max_new_tokens=60)
    assert set(passes) == {1}


@given(st.lists(st.integers(0, 3), max_size=12), st.lists(st.integers(0, 3), max_size=20))
def test_a_lookup_guesses_what_once_followed_the_last_two_tokens(source, text):
    def triples(ids):
        return set(zip(ids, ids[1:], ids[2:], strict=False))

    followers = {it[2] for it in triples(source) | triples(text) if list(it[:2]) == text[-2:]}
    guess = PromptLookup(source, text).guess(4)
    assert min(guess, default=0) >= 0
    assert not guess or guess[0] in followers
    assert guess or not followers or source[-2:] == text[-2:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_lookup_num_tokens": 4, "num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 4, "cache_implementation": "static"}, "dynamic cache"),
        ({"prompt_lookup_num_tokens": 4, "top_k": 5, "num_return_sequences": 2}, "one text"),
        ({"assistant_model": "runs/small"}, "tzoo.load"),
        ({"assistant_model": lambda: build(vocab_size=30)}, "another vocabulary"),
        ({"assistant_model": lambda: build("seq2seq")}, "same family"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_refused(options, message):
    options = {key: it() if callable(it) else it for key, it in options.items()}
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.generate(build(), PROMPT, **options)


def test_a_users_module_is_never_shown_a_guess():
    tzoo.register("attention", "gru", nn.GRU)
    with pytest.raises(tzoo.TzooError, match="a part of your own"):
        tzoo.generate(build(attention="gru"), PROMPT, prompt_lookup_num_tokens=4)
