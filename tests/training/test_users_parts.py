"""Runs with a user's parts: what is refused first, and what survives training and saving."""

import sys

import pytest
import torch
from torch import nn

import tzoo
from tzoo.blocks.modifiers import Modifier
from tzoo.cli import running
from tzoo.core.options import choose


@pytest.fixture
def run(tmp_path):
    (tmp_path / "input.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(99)))
    text = {"type": "text", "train": str(tmp_path / "input.txt"), "val": 0.1, "length": 16}
    return {
        "model": {"type": "decoder", "dim": 16, "depth": 1, "heads": 2},
        "task": "causal_lm",
        "data": text | {"tokenizer": "char"},
        "train": {"steps": 3, "batch_size": 4, "precision": "32-true", "accelerator": "cpu"},
    }


class Ahead(nn.Module):
    """Its map starts at zero, so a new model shows no leak."""

    def __init__(self, dim):
        super().__init__()
        self.output = nn.Linear(dim, dim, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, x, context=None):
        return x + self.output(x.roll(-1, 1))


class Behind(nn.Module):
    def forward(self, x, context):
        return x + nn.functional.pad(x, (0, 0, 1, -1))


class Shift(Modifier):
    points = ("feedforward_input",)
    ahead: bool = True

    def build(self, stack, point):
        return Ahead(stack.dim) if self.ahead else Behind()


@pytest.mark.parametrize("key", ["attention", "modifiers"])
def test_a_part_that_sees_the_future_is_refused_before_the_first_step(run, key, tmp_path):
    tzoo.register("attention", "ahead", Ahead)
    tzoo.register("modifier", "ahead", Shift)
    run["model"][key], out = "ahead", tmp_path / "out"
    (file := tmp_path / "run.yaml").write_text(str(run))
    for start in (tzoo.train, lambda _, out: running.train(str(file), out=out)):
        with pytest.raises(tzoo.TzooError, match="'ahead' sees later tokens"):
            start(run, out)
    with pytest.raises(tzoo.TzooError, match="'ahead' sees later tokens"):
        tzoo.build_lightning(run)
    assert not out.exists()


def test_a_part_that_reads_other_documents_trains_with_a_notice(run, tmp_path):
    tzoo.register("modifier", "behind", Shift)
    run["model"]["modifiers"] = {"type": "behind", "ahead": False}
    notices = tzoo.train(run, tmp_path / "out", progress=False).notices
    assert any(it.kind == "leak" and "'behind' sees other documents" in it.text for it in notices)


class Oscillator(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(dim, dim, dtype=torch.cfloat) / dim)
        self.register_buffer("phase", torch.randn(dim, dtype=torch.cfloat))
        self.rates = [x.item() for x in torch.linspace(0, 0.1, 3)]

    def forward(self, x):
        return ((x * self.phase) @ self.mix).cumsum(1).imag.to(x.dtype)


@pytest.mark.parametrize(
    "train",
    [{}, {"optimizer": "muon"}, {"precision": "bf16-true"}],
    ids=str,
)
def test_complex_weights_are_trained_scored_and_loaded(run, train, tmp_path):
    tzoo.register("attention", "oscillator", Oscillator)
    run["model"]["attention"] = "oscillator"
    run["train"] |= train
    first = tzoo.build(run).stack.blocks[0].attention.module
    result = tzoo.train(run, tmp_path / "out", progress=False)
    last = result.model.stack.blocks[0].attention.module
    assert last.phase.equal(first.phase) and not last.mix.imag.equal(first.mix.imag)
    assert (last.mix - first.mix).abs().max() < 0.02
    loss = tzoo.evaluate(tmp_path / "out")["val/loss"]
    assert loss == pytest.approx(result.metrics["val/loss"], rel=1e-2)


def test_complex_weights_that_no_file_can_hold_are_refused_first(run, tmp_path):
    tzoo.register("attention", "oscillator", Oscillator)
    run["model"]["attention"] = "oscillator"
    with pytest.raises(tzoo.TzooError, match="cannot hold complex128"):
        tzoo.train(run, tmp_path / "out", {"train.precision": "64-true"})
    with pytest.raises(tzoo.TzooError, match="cannot hold complex128"):
        tzoo.save(tzoo.build(run).double(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_complex_weights_pass_the_checks_and_are_described(run):
    from tzoo.analysis.cost.describe import describe
    from tzoo.training.any_config import read_config

    tzoo.register("attention", "oscillator", Oscillator)
    assert tzoo.check("oscillator", only=["kernels", "gradients", "saving", "bf16"], length=6)
    assert describe(read_config(run, {"model.attention": "oscillator"}), None).figures


def test_a_class_keeps_its_name_when_its_module_is_imported_twice(tmp_path, monkeypatch):
    """As in a worker, which loads the registry and then a job that names the plain module."""
    source = "from tzoo.blocks.patterns.dense import Dense\nclass Twice(Dense): pass"
    (tmp_path / "twice.py").write_text(source)
    (tmp_path / "registry.yaml").write_text("attention: {twice: {target: 'twice:Twice'}}")
    tzoo.add_registry(tmp_path / "registry.yaml")
    first = choose("attention", "twice")
    monkeypatch.syspath_prepend(tmp_path)
    second = __import__("twice").Twice()
    try:
        assert type(second) is not type(first) and second.dump() == first.dump()
    finally:
        del sys.modules["twice"]
