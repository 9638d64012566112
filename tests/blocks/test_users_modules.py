"""Modules as their authors write them work, and mistakes in them name the part."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tzoo
from tzoo.blocks.heads import Head, Readout
from tzoo.blocks.modifiers import Modifier
from tzoo.models.transfer import skeleton

IDS = torch.randint(11, (2, 9), generator=torch.Generator().manual_seed(0))


def build(family="decoder", **options):
    return tzoo.build(family, vocab_size=11, dim=16, heads=2, depth=1, **options).eval()


def feedforward(make, **options):
    tzoo.register("feedforward", "mine", lambda dim: make(dim))
    return build(feedforward="mine", **options)


def inner(model, branch="feedforward"):
    return getattr(model.stack.blocks[0], branch).module


WRITES = {
    "a new parameter": lambda it: setattr(it, "weight", nn.Parameter(torch.eye(16))),
    "a new draw": lambda it: it.weight.data.normal_(0, 1e-4),
    "a copy": lambda it: it.weight.data.copy_(torch.eye(16)),
    "a factor": lambda it: it.weight.data.mul_(1e-3),
    "new data": lambda it: setattr(it.weight, "data", torch.eye(16)),
    "nn.init": lambda it: nn.init.orthogonal_(it.weight),
    "part of the bias": lambda it: it.bias.data[:4].fill_(3),
}


@pytest.mark.parametrize("write", WRITES)
def test_first_values_stay_however_they_were_set(write):
    name, seen = "bias" if "bias" in write else "weight", SimpleNamespace()

    def make(dim):
        own, plain = nn.Linear(dim, dim), nn.Linear(dim, dim)
        WRITES[write](own)
        seen.values = getattr(own, name).clone()
        return nn.Sequential(own, plain, copy.deepcopy(plain), nn.Linear(dim, dim))

    own, *others, _ = inner(feedforward(make, init={"type": "normal", "std": 5}))
    assert getattr(own, name).equal(seen.values)
    assert all(it.weight.std() > 3 and not it.bias.any() for it in others)


class Shared(nn.Module):
    def __init__(self, dim, whole: bool = False):
        super().__init__()
        self.a = nn.Linear(dim, dim)
        self.b = self.a if whole else nn.Linear(dim, dim)
        self.b.weight = self.a.weight

    def forward(self, x):
        return self.b(self.a(x).relu())


@pytest.mark.parametrize("whole", [False, True])
def test_shared_weights_are_saved_and_load_still_tied(whole, tmp_path):
    model = feedforward(lambda dim: Shared(dim, whole))
    tzoo.save(model, tmp_path / "model")
    loaded = tzoo.load(tmp_path / "model")
    assert inner(loaded).a.weight is inner(loaded).b.weight
    assert loaded(IDS).equal(model(IDS))


class Reading(nn.Linear):
    def __init__(self, dim, own):
        super().__init__(dim, dim)
        self.rates = [x.item() for x in torch.linspace(0, 0.1, 3)]
        self.top = self.weight.max().item() if own else None


@pytest.mark.parametrize("own", [False, True])
def test_a_constructor_may_read_values(own, tmp_path):
    model = feedforward(lambda dim: Reading(dim, own))
    before = torch.get_rng_state()
    assert all(weight.is_meta for weight in skeleton(model.options).parameters())
    assert torch.get_rng_state().equal(before)
    tzoo.save(model, tmp_path / "model")
    assert tzoo.load(tmp_path / "model")(IDS).equal(model(IDS))


@pytest.mark.parametrize("family", ["decoder", "encoder"])
def test_torchs_multihead_attention_equals_the_built_in_one(family):
    tzoo.register("attention", "mha", nn.MultiheadAttention)
    options = {"position": "learned", "init": {"type": "normal", "std": 0.5}}
    ours, theirs = build(family, **options), build(family, attention="mha", **options)
    state = {name: it for name, it in ours.state_dict().items() if ".attention." not in name}
    theirs.load_state_dict(state, strict=False)
    attention, mha = ours.stack.blocks[0].attention, inner(theirs, "attention")
    assert mha.in_proj_weight.std().item() == pytest.approx(0.5, rel=0.15)
    mha.in_proj_weight.data, mha.out_proj = attention.qkv.weight.data, attention.output
    torch.testing.assert_close(theirs(IDS), ours(IDS), atol=1e-4, rtol=1e-4)


class Fourier(nn.Module):
    encoders_only = True

    def forward(self, x):
        return torch.fft.fft2(x).real / x.shape[1]


class Spatial(nn.Module):
    def __init__(self, causal, max_length: int = 512):
        super().__init__()
        self.weight, self.causal = nn.Parameter(torch.zeros(max_length, max_length)), causal

    def forward(self, x):
        weight = self.weight[: x.shape[1], : x.shape[1]]
        return (weight.tril() if self.causal else weight) @ x


def test_a_mixer_for_encoders_is_not_checked_or_built_in_a_decoder():
    tzoo.register("attention", "fourier", Fourier)
    report = tzoo.check("fourier", only=["future", "packing"], length=8)
    assert [it.status for it in report.outcomes] == ["inapplicable", "passed"]
    with pytest.raises(tzoo.TzooError, match=r"'fourier' cannot be used here: .* both directions"):
        build(attention="fourier")


def test_the_model_fills_max_length_and_is_limited_by_it():
    tzoo.register("attention", "spatial", Spatial)
    assert tzoo.check("spatial", only="future", length=20)
    model = build(attention="spatial", max_length=24)
    assert len(inner(model, "attention").weight) == model.options.length_limit == 24


MISTAKES = [
    ("heads", lambda _, heads, x, context: heads[..., :3], r"returns .*\(1, 2, 7, 3\)"),
    ("heads", lambda _, heads, context: heads, r"raised TypeError.*take \(heads, x, context\)"),
    ("qkv", lambda _, q, k, v, context: v, r"returns a tensor.*return \(a tensor"),
    ("scores", lambda _, scores, q, k, head: None, "returns None"),
    ("attention_output", lambda _, x, context: None, "returns None"),
    ("attention_output", lambda _, x, context: x.mean(-1, True), r"returns .*\(1, 7, 1\)"),
    ("feedforward_input", lambda _, x, context: F.linear(x, x[0].T), "raised RuntimeError"),
]


@pytest.mark.parametrize(("point", "forward", "message"), MISTAKES)
def test_a_modifiers_mistake_is_named_when_it_is_built(point, forward, message, monkeypatch):
    class Mistaken(Modifier):
        points = (point,)

        def build(self, stack, point):
            return type("Module", (nn.Module,), {"forward": forward})()

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tzoo.register("modifier", "mistaken", Mistaken)
    with pytest.raises(tzoo.TzooError, match=f"^modifier 'mistaken' at {point} {message}"):
        build(modifiers="mistaken")


def test_plain_modules_that_take_other_inputs_are_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tzoo.register("norm", "batch", nn.BatchNorm1d)
    with pytest.raises(tzoo.TzooError, match=r"^norm 'batch' raised .*channels last"):
        build(norm="batch")
    with pytest.raises(tzoo.TzooError, match=r"^feedforward 'mine' raised TypeError.*take \(x\)"):
        feedforward(lambda dim: nn.Bilinear(dim, dim, dim))


class Maximum(Readout):
    def __init__(self, dim, classes):
        super().__init__()
        self.output = nn.Linear(dim, classes)

    def pool(self, hidden, tokens):
        return hidden.where(tokens.real[:, 0, :, None], -1e4).amax(1)


class MaxPooling(Head):
    def build(self, sizes):
        return Maximum(sizes.stack.dim, sizes.classes())


def test_predict_reads_a_users_head(tmp_path):
    tzoo.register("head", "maximum", MaxPooling)
    rows = (f"item {n},{'ab'[n % 2]}\n" for n in range(40))
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(rows))
    data = {"type": "table", "train": str(tmp_path / "rows.csv"), "tokenizer": "char"}
    model = {"type": "encoder", "dim": 16, "depth": 1, "head": "maximum"}
    run = {"model": model, "task": "classification", "data": data, "train": {"steps": 1}}
    model = tzoo.build(run).eval()
    assert isinstance(model.head, Maximum)
    (found,) = tzoo.predict(model, ["item 3"])
    assert found["probabilities"].keys() == {"a", "b"}
