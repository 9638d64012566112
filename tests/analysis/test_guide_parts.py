"""Takes each worked example from the guide, and holds it against a plain formula."""

import re
from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import tzoo
from tzoo.analysis.conformance import cases
from tzoo.analysis.conformance.subjects import BLOCK_KINDS
from tzoo.blocks.cache import Cache
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.core.shipped import ROOT

PAGES = ("extending", "parts")
GUIDE = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in PAGES)
CELLS = {
    found.groups(): code
    for code in re.findall(r"^```python\n(.*?)^```", GUIDE, re.S | re.M)
    if (found := re.search(r'^tzoo.register\("(\w+)", "(\w+)"', code, re.M))
}
BLOCKS = [f"{kind}/{name}" for kind, name in CELLS if kind in BLOCK_KINDS]
MODIFIERS = ["my_gate", {"type": "my_cap", "limit": 0.5}, "my_value_residual", "my_convolution"]
FIVE = {"modifiers": MODIFIERS, "block": "my_sandwich"}
SMALL_PATTERNS = {
    "sliding_window": {"window": 9},
    "longformer": {"window": 9, "global_tokens": 2},
    "bigbird": {"block_size": 8},
    "lsh": {"buckets": 4, "window": 8},
    "neighbourhood": {"size": 3},
    "prefix": {"length": 7},
    "top_k": {"k": 5},
    "segment_memory": {"segment": 8, "memory": 8},
}
PATTERNS = [
    {"type": name, **SMALL_PATTERNS.get(name, {})}
    for name, entry in registry.entries("attention").items()
    if entry.built_in and choose("attention", name).attention_mask
]
SIZES = {"dim": 16, "heads": 2, "depth": 3, "position": "none"}


@pytest.fixture(autouse=True)
def cells():
    for code in CELLS.values():
        exec(code, {"__name__": "__main__"})


def test_every_kind_has_a_worked_example():
    assert {kind for kind, _ in CELLS} == set(registry.kinds())


def test_modifiers_and_the_block_take_25_lines_at_most():
    lines = [code.count("\n") for (kind, _), code in CELLS.items() if kind in ("modifier", "block")]
    assert len(lines) == 5 and max(lines) <= 25


@pytest.mark.parametrize("name", BLOCKS)
def test_each_example_passes_the_checks_in_one_family(name):
    for case in cases(name, skip=["compile", "coordinates", "cuda", "subquadratic"], length=12):
        assert replace(case, subjects=case.subjects[:1]).run().status in ("passed", "inapplicable")


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCKS)
def test_each_example_passes_every_check_on_long_inputs(name):
    assert tzoo.check(name)


def randomized(model):
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    return model.double().eval()


def by_formula(stack, x, masks, shared_keys):
    """A sandwich of gated, capped attention with a value residual, behind convolutions."""
    first_values = None
    for layer, mask in zip(stack.blocks, masks, strict=True):
        weights = dict(layer.named_parameters())

        def apply(function, name, x, *sizes, weights=weights):
            return function(x, *sizes, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

        def entering(branch, x, weights=weights):
            x = apply(F.layer_norm, f"{branch}_norm", x, [16])
            taps = weights[f"modifiers.{branch}_input.my_convolution.taps"]
            return x + F.conv1d(F.pad(x.mT, (3, 0)), taps.T[:, None], groups=16).mT

        h = entering("attention", x)
        projected = apply(F.linear, "attention.qkv", h).unflatten(-1, (-1, 8)).transpose(1, 2)
        q, *keys, v = projected.split(2, 1)
        k = shared_keys(q) if shared_keys else keys[0]
        if first_values is None:
            first_values = v
        scores = 0.5 * torch.tanh(q @ k.mT / 8**0.5 / 0.5)
        heads = scores.where(mask, -torch.inf).softmax(-1) @ ((v + first_values) / 2)
        gates = apply(F.linear, "attention.modifiers.heads.my_gate.gate", h).sigmoid()
        update = apply(F.linear, "attention.output", heads.transpose(1, 2).flatten(2) * gates)
        x = x + apply(F.layer_norm, "norms.0", update, [16])
        h = F.gelu(apply(F.linear, "feedforward.up", entering("feedforward", x)))
        x = x + apply(F.layer_norm, "norms.1", apply(F.linear, "feedforward.down", h), [16])
    return stack.norm(x)


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern["type"])
def test_the_five_parts_together_follow_their_formulas_under_every_pattern(pattern):
    options = {"attention": pattern, "head": "none", **SIZES, **FIVE}
    if choose("attention", pattern).needs_grid:
        model, given = tzoo.build("vit", image_size=72, **options), torch.randn(2, 3, 72, 72)
    else:
        model, given = tzoo.build("decoder", vocab_size=50, **options), torch.randint(50, (2, 300))
    randomized(model)
    with tzoo.record(model, "weights", "embedding") as values:
        model(given)
    masks = [values[f"stack.{layer}.attention.weights"] > 0 for layer in range(3)]
    shared_keys = (lambda q: F.rms_norm(q, [8], eps=1e-6)) if pattern["type"] == "lsh" else None
    wanted = by_formula(model.stack, values["stack.embedding"], masks, shared_keys)
    torch.testing.assert_close(model(given), wanted)


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern["type"])
@pytest.mark.slow
def test_the_five_parts_together_pass_the_checks_under_every_pattern(pattern):
    family = "vit" if choose("attention", pattern).needs_grid else "decoder"
    only = ["kernels", "future", "padding", "packing", "cache", "checkpointing"]
    assert tzoo.check(
        f"model/{family}", options={"attention": pattern, **FIVE}, only=only, length=19
    )


