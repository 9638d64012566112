import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tzoo
from tzoo.blocks.cache import Cache
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.models.metadata import SpecialIds

NARROW = {
    "sliding_window": {"window": 3},
    "longformer": {"window": 3, "dilation": 2, "global_projections": True},
    "bigbird": {"block_size": 2, "global_blocks": 1, "random_blocks": 1},
    "lsh": {"window": 3, "buckets": 2},
    "segment_memory": {"segment": 2, "memory": 3},
}


def variants():
    for kind in ("attention", "position", "feedforward"):
        for name in registry.entries(kind):
            if not getattr(choose(kind, name), "needs_grid", False):
                yield pytest.param({kind: {"type": name, **NARROW.get(name, {})}}, id=name)


def build(family="decoder", **options):
    sizes = {"vocab_size": 23, "dim": 16, "depth": 2, "heads": 2}
    model = tzoo.build(family, **sizes | options, init={"std": 0.4}).eval()
    model.special = SpecialIds(pad=0, start=1)
    return model


@torch.no_grad()
def expected_next(model, prompt, new):
    """Log-probabilities after `prompt` and `new`, from a whole forward pass."""
    two_stacks = len(model.options.stacks) > 1
    marks = {}
    if model.options.prefix_length is not None:
        marks["prefix_lengths"] = 1 if two_stacks else len(prompt)
    if two_stacks:
        logits = model(torch.tensor([prompt]), None, torch.tensor([[1, *new]]), **marks)
    else:
        logits = model(torch.tensor([prompt + new]), **marks)
    return logits[0, -1].log_softmax(-1)


@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
@pytest.mark.parametrize("options", list(variants()))
def test_every_block_gives_reordered_beams_the_scores_of_a_full_pass(family, options):
    model, prompts, seen = build(family, **options), [[3, 4, 5, 6, 7], [8, 9]], []
    ids = torch.tensor([prompts[0], [0, 0, 0, *prompts[1]]])

    def watch(ids, scores):
        seen.append((ids, scores.clone()))
        return scores

    tzoo.generate(model, ids, ids > 0, logits_processor=[watch], num_beams=3, max_new_tokens=12)
    for step in (1, 11):
        ids, scores = seen[step]
        for row in range(6):
            expected = expected_next(model, prompts[row // 3], ids[row, -step:].tolist())
            torch.testing.assert_close(scores[row], expected, atol=2e-4, rtol=0)


@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=4), max_size=9), st.booleans())
@torch.no_grad()
def test_a_cache_follows_any_series_of_selections(selections, windowed):
    torch.manual_seed(0)
    model = build(attention={"type": "sliding_window", "window": 3} if windowed else "dense")
    ids, cache = torch.randint(23, (3, 2)), Cache()
    logits = model(ids, cache=cache)
    for selection in selections:
        rows = torch.tensor(selection) % len(ids)
        cache.select(rows)
        ids = torch.cat([ids[rows], torch.randint(23, (len(rows), 1))], 1)
        logits = model(ids[:, -1:], cache=cache)
    torch.testing.assert_close(logits[:, -1], model(ids)[:, -1], atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_bfloat16_step_is_close_to_the_float32_one():
    model, ids, cache = build(position="relative"), torch.randint(1, 23, (2, 9)), Cache()
    ids[0, :3] = 0
    expected = model(ids, ids > 0)[:, -1:]
    model.bfloat16()(ids[:, :-1], ids[:, :-1] > 0, cache=cache)
    step = model(ids[:, -1:], cache=cache)
    assert step.dtype == torch.bfloat16
    torch.testing.assert_close(step.float(), expected, atol=0.1 * expected.std().item(), rtol=0)


def test_finished_rows_leave_the_batch():
    model, sizes = build(), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    ids = torch.tensor([[3, 4, 5, 6], [0, 0, 7, 8], [0, 0, 0, 9]])
    output = tzoo.generate(model, ids, ids > 0, max_length=6, pad_token_id=99)
    assert sizes == [3, 3, 2, 2, 1]
    assert (output[:, 4:] != 99).sum(1).tolist() == [2, 4, 5]
    assert torch.equal(output[:, :4], ids)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"context": 5}])
