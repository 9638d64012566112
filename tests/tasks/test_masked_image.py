"""Masked-image pretraining: against `transformers`, and with every block."""

import pytest
import torch
from torch import nn

import tzoo
from tzoo import TzooError
from tzoo.comparison.identity import scoring_keys
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.ops.attention.dispatch import intercept
from tzoo.training.config import read_run
from tzoo.training.setup import prepare

VIT = {"type": "vit", "dim": 16, "depth": 2, "heads": 2, "image_size": 8, "patch_size": 2}
VIT |= {"init": "xavier", "head": {"type": "pixels", "dim": 8, "depth": 1}}
VISIBLE = torch.tensor([[0, 1, 4, 5, 6], [2, 3, 9, 14, 15], [1, 5, 6, 7, 10]])
SMALL = {
    "sliding_window": {"window": 6},
    "neighbourhood": {"size": 3},
    "shifted_window": {"size": 2},
    "longformer": {"window": 6},
    "bigbird": {"block_size": 2},
}


def pixels():
    return torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def build(**changes):
    torch.manual_seed(0)
    return tzoo.build(VIT | changes).double().eval()


def hidden_pixels():
    hidden = torch.ones(3, 16, dtype=torch.bool).scatter(1, VISIBLE, False).view(3, 1, 4, 4)
    return hidden.repeat_interleave(2, 2).repeat_interleave(2, 3)


def with_keys_masked(model, images):
    """The states of the visible patches, from a pass over all in which none sees a hidden one."""
    leading = model.options.has_cls + model.options.registers
    shown = torch.zeros(3, 16, dtype=torch.bool).scatter(1, VISIBLE, True)
    shown = torch.cat([shown.new_ones(3, leading), shown], 1)

    def attend(call, proceed):
        scores = call.q @ call.k.mT * call.scale
        if call.bias:
            scores = scores + call.bias(call.plan.queries.as_queries(), call.plan.keys.as_keys())
        allowed = call.plan.mask & shown[:, None, None]
        return scores.masked_fill(~allowed, -1e30).softmax(-1) @ call.v

    with intercept(attend):
        states = model(images)
    first = int(model.options.has_cls)
    return states[shown[:, leading - first :]].view(3, -1, states.shape[-1])


def static_patterns():
    for name in registry.entries("attention"):
        mask = choose("attention", name).attention_mask
        if mask and not (mask.reads_content or mask.reads_scores):
            yield {"attention": {"type": name, **SMALL.get(name, {})}}


@pytest.mark.parametrize("kernel", ["dense", "tiled"])
@pytest.mark.parametrize(
    "changes",
    [
        *({"position": name} for name in registry.entries("position")),
        *static_patterns(),
        {"cls_token": False, "position": "relative"},
        {
            "registers": 2,
            "position": "rotary_2d",
            "attention": {"type": "neighbourhood", "size": 3},
        },
    ],
    ids=str,
)
def test_visible_patches_get_what_masking_the_others_would_give(changes, kernel):
    model = build(head="none", kernel=kernel, **changes)
    # The first call's plan must not serve the second.
    model(pixels(), visible=VISIBLE.flip(0))
    torch.testing.assert_close(model(pixels(), visible=VISIBLE), with_keys_masked(model, pixels()))


@pytest.mark.parametrize(
    "changes",
    [
        {"stem": {"type": "conv", "width": 8}},
        {"attention": {"type": "lsh", "window": 2, "buckets": 2}},
        {"attention": "top_k"},
        {"attention": "linear", "position": "rotary_2d"},
        {"attention": "gated_delta", "cls_token": False},
        {"attention": "mamba2"},
        {"modifiers": "canon"},
        {"feedforward": "moe"},
    ],
    ids=str,
)
def test_no_block_sees_a_hidden_pixel_or_another_image(changes):
    model, images = build(**changes), pixels()
    drawn = model(images, visible=VISIBLE)
    assert drawn.shape == (3, 16, 12)
    assert drawn.equal(model(images + 5 * hidden_pixels(), visible=VISIBLE))
    assert not drawn.allclose(model(images + 5 * ~hidden_pixels(), visible=VISIBLE))
    torch.testing.assert_close(model(images[1:2], visible=VISIBLE[1:2]), drawn[1:2])


class Counting(nn.Module):
    lengths = set()  # noqa: RUF012

    def forward(self, x):
        self.lengths.add(x.shape[1])
        return x.mean(1, keepdim=True).expand_as(x)


class TokenMlp(nn.Module):
    def __init__(self, max_length):
        super().__init__()
        self.mix = nn.Linear(max_length, max_length)

    def forward(self, x):
        return self.mix(x.mT).mT


def test_a_users_module_is_given_the_visible_patches_only(case):
    tzoo.register("attention", "counting", Counting)
    it = case("masked_image", {"model.attention": "counting", "model.patch_size": 2})
    Counting.lengths.clear()
    it.task.loss(it.model, it.batch([0, 1], "train"), None)
    assert Counting.lengths == {1 + 4}


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (TokenMlp, "attention: 'token_mlp' needs a fixed place"),
        (lambda: TokenMlp(5), "attention 'token_mlp' cannot read only the 1 visible patches"),
    ],
)
def test_a_module_that_needs_every_patch_is_refused_by_name(case, module, message):
    tzoo.register("attention", "token_mlp", module)
    with pytest.raises(TzooError, match=message):
        case("masked_image", {"model.attention": "token_mlp"})


