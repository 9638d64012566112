from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tzoo
from tzoo.analysis.conformance import refuse_leaks
from tzoo.blocks.feedforward import FeedForward, Mlp
from tzoo.blocks.norms import Norm
from tzoo.core.options import choose
from tzoo.models.decoder import Decoder


class Convolution(nn.Module):
    def __init__(self, dim, ahead=1):
        super().__init__()
        self.convolution, self.ahead = nn.Conv1d(dim, dim, 3, groups=dim), ahead
        nn.init.zeros_(self.convolution.weight)  # so that a fresh model shows no leak

    def forward(self, x, context=None):
        return x + self.convolution(F.pad(x.mT, (2 - self.ahead, self.ahead))).mT


class ConvolvedFeedForward(FeedForward):
    ahead: int = 1
    only_dim: int | None = None

    def build(self, stack):
        assert self.only_dim in (None, stack.dim)
        return Convolution(stack.dim, self.ahead)


class ConvolvedNorm(Norm):
    def build(self, dim, bias):
        return Convolution(dim)


class ConvolvedDecoder(Decoder):
    def assemble(self):
        model = super().assemble()
        model.stack.norm = Convolution(self.dim)
        return model


class Harmless(Mlp):
    pass


class Single(nn.LayerNorm):
    """It runs in float32 only, and adds noise even in evaluation."""

    def forward(self, x):
        return super().forward(x.float()) + 0.01 * torch.randn_like(x)


class SingleNorm(Norm):
    def build(self, dim, bias):
        return Single(dim)


@pytest.fixture(autouse=True)
def parts():
    tzoo.add_registry(Path(__file__).with_name("broken") / "registry.yaml")
    tzoo.register("feedforward", "convolved", ConvolvedFeedForward)
    tzoo.register("feedforward", "harmless", Harmless)
    tzoo.register("norm", "convolved_norm", ConvolvedNorm)
    tzoo.register("norm", "single", SingleNorm)
    tzoo.register("model", "convolved_decoder", ConvolvedDecoder)


def check(type="decoder", **options):
    refuse_leaks(choose("model", {"type": type, **options}))


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ({"type": "gpt2", "feedforward": "convolved"}, "feedforward 'convolved'"),
        ({"feedforward": ["harmless"] * 7 + ["convolved"], "depth": 8}, "feedforward 'convolved'"),
        ({"feedforward": {"type": "convolved", "only_dim": 48}, "dim": 48}, "feedforward"),
        ({"norm": "convolved_norm", "feedforward": "harmless"}, "norm 'convolved_norm'"),
        ({"attention": {"type": "prefix", "length": 200}, "norm": "convolved_norm"}, "norm"),
        ({"attention": ["dense", "peeks_ahead"]}, "attention 'peeks_ahead'"),
        ({"type": "seq2seq", "decoder": {"feedforward": "convolved"}}, "feedforward"),
        ({"type": "convolved_decoder", "feedforward": "harmless"}, "model 'convolved_decoder'"),
    ],
)
def test_whatever_sees_the_future_is_named(options, culprit):
    with pytest.raises(tzoo.TzooError, match=f"^{culprit}[ '\\w]{{0,17}} sees later tokens"):
        check(**options)


def test_what_is_read_is_judged_by_the_model_that_uses_the_part():
    with pytest.raises(tzoo.TzooError, match="'convolved' depends on padding"):
        check("encoder", feedforward="convolved")
    with pytest.raises(tzoo.TzooError, match="'ignores_documents' sees other documents"):
        check(attention="ignores_documents")
    check("vit", feedforward="convolved", num_classes=3)


@pytest.mark.parametrize(
    "options",
    [
        {"feedforward": ["harmless", "moe"], "attention": "prefix"},
        {"type": "encoder", "feedforward": "harmless", "hops": 2, "graph": "full"},
        {"type": "dual_encoder", "feedforward": "harmless"},
        {"type": "vit", "stem": "batch_norm_stem", "num_classes": 3},
        {"norm": "single"},
    ],
)
def test_sound_parts_pass_and_the_seed_is_left_alone(options):
    before = torch.get_rng_state()
    check(**options)
    assert torch.get_rng_state().equal(before)


def test_a_part_that_raises_is_not_taken_to_be_sound():
    with pytest.raises(tzoo.TzooError, match=r"cannot be checked.*IndexError at .*faults.py"):
        check(feedforward="raises", dim=16)