def test_a_seeded_draw_does_not_depend_on_the_batch(options):
    model, options = build(), {"temperature": 2.0, "max_new_tokens": 12, **options}
    ids = torch.tensor([[3, 4, 5], [0, 7, 8], [3, 4, 5]])
    state = torch.get_rng_state()
    batch = tzoo.generate(model, ids, ids > 0, seed=1, **options)
    assert torch.equal(batch[:1], tzoo.generate(model, ids[:1], seed=1, **options))
    assert torch.equal(batch[1:2, 1:], tzoo.generate(model, ids[1:2, 1:], seed=1, **options))
    assert not torch.equal(batch[0], batch[2])
    assert not torch.equal(batch, tzoo.generate(model, ids, ids > 0, seed=2, **options))
    assert torch.equal(state, torch.get_rng_state())


def test_without_a_seed_draws_follow_torch():
    model, results = build(), []
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        results.append(tzoo.generate(model, torch.tensor([[3]]), do_sample=True).tolist())
    assert results[0] == results[1] != results[2]


def test_a_context_lets_learned_positions_write_past_their_end():
    model, text, first = build(position="learned", max_length=6), [3, 4, 5], 0
    output = tzoo.generate(model, torch.tensor([text]), max_new_tokens=15, context=6)
    for _ in range(15):
        first = len(text) - 3 if len(text) - first > 6 else first
        text.append(int(expected_next(model, text[first:], []).argmax()))
    assert output[0].tolist() == text
    assert tzoo.generate(model, torch.tensor([text[:3]])).shape == (1, 7)


def test_a_model_in_training_generates_without_dropout_and_stays_in_training():
    model, ids = build(dropout=0.5), torch.tensor([[3, 4]])
    expected = tzoo.generate(model, ids)
    model.train().embedding.eval()
    output = tzoo.generate(model, ids)
    assert torch.equal(output, expected)
    assert model.stack.training and not model.embedding.training
    model(output).sum().backward()


def test_more_beams_than_tokens_still_find_the_best_sequence():
    model = build(vocab_size=3)
    output = tzoo.generate(model, torch.tensor([[1]]), num_beams=9, max_new_tokens=2)
    first = expected_next(model, [1], [])
    totals = torch.stack([first[a] + expected_next(model, [1], [a]) for a in range(3)])
    assert output[0, 1:].tolist() == list(divmod(int(totals.argmax()), 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beam": 2}, "Did you mean 'num_beams'"),
        ({"temperature": 0}, "temperature: expected greater than 0"),
        ({"temperature": 0.5, "do_sample": False}, "temperature: has no effect"),
        ({"length_penalty": 2}, "length_penalty: it ranks beams"),
        ({"num_return_sequences": 2}, "exceeds num_beams"),
        ({"num_beams": 10**9}, "num_beams: expected less"),
        ({"max_length": 5, "max_new_tokens": 5}, "not both"),
        ({"max_length": 2}, "after a prompt of 2 tokens"),
        ({"max_new_tokens": 40}, "max_length of 32.*context=32"),
        ({"eos_token_id": 23}, "outside the vocabulary"),
        ({"attention_mask": torch.zeros(1, 2)}, "row 0 of input_ids is all padding"),
        ({"attention_mask": torch.ones(1, 3)}, "attention_mask has shape"),
        ({"input_ids": [[3]]}, "must be a tensor"),
        ({"input_ids": torch.tensor([[3, 40]])}, "token id 40"),
        ({"logits_processor": [lambda ids, scores: None]}, "must return scores"),
        ({"logits_processor": [lambda ids, scores: scores - torch.inf]}, "every token is barred"),
        ({"logits_processor": [lambda ids, x: x * torch.nan], "num_beams": 2}, "not finite"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_refused(options, message):
    model = build(position="learned", max_length=32)
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.generate(model, **{"input_ids": torch.tensor([[3, 4]])} | options)


@pytest.mark.parametrize("model", [{"family": "encoder", "head": "lm"}, {"num_classes": 2}])
def test_only_a_language_model_generates(model):
    with pytest.raises(tzoo.TzooError, match="writes no text"):
        tzoo.generate(build(**model), torch.tensor([[3]]))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"top_p": 0.9, "seed": 0}])
def test_a_gpu_writes_what_a_cpu_does(options):
    model, ids = build().double(), torch.tensor([[3, 4, 5], [0, 7, 8]])
    expected = tzoo.generate(model, ids, ids > 0, **options)
    assert torch.equal(tzoo.generate(model.cuda(), ids, ids > 0, **options).cpu(), expected)
