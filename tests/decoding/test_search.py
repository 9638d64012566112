"""Token for token against `transformers`, which is given one row at a time."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tzoo
from tests.hub.checkpoints import VOCABULARY, tiny
from tzoo.decoding.options import Generation

ENDS = [2, 5, 7, 11, 13, 17]  # many, so that rows and beams end at different steps


@pytest.fixture(scope="module", params=["GPT2LMHeadModel", "T5ForConditionalGeneration"])
def pair(request, tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    return tiny(request.param, folder), tzoo.load(f"hf:{folder}")


def padded(prompts, left):
    width = max(map(len, prompts))
    rows = [[-1] * (width - len(p)) + p if left else p + [-1] * (width - len(p)) for p in prompts]
    ids = torch.tensor(rows)
    return ids.clamp(min=0), (ids >= 0).long()


def new_tokens(output, before, ends):
    rows = output[:, before:].tolist()
    return [row[: next((i + 1 for i, t in enumerate(row) if t in ends), None)] for row in rows]


def assert_rows_equal_theirs_alone(pair, prompts, left, **options):
    theirs, ours = pair
    continues = not theirs.config.is_encoder_decoder
    ids, mask = padded(prompts, left)
    output = tzoo.generate(ours, ids, mask, **options, pad_token_id=VOCABULARY)
    ends = options["eos_token_id"]
    written = new_tokens(output, ids.shape[1] if continues else 1, ends)
    expected = []
    for prompt in prompts:
        alone = torch.tensor([prompt])
        alone = theirs.generate(alone, attention_mask=torch.ones_like(alone), **options)
        expected += new_tokens(alone, len(prompt) if continues else 1, ends)
    assert [[token for token in row if token != VOCABULARY] for row in written] == expected


PROMPTS = st.lists(st.lists(st.integers(18, 24), min_size=1, max_size=6), min_size=1, max_size=3)
RULES = st.fixed_dictionaries(
    {"eos_token_id": st.sampled_from([ENDS, ENDS[:1]])},
    optional={
        "no_repeat_ngram_size": st.integers(1, 3),
        "repetition_penalty": st.sampled_from([0.7, 1.8]),
        "min_new_tokens": st.integers(1, 4),
    },
)
PHRASES = st.lists(st.lists(st.integers(18, 24), min_size=1, max_size=2), min_size=1, max_size=4)
# These make the tokens of the prompts likely, so that the other rules have something to bar.
FAVOURED = [[[token], 3.0 + token / 7] for token in range(18, 25)]
RARER_RULES = st.fixed_dictionaries(
    {"eos_token_id": st.just(ENDS), "sequence_bias": st.just([*FAVOURED, [[24, 2], 9.0]])},
    optional={
        "min_length": st.integers(2, 9),
        "bad_words_ids": PHRASES.map(lambda phrases: [*phrases, [2]]),
        "suppress_tokens": st.just([23, 24]),
        "begin_suppress_tokens": st.just([22, 23, 24]),
        "forced_bos_token_id": st.just(21),
        "forced_eos_token_id": st.just(5),
        "encoder_no_repeat_ngram_size": st.integers(1, 3),
        "encoder_repetition_penalty": st.sampled_from([0.7, 1.8]),
        "exponential_decay_length_penalty": st.just((2, 1.7)),
        "renormalize_logits": st.just(True),
    },
)
LIMITS = st.sampled_from([{"max_new_tokens": 9}, {"max_length": 12}])


@given(prompts=PROMPTS, left=st.booleans(), rules=RULES, limit=LIMITS)
def test_greedy_rows_equal_transformers(pair, prompts, left, rules, limit):
    assert_rows_equal_theirs_alone(pair, prompts, left, **rules, **limit)


@settings(max_examples=40)
@given(prompts=PROMPTS, rules=RARER_RULES, limit=LIMITS, beams=st.sampled_from([1, 3]))
@pytest.mark.recent_transformers
def test_forced_barred_and_biased_tokens_equal_transformers(pair, prompts, rules, limit, beams):
    assert_rows_equal_theirs_alone(pair, prompts, True, **rules, **limit, num_beams=beams)


@given(
    prompts=PROMPTS,
    left=st.booleans(),
    rules=RULES,
    limit=LIMITS,
    beams=st.fixed_dictionaries(
        {
            "num_beams": st.integers(2, 4),
            "num_return_sequences": st.integers(1, 2),
            "length_penalty": st.sampled_from([1.0, -1.0, 0.0, 0.6, 2.0]),
            "early_stopping": st.sampled_from([False, True, "never"]),
        }
    ),
)
def test_beams_equal_transformers(pair, prompts, left, rules, limit, beams):
    assert_rows_equal_theirs_alone(pair, prompts, left, **rules, **limit, **beams)


@pytest.mark.parametrize("beams", [1, 3])
def test_processors_of_transformers_see_the_layout_that_they_expect(pair, beams):
    def allowed(row, ids):
        return [2] if len(ids) > 4 + 3 * row else list(range(20 + 5 * row, 25 + 5 * row))

    theirs, ours = pair
    ids = torch.tensor([[30, 31], [32, 33], [34, 35]])
    processors = [transformers.PrefixConstrainedLogitsProcessor(allowed, beams)]
    options = {"logits_processor": processors, "num_beams": beams, "max_new_tokens": 14}
    options |= {"eos_token_id": 2, "pad_token_id": 4}
    assert torch.equal(tzoo.generate(ours, ids, **options), theirs.generate(ids, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6, "top_k": 0},
        {"top_k": 4},
        {"temperature": 1.5, "top_k": 9, "top_p": 0.7},
        {"min_p": 0.3, "top_k": 0},
        {"typical_p": 0.5},
        {"epsilon_cutoff": 0.03, "top_p": 0.95},
        {"eta_cutoff": 0.3},
    ],
)
def test_draws_follow_the_distribution_of_transformers(pair, options):
    theirs, ours = pair
    ids, options = torch.tensor([[20, 21, 22]]), {"do_sample": True, "max_new_tokens": 1, **options}
    scored = theirs.generate(ids, **options, output_scores=True, return_dict_in_generate=True)
    expected = scored.scores[0][0].softmax(-1)
    drawn = tzoo.generate(ours, ids.expand(4, -1), num_return_sequences=1000, seed=0, **options)
    shares = drawn[:, -1].bincount(minlength=VOCABULARY) / len(drawn)
    assert ((shares - expected).abs() <= 4.5 * (expected / len(drawn)).sqrt()).all()
    assert (shares > 0).sum() > 1


def test_the_default_length_is_that_of_transformers_for_a_decoder(tmp_path):
    theirs, ids = tiny("LlamaForCausalLM", tmp_path, eos_token_id=None), torch.tensor([[20, 21]])
    assert torch.equal(tzoo.generate(tzoo.load(f"hf:{tmp_path}"), ids), theirs.generate(ids))


def test_a_checkpoints_own_settings_are_the_defaults(tmp_path):
    theirs, ids = tiny("LlamaForCausalLM", tmp_path), torch.tensor([[20, 21]])
    own = {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 1, "max_length": 9}
    theirs.generation_config.update(**own, eos_token_id=ENDS[:2])
    theirs.save_pretrained(tmp_path)
    ours = tzoo.load(f"hf:{tmp_path}")
    for options in ({}, {"num_beams": 1, "max_new_tokens": 12}):
        assert torch.equal(tzoo.generate(ours, ids, **options), theirs.generate(ids, **options))
    ours.generation |= {"num_beam_groups": 1, "use_cache": False}
    assert torch.equal(tzoo.generate(ours, ids), theirs.generate(ids))
    ours.generation["num_beam_groups"] = 3
    with pytest.raises(tzoo.TzooError, match="num_beam_groups"):
        tzoo.generate(ours, ids)


def test_every_setting_of_transformers_is_an_option_or_idle_or_refused():
    refused = set()
    for key in transformers.GenerationConfig().to_dict().keys() - Generation.model_fields.keys():
        try:
            Generation.over({key: 7}, {})
        except tzoo.TzooError:
            refused.add(key)
    assert refused >= {
        *("max_time", "stop_strings", "top_h", "token_healing", "guidance_scale", "dola_layers"),
        *("watermarking_config", "penalty_alpha", "num_beam_groups", "diversity_penalty"),
        *("constraints", "force_words_ids"),
    }