def test_scaled_branches_are_standard_ones_with_smaller_last_maps():
    sizes = SIZES | {"vocab_size": 11, "depth": 4, "bias": False}
    scaled = tzoo.build("decoder", parametrization="my_scaled_branches", **sizes)
    standard, ids = tzoo.build("decoder", **sizes), torch.randint(11, (2, 5))
    halved = ("attention.output.weight", "feedforward.down.weight")
    weights = scaled.state_dict().items()
    standard.load_state_dict({k: v / 2 if k.endswith(halved) else v for k, v in weights})
    torch.testing.assert_close(scaled(ids), standard(ids))


def test_the_latent_projection_caches_its_latents_only():
    def cached(**options):
        model, cache = tzoo.build("decoder", vocab_size=9, dim=64, **options).eval(), Cache()
        with torch.no_grad():
            model(torch.zeros(1, 32, dtype=torch.long), cache=cache)
        return cache.nbytes

    assert cached(projection="my_latent") == pytest.approx(cached() * 16 / 128, rel=0.2)


def test_the_parts_of_a_run_train_together(tmp_path):
    rate = {"optimizer": "my_nadam", "schedule": {"type": "my_square_root", "warmup": 0}}
    run = {
        "model": {"type": "my_shortcut", "dim": 16, "depth": 1, "feedforward": "my_sparse_mlp"},
        "task": {"type": "my_z_loss", "weight": 1, "metrics": ["loss", "my_all_right"]},
        "data": {"type": "copy", "length": 16, "val": 8},
        "train": {"steps": 4, "batch_size": 4, "precision": "32-true", **rate},
    }
    result = tzoo.train(run, tmp_path / "run", progress=False)
    log = pd.read_csv(tmp_path / "run" / "metrics.csv").dropna(subset="lr")
    assert log["lr"].tolist() == pytest.approx(
        [1e-3 * (1 - (n / 4) ** 0.5) for n in range(4)], 1e-3
    )
    # A new model's logits are near 0, so both its loss and their logsumexp are log(vocabulary).
    uniform = result.metrics["val/loss"]
    assert log["train/loss"].iloc[0] == pytest.approx(uniform + uniform**2, rel=0.1)
    assert result.metrics["val/my_all_right"] == 0


def test_the_data_source_tokenizer_and_recipe_serve_a_teacher_and_its_student(tmp_path):
    for split, rows in {"train": range(32), "val": range(32, 40)}.items():
        lines = (f"__label__{'ab'[n % 2]} {['bad', 'fine'][n % 2]} film {n}\n" for n in rows)
        (tmp_path / split).write_text("".join(lines))
    run = {
        "model": {"type": "encoder", "dim": 16, "depth": 2},
        "task": "classification",
        "data": {"type": "my_fasttext", "train": tmp_path / "train", "val": tmp_path / "val"},
        "train": {"steps": 30, "batch_size": 8, "optimizer": {"type": "adamw", "lr": 0.01}},
    }
    result = tzoo.train(run, tmp_path / "teacher", {"data.tokenizer": "my_words"}, progress=False)
    assert result.metrics["val/accuracy"] == 1
    assert len(tzoo.load(tmp_path / "teacher").tokenizer.encode("fine film", framed=False)) == 2
    taught = {"type": "distillation", "task": "classification", "recipe": "my_hint"}
    run["task"] = taught | {"teacher": str(tmp_path / "teacher")}
    result = tzoo.train(run, tmp_path / "student", {"model.dim": 8}, progress=False)
    assert result.metrics["val/accuracy"] == 1
