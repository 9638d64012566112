from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tzoo
from tzoo import TzooError
from tzoo.analysis.conformance import cases
from tzoo.blocks.layers.base import Block, Layer
from tzoo.blocks.parametrization import MuP, Parametrization
from tzoo.core.options import choose
from tzoo.training.config import read_run

MUP = {"type": "decoder", "vocab_size": 50, "parametrization": "mup"}


def groups_by_name(model, optimizer):
    groups = choose("optimizer", optimizer).build(model).param_groups
    found = {parameter: group for group in groups for parameter in group["params"]}
    return {name: found[parameter] for name, parameter in model.named_parameters()}


def coordinate_check(name, **options):
    (case,) = cases(name, only="coordinates", options=options)
    return case.run()


def test_the_model_is_the_papers_formula():
    sizes = {"dim": 32, "heads": 2, "depth": 2, "position": "none", "bias": False}
    model = tzoo.build(MUP | sizes).double().eval()
    ids, table = torch.randint(50, (2, 9)), model.embedding.table.weight
    x = table[ids]
    for layer in model.stack.blocks:
        qkv = layer.attention_norm(x) @ layer.attention.qkv.weight.T
        q, k, v = qkv.view(2, 9, 3, 2, 16).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=64**0.5 / 16)
        x = x + 1 / 2 * layer.attention.output(heads.transpose(1, 2).flatten(2))
        x = x + 1 / 2 * layer.feedforward(layer.feedforward_norm(x), None)
    logits = 256 / 32 * model.stack.norm(x) @ table.T
    torch.testing.assert_close(model(ids), logits)
    loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten(), reduction="sum")
    torch.testing.assert_close(model.loss(input_ids=ids, targets=ids), loss)


@pytest.mark.parametrize(
    ("init", "table", "matrix"), [("normal", 0.02, 0.02), ("xavier", 1 / 16, 1 / 16)]
)
@pytest.mark.parametrize("dim", [64, 512])
def test_first_values_are_those_of_the_base_size_scaled_by_fan_in(init, table, matrix, dim):
    model = tzoo.build(MUP | {"dim": dim, "depth": 1, "init": init, "head": {"tied": False}})
    wanted = {
        model.embedding.table: table,
        model.head.output: matrix,
        model.stack.blocks[0].attention.qkv: matrix * (256 / dim) ** 0.5,
    }
    for module, deviation in wanted.items():
        assert module.weight.std().item() == pytest.approx(deviation, rel=0.02)


def test_rates_follow_fan_in_and_decay_takes_the_same_share():
    model = tzoo.build(MUP | {"dim": 64, "depth": 8, "head": {"tied": False}})
    groups = groups_by_name(model, {"type": "adamw", "lr": 0.01, "weight_decay": 0.1})
    for name, parameter in model.named_parameters():
        hidden = parameter.ndim == 2 and ".blocks." in name
        assert groups[name]["lr"] == pytest.approx(2.56 / parameter.shape[-1] if hidden else 0.01)
        share = groups[name]["lr"] * groups[name]["weight_decay"]
        assert share == pytest.approx(0.001 if parameter.ndim == 2 else 0)


@pytest.mark.parametrize("dim", [32, 128])
def test_muons_update_has_the_spectral_norm_of_the_root_of_fan_out_over_fan_in(dim):
    model = tzoo.build(MUP | {"dim": dim, "depth": 1, "heads": 2})
    optimizer = choose("optimizer", {"type": "muon", "lr": 0.01}).build(model)
    maps = [it for it in model.stack.blocks[0].feedforward.modules() if isinstance(it, nn.Linear)]
    before = [it.weight.detach().clone() for it in maps]
    model(torch.randint(50, (4, 16))).square().sum().backward()
    optimizer.step()
    for module, old in zip(maps, before, strict=True):
        wanted = 0.01 * (module.out_features / module.in_features) ** 0.5
        norm = torch.linalg.matrix_norm(module.weight - old, 2).item()
        assert norm == pytest.approx(wanted, rel=0.25)  # Newton-Schulz is that inexact


