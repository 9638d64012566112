"""Named values: read, replaced and ablated, under every pattern."""

import pytest
import torch

import tzoo
from tests.hub.checkpoints import assert_close, tiny
from tzoo import TzooError
from tzoo.blocks.cache import Cache
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.models.recording import names
from tzoo.ops.attention import reference
from tzoo.training.adaptation import recompute_blocks

SMALL = {"dim": 16, "depth": 2, "heads": 4, "init": "xavier"}
NARROW = {
    "sliding_window": {"window": 3},
    "longformer": {"window": 2, "global_projections": True},
    "bigbird": {"block_size": 2, "global_blocks": 1, "random_blocks": 1},
    "lsh": {"buckets": 2, "window": 2},
    "neighbourhood": {"size": 3},
    "prefix": {"length": 3},
    "top_k": {"k": 3},
}
WITHOUT_WEIGHTS = {"gated_delta", "mamba2"}
IDS = torch.randint(3, 20, (2, 13), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(13) < torch.tensor([[13], [8]])


def text_model(family="decoder", **options):
    return tzoo.build(family, vocab_size=20, **SMALL | options).double().eval()


def cases():
    for name in sorted(registry.entries("attention").keys() - WITHOUT_WEIGHTS):
        for family in ("encoder", "decoder", "seq2seq", "vit"):
            attention = {"type": name, **NARROW.get(name, {})}
            try:
                choose("model", {"type": family, "attention": attention})
            except TzooError:
                continue
            yield pytest.param(family, attention, id=f"{name}-{family}")


@pytest.mark.parametrize(("family", "attention"), list(cases()))
def test_recording_changes_nothing_and_the_output_flows_through_the_weights(family, attention):
    if family == "vit":
        model = tzoo.build("vit", image_size=8, patch_size=2, attention=attention, **SMALL).double()
        inputs = {"pixel_values": torch.randn(2, 3, 8, 8).double()}
    else:
        model = text_model(family, attention=attention, position="none")
        inputs = {"input_ids": IDS, "attention_mask": MASK}
        inputs |= {"decoder_input_ids": IDS[:, :5]} if family == "seq2seq" else {}
    plain = model(**inputs)
    with tzoo.record(model) as values:
        recorded = model(**inputs)
    assert list(values) == names(model)
    real = slice(8)  # of the padded row
    torch.testing.assert_close(recorded[:, real], plain[:, real])
    weights = [value for name, value in values.items() if name.endswith(".weights")]
    for each in weights:
        torch.testing.assert_close(each[:, :, real].sum(-1).mean(), torch.tensor(1.0).double())
        assert each.shape[-1] != 13 or not each[1, :, :, 8:].any()
    gradients = torch.autograd.grad((recorded * torch.randn_like(recorded)).sum(), weights)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@pytest.mark.parametrize("name", ["BertModel", "GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_weights_and_states_agree_with_transformers(name, tmp_path):
    theirs = tiny(name, tmp_path, attn_implementation="eager")
    ours, inputs = tzoo.load(f"hf:{tmp_path}"), {"input_ids": IDS, "attention_mask": MASK}
    fields = {"stack.*.attention": "attentions"}
    if name.startswith("T5"):
        inputs["decoder_input_ids"] = IDS[:, :6]
        fields = {f"{side}.*.attention": f"{side}_attentions" for side in ("encoder", "decoder")}
        fields["cross_attention"] = "cross_attentions"
    assert_same_values(ours, theirs, inputs, fields)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "openai-community/gpt2"])
def test_published_weights_agree_with_transformers(name):
    from transformers import AutoModel

    ours = tzoo.load(f"hf:{name}")
    ids = torch.tensor([ours.tokenizer.encode("The cat sat on the mat, since it was warm there.")])
    theirs = AutoModel.from_pretrained(name, attn_implementation="eager").eval()
    assert_same_values(ours, theirs, {"input_ids": ids}, {"stack.*.attention": "attentions"})


@torch.no_grad()
def assert_same_values(ours, theirs, inputs, fields):
    expected = theirs(**inputs, output_attentions=True, output_hidden_states=True)
    with tzoo.record(ours) as values:
        ours(**inputs)
    for pattern, field in fields.items():
        found = torch.stack([values[name] for name in names(ours, f"{pattern}.weights")])
        for rows in (slice(1), (slice(None), slice(None), slice(8))):  # padding asks nothing
            assert_close(*(torch.stack([it[rows] for it in x]) for x in (found, expected[field])))
    if "hidden_states" in expected:
        states = [values[name][0] for name in names(ours, "stack.embedding", "hidden")]
        states[-1] = values["stack.output"][0]
        assert_close(torch.stack(states), torch.stack(expected.hidden_states)[:, 0])


def test_scores_are_what_the_softmax_is_taken_of():
    model = text_model(position="alibi", kv_heads=2)
    with tzoo.record(model, "stack.1.attention") as values:
        model(IDS)
    scores = values["stack.1.attention.scores"]
    assert scores.isinf().equal(torch.ones(13, 13).triu(1).bool().expand_as(scores))
    torch.testing.assert_close(scores.softmax(-1), values["stack.1.attention.weights"])


def test_no_map_is_formed_unless_it_is_asked_for(monkeypatch):
    model, formed, plain = text_model(), [], reference.scores
    monkeypatch.setattr(reference, "scores", lambda *it: formed.append(1) or plain(*it))
    with tzoo.record(model, "hidden", "heads"):
        model(IDS)
    with tzoo.record(model, "1.attention.weights") as values:
        model(IDS)
    values.clear()
    model(IDS)
    assert (formed, values) == ([1], {})


def test_shared_layers_have_values_of_their_own():
    model = text_model(layer_groups=1)
    with tzoo.record(model, "weights") as values:
        model(IDS)
    assert not torch.allclose(*values.values())


def test_a_cached_step_gives_the_last_rows_of_the_map():
    model, cache = text_model(), Cache()
    with torch.no_grad(), tzoo.record(model, "1.attention.weights") as values:
        model(IDS)
        (whole,) = values.values()
        model(IDS[:, :10], cache=cache)
        model(IDS[:, 10:], cache=cache)
    torch.testing.assert_close(*values.values(), whole[:, :, 10:])


def test_a_loss_on_one_layers_scores_survives_activation_checkpointing():
    model, gradients = text_model(depth=3).train(), []
    for _ in range(2):
        with tzoo.record(model, "stack.1.attention.weights") as values:
            output = model(IDS)
        (weights,) = values.values()
        loss = output.sum() + weights.square().sum()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
        assert values["stack.1.attention.weights"] is weights
        recompute_blocks(model)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("attention", ["dense", "linear"])
@pytest.mark.parametrize("module", ["attention", "cross_attention"])
def test_an_ablated_head_is_as_if_its_output_weights_were_zero(attention, module):
    model = text_model("seq2seq", attention=attention)
    whole = model(IDS, None, IDS)
    with tzoo.ablate(model, {f"decoder.1.{module}": [0, 2]}):
        ablated = model(IDS, None, IDS)
    assert model(IDS, None, IDS).equal(whole) and not torch.allclose(ablated, whole)
    output = model.decoder.blocks[1].get_submodule(module).output
    output.weight.data.view(16, 4, 4)[:, [0, 2]] = 0
    torch.testing.assert_close(ablated, model(IDS, None, IDS))


def test_a_patched_state_decides_the_rest_and_hooks_nest():
    model = text_model()
    with tzoo.record(model, "0.hidden") as values:
        expected = model(IDS)
    state = values["stack.0.hidden"]
    with tzoo.intervene(model, {"0.hidden": lambda _: state}), tzoo.record(model) as inner:
        torch.testing.assert_close(model(IDS.flip(1)), expected)
    assert inner["stack.0.hidden"] is state


def test_faults_are_named_and_leave_no_hook():
    model = text_model()
    whole = model(IDS)
    with pytest.raises(TzooError, match=r"no value named 'attn'.*stack\.0\.attention\.weights"):
        tzoo.record(model, "attn").__enter__()
    with pytest.raises(TzooError, match="no head 4"), tzoo.ablate(model, {"0.attention": 4}):
        model(IDS)
    assert model(IDS).equal(whole)
