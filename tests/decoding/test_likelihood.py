import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.decoding import test_rereading
from tests.decoding.test_generate import build, variants
from tzoo.decoding import likelihood
from tzoo.decoding.likelihood import likelihoods

START = [3, 1, 4, 1, 5, 9]
PAIRS = [
    (START + context, continuation)
    for context in ([2], [6, 5, 3, 5, 8, 9], [7, 9, 3, 2, 3, 8, 4, 6, 2, 6, 4])
    for continuation in ([3], [3, 8, 3], [2, 7, 9, 5, 2, 8])
]


@torch.no_grad()
def token_by_token(model, context, continuation, length):
    text, total, greedy = context + continuation, 0, True
    for index in range(len(context), len(text)):
        start = index - (index - len(context)) % length  # of this token's window
        first = max(min(start + length, len(text)) - length - 1, 0)
        marks = {} if model.options.prefix_length is None else {"prefix_lengths": start - first}
        scores = model(torch.tensor([text[first:index]]), **marks)[0, -1].log_softmax(-1)
        total, greedy = (
            total + scores[text[index]].item(),
            greedy and scores.argmax() == text[index],
        )
    return pytest.approx(total, abs=1e-3), bool(greedy)


def assert_right(model, pairs, length=99):
    expected = [token_by_token(model, *pair, length) for pair in pairs]
    assert likelihoods(model, pairs, length) == expected


@pytest.mark.parametrize("options", list(variants()))
def test_every_block_scores_shared_contexts_as_it_scores_each_text(options):
    assert_right(build(**options), PAIRS)


def test_a_part_that_ignores_the_cache_shares_nothing():
    assert_right(test_rereading.build(back=2), PAIRS)


IDS = st.lists(st.integers(0, 2), max_size=9)


@settings(max_examples=20)
@given(
    start=IDS,
    groups=st.lists(st.tuples(IDS, st.lists(IDS, max_size=3)), max_size=3),
    length=st.sampled_from([4, 12, 99]),
    budget=st.sampled_from([1, 50, 4096]),
)
@example(start=START[1::2], groups=[([1] * 4, [[2]] * 40)], length=99, budget=4096)
def test_any_pairs_in_any_batches(start, groups, length, budget):
    torch.manual_seed(0)
    start = [it % 3 for it in start]
    pairs = [
        ([*start, *context, 0], it) for context, continuations in groups for it in continuations
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(likelihood, "_CPU_TOKENS", budget)
        assert_right(build(vocab_size=3, depth=1), pairs, length)


def test_shared_text_is_read_once():
    model, read = build(), []
    model.register_forward_pre_hook(
        lambda _, __, given: read.append(int(given["attention_mask"].sum())), with_kwargs=True
    )
    likelihoods(model, PAIRS, 99)
    assert sum(read) == len(START) + (5 + 10) + 3 * (1 + 3 + 6)


@pytest.mark.simulated
def test_a_device_scores_as_a_cpu_does():
    model = build(attention=["dense", {"type": "sliding_window", "window": 3}], kv_heads=1)
    expected = [token_by_token(model, *pair, 99) for pair in PAIRS]
    assert likelihoods(model.cuda(), PAIRS, 99) == expected