@pytest.mark.parametrize("visible", [[[1, 0]] * 3, [[0, 16]] * 3, [[0, 1]], [[0.0, 1.0]] * 3])
def test_faulty_indices_are_refused(visible):
    with pytest.raises(TzooError, match="visible: expected"):
        build()(pixels(), visible=torch.tensor(visible))


def test_training_masks_follow_the_seed_and_held_out_ones_do_not(case):
    it = case("masked_image", {"model.patch_size": 2})
    for split, same in (("train", False), ("val", True)):
        first, second = (it.batch([0, 1, 2], split, seed) for seed in (1, 2))
        assert first["visible"].equal(second["visible"]) == same
        assert first["visible"].shape == (3, 4)
        assert not first["visible"][0].equal(first["visible"][1])
        both = torch.cat([first["visible"], first["hidden"]], 1)
        assert both.sort().values.equal(torch.arange(16).expand(3, -1))


def copy_vit_mae(theirs, ours):
    """Gives `ours` the weights of `theirs`, and returns what makes each of ours from theirs."""
    named = {
        "cls.weight": "vit.embeddings.cls_token",
        "stack.position.table.weight": "vit.embeddings.position_embeddings",
        "head.mask.weight": "decoder.mask_token",
        "head.stack.position.table.weight": "decoder.decoder_pos_embed",
        "stem.projection": "vit.embeddings.patch_embeddings.projection",
        "stack.norm": "vit.layernorm",
        "stack.blocks": "vit.layers",
        "head.embed": "decoder.decoder_embed",
        "head.stack.norm": "decoder.decoder_norm",
        "head.stack.blocks": "decoder.decoder_layers",
        "head.output": "decoder.decoder_pred",
    }
    in_layers = {
        "attention_norm": "layernorm_before",
        "attention.output": "attention.o_proj",
        "feedforward_norm": "layernorm_after",
        "feedforward.up": "mlp.fc1",
        "feedforward.down": "mlp.fc2",
    }

    def joined(name, read):
        start = next(it for it in named if name.startswith(it))
        other = named[start] + name.removeprefix(start)
        for old, new in in_layers.items():
            other = other.replace(old, new)
        parts = dict.fromkeys(other.replace("qkv", f"{it}_proj") for it in "qkv")
        found = torch.cat([read(theirs.get_parameter(part)) for part in parts])
        return found.view_as(ours.get_parameter(name))

    ours.load_state_dict({name: joined(name, torch.detach) for name in ours.state_dict()})
    return joined


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.recent_transformers
def test_loss_and_gradients_are_those_of_vit_mae(case, normalize):
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = ViTMAEConfig(
        **sizes | {"intermediate_size": 64, "image_size": 8, "patch_size": 2},
        **{"decoder_hidden_size": 8, "decoder_num_hidden_layers": 2},
        **{"decoder_num_attention_heads": 2, "decoder_intermediate_size": 32},
        **{"norm_pix_loss": normalize, "layer_norm_eps": 1e-5},
    )
    torch.manual_seed(0)
    theirs = ViTMAEForPreTraining(config).double().requires_grad_()
    for weight in theirs.parameters():
        weight.detach().normal_(std=0.3)
    head = {"type": "pixels", "dim": 8, "depth": 2, "heads": 2, "position": "learned"}
    model = {"model.depth": 2, "model.patch_size": 2, "model.channels": 3, "model.head": head}
    it = case("masked_image", model | {"task.normalize": normalize})
    ours, batch = it.model.double(), it.batch([0, 1, 2], "train") | {"pixel_values": pixels()}
    joined = copy_vit_mae(theirs, ours)

    noise = torch.ones(3, 16).scatter(1, batch["visible"], 0)  # it keeps the patches of least noise
    expected = theirs(pixels(), noise=noise)
    loss = it.task.loss(ours, batch, None) / it.task.count(batch)
    exact = {"rtol": 1e-9, "atol": 1e-11}
    torch.testing.assert_close(ours(pixels(), visible=batch["visible"]), expected.logits, **exact)
    torch.testing.assert_close(loss, expected.loss, **exact)
    records = it.task.records(ours, batch, None, None, True)
    assert it.task.summarize(records)["loss"] == pytest.approx(expected.loss.item(), rel=1e-9)
    (loss + expected.loss).backward()
    for name, weight in ours.named_parameters():
        torch.testing.assert_close(weight.grad, joined(name, lambda it: it.grad), **exact)


def test_losses_under_other_masks_are_not_ranked(sources):
    def question(**changes):
        family, task, data = sources["masked_image"]
        model = {"type": family, "dim": 16, "depth": 1, "patch_size": 2}
        setup = prepare(read_run({"model": model, "task": task, "data": data}, changes))
        return scoring_keys(setup, setup)["task"]

    assert question(**{"model.depth": 2}) == (usual := question())
    for change in ({"task.rate": 0.5}, {"task.normalize": False}, {"model.patch_size": 4}):
        assert question(**change) != usual


@pytest.mark.slow
def test_compiled_layers_are_not_compiled_again_for_another_mask():
    from torch._dynamo.utils import counters

    local = {"type": "neighbourhood", "size": 3}
    model = build(attention=["dense", local], position=["rotary_2d", "relative"]).float().train()
    masks = VISIBLE, VISIBLE.flip(0), VISIBLE.roll(1, 0)
    expected = [model(pixels(), visible=each) for each in masks]
    torch.compiler.reset()
    counters.clear()
    model.compile_blocks()
    with torch.compiler.set_stance("default", force_backend="eager"):
        for each, wanted in zip(masks, expected, strict=True):
            torch.testing.assert_close(model(pixels(), visible=each), wanted)
            assert counters["stats"]["unique_graphs"] == 3  # two kinds of layer, and the decoder's