def test_the_standard_parametrization_keeps_one_rate():
    model = tzoo.build({"type": "decoder", "vocab_size": 50, "dim": 32})
    groups = groups_by_name(model, {"type": "adamw", "lr": 0.01}).values()
    assert {(group["lr"], group["eps"]) for group in groups} == {(0.01, 1e-8)}


def test_an_optimizer_without_a_rule_is_refused():
    run = {"model": MUP, "task": "causal_lm", "data": "recall", "train": {"optimizer": "sgd"}}
    with pytest.raises(TzooError, match="mup has no rule for the rates of sgd"):
        read_run(run)


@pytest.mark.parametrize(
    "named_again", [{}, *({"parametrization": it} for it in ("mup", {"type": "mup"}))]
)
def test_trained_layers_keep_their_meaning_when_loaded(tmp_path, named_again):
    model = tzoo.build(MUP | {"dim": 16, "heads": 2, "depth": 3}).eval()
    tzoo.save(model, tmp_path / "model")
    shallow, ids = tzoo.load(tmp_path / "model", depth=1, **named_again), torch.randint(50, (1, 5))
    with tzoo.record(model, "0.hidden") as deep, tzoo.record(shallow, "0.hidden") as kept:
        model(ids), shallow(ids)
    torch.testing.assert_close(kept["stack.0.hidden"], deep["stack.0.hidden"])
    for other in ("standard", {"base_dim": 7}, {"base_head_dim": 7}, {"base_depth": 7}):
        with pytest.raises(TzooError, match="another parametrization"):
            tzoo.load(tmp_path / "model", parametrization=other)


@pytest.mark.parametrize("other", ["standard", {"type": "mup", "base_dim": 7}])
def test_a_student_is_not_copied_from_a_teacher_of_another_parametrization(tmp_path, other):
    model = {"type": "decoder", "dim": 16, "heads": 2, "depth": 2, "parametrization": "mup"}
    run = {"model": model, "task": "causal_lm", "data": {"type": "copy", "length": 8, "val": 4}}
    tzoo.save(tzoo.build(run), teacher := tmp_path / "teacher")
    task = {"type": "distillation", "task": "causal_lm", "teacher": teacher, "recipe": "distilbert"}
    assert tzoo.build(run | {"task": task, "model": model | {"depth": 1}})
    with pytest.raises(TzooError, match="mean something else"):
        tzoo.build(run | {"task": task, "model": model | {"parametrization": other}})


class Gru(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gru = nn.GRU(dim, dim, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


class FixedSpread(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.up, self.down = (nn.Parameter(0.02 * torch.randn(dim, dim)) for _ in range(2))

    def forward(self, x):
        return x @ self.up @ self.down


class UnscaledLayer(Layer):
    def branches(self, x, context):
        for name in self.branch_names:
            x = x + self.branch(name, self.norm(name)(x), context)
        return x


class Unscaled(Block):
    def build(self, stack):
        return UnscaledLayer(stack)


@pytest.mark.parametrize(
    ("kind", "part", "message"),
    [
        ("attention", Gru, ""),
        ("feedforward", FixedSpread, "at dim 32 to"),
        ("block", Unscaled, "residual stream grows from"),
    ],
)
def test_the_coordinate_check_judges_users_parts(kind, part, message):
    tzoo.register(kind, "mine", part)
    outcome = coordinate_check(f"{kind}/mine")
    assert outcome.status == ("failed" if message else "passed")
    assert message in outcome.message


@pytest.mark.parametrize("rule", ["rate_factor", "readout_scale", "branch_scale", "draw"])
def test_the_coordinate_check_misses_no_rule(rule):
    class Lacking(MuP):
        transfers_rates: ClassVar[bool] = True

    setattr(Lacking, rule, getattr(Parametrization, rule))
    tzoo.register("parametrization", "lacking", Lacking)
    assert coordinate_check("parametrization/lacking").status == "failed"
