"""A module that knows nothing of tzoo is checked, costed and compared as a built-in one is."""

import json
import subprocess
import sys

import jsonschema
import pytest
import torch

import tzoo
from tzoo.analysis.cost.counting import run_cost
from tzoo.analysis.reference.schema import run_schema
from tzoo.blocks.hooks import tokenwise_hook
from tzoo.training.config import read_run
from tzoo.training.setup import prepare

NOTEBOOK = """
import torch, tzoo
from torch import nn
from torch.nn import functional as F
from tzoo.blocks.patterns.base import Pattern
from tzoo.blocks.patterns.dense import Dense
from tzoo.blocks.mixer import Mixer
from x_transformers import Attention

class Gru(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gru = nn.GRU(dim, dim, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]

class Rewritten(nn.Module):
    def __init__(self, dim, heads, causal):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv, self.output = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.output(heads.transpose(1, 2).flatten(2))

class Rotating(Rewritten):
    def forward(self, x, context):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mask = context.plan(Dense()).mask
        heads = F.scaled_dot_product_attention(context.rotate(q), context.rotate(k), v, mask)
        return self.output(heads.transpose(1, 2).flatten(2))

class RewrittenMixer(Mixer):
    subquadratic = property(lambda self: False)

    def build(self, stack):
        return Rotating(stack.dim, stack.heads, stack.causal)

class Near(Pattern):
    window: int = 4

    def allows(self, q, k, causal):
        return (q.position - k.position).abs() < self.window

for name, target in {"gru": Gru, "theirs": Attention, "rewritten": Rewritten, "near": Near}.items():
    tzoo.register("attention", name, target)
tzoo.register("attention", "rewritten_mixer", RewrittenMixer)
"""
COMPARING = """
import json, sys
everything = {"model.attention": ["gru", "theirs", "near"]}
variants = {
    "dense": {},
    "rewritten": {"model.attention": "rewritten"},
    "one": everything,
    "two": everything | {"train.devices": 2},
}
experiment = {"base": json.loads(sys.argv[1]), "variants": variants, "seeds": 1}
found = tzoo.compare(experiment, "out", progress=False)
assert not found.failures, found.failures
print(json.dumps({it["name"]: it["mean"] for it in found.variants}))
"""


@pytest.fixture(autouse=True)
def notebook():
    exec(NOTEBOOK, {"__name__": "__main__"})


@pytest.fixture
def base(tmp_path):
    lines = (f"{n} times {n} is {n * n}{' indeed' * (n % 5)}.\n" for n in range(200))
    (tmp_path / "input.txt").write_text("".join(lines))
    text = {"type": "text", "train": str(tmp_path / "input.txt"), "val": 0.1}
    return {
        "model": {"type": "decoder", "dim": 32, "depth": 3, "heads": 2, "position": "learned"},
        "task": "causal_lm",
        "data": text | {"length": 64},
        "train": {"steps": 12, "batch_size": 4, "precision": "32-true", "accelerator": "cpu"},
    }


@pytest.mark.parametrize("name", ["gru", "theirs", "rewritten"])
def test_it_passes_the_checks_for_leaks_and_decoding(name):
    only = ["future", "padding", "packing", "cache"]
    assert len(tzoo.check(name, only=only, length=14).having("passed")) == 4


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"data.documents": "lines"},
        {"model.type": "encoder", "task": "masked_lm", "model.dim": 512, "data.length": 128},
    ],
    ids=["causal", "packed", "large enough to skip tokens"],
)
@pytest.mark.parametrize("rewritten", ["rewritten", "rewritten_mixer"])
def test_dense_attention_rewritten_has_its_flops(base, changes, rewritten):
    base["model"]["type"] = changes.get("model.type", "decoder")
    runs = (read_run(base, changes | {"model.attention": name}) for name in ("dense", rewritten))
    dense, own = (run_cost(prepare(run)) for run in runs)
    assert own.flops_per_token == pytest.approx(dense.flops_per_token, rel=0.001)
    assert own.attention_share == pytest.approx(dense.attention_share) and not own.uncounted


@pytest.mark.parametrize(
    ("rewritten", "position"), [("rewritten", "learned"), ("rewritten_mixer", "rotary")]
)
def test_the_rewrite_starts_with_the_same_weights_and_skips_the_same_tokens(rewritten, position):
    ids, targets = torch.randint(50, (16, 64)), torch.zeros(16, dtype=torch.long)
    real = torch.arange(64) < torch.arange(4, 68, 4)[:, None]
    found = []
    for name in ("dense", rewritten):
        torch.manual_seed(1)
        options = {"vocab_size": 50, "num_classes": 2, "depth": 2, "position": position}
        model, rows = tzoo.build("encoder", attention=name, **options), []
        for layer in model.stack.blocks:
            note = tokenwise_hook(lambda _, x, rows=rows: rows.append(x[0].shape[:-1].numel()))
            layer.feedforward.register_forward_pre_hook(note)
        loss = model.loss(input_ids=ids, attention_mask=real, targets=targets)
        weights = {key.replace(".module", ""): it for key, it in model.state_dict().items()}
        found.append((weights, rows, loss))
    torch.testing.assert_close(found[0], found[1])
    assert found[0][1] == [real.sum(), 16]


@pytest.mark.slow
def test_from_a_notebook_they_run_in_a_comparison_and_on_two_devices(base, tmp_path):
    command = [sys.executable, "-c", NOTEBOOK + COMPARING, json.dumps(base)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    losses = json.loads(done.stdout.splitlines()[-1])
    assert losses["rewritten"] == pytest.approx(losses["dense"], rel=1e-4)
    assert losses["two"] == pytest.approx(losses["one"], rel=1e-4)
    assert losses["one"] != pytest.approx(losses["dense"], rel=1e-3)
    stored = [file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert not any(b"cloudpickle" in content for content in stored)


def test_its_options_are_in_the_schema(base):
    validator = jsonschema.Draft202012Validator(run_schema())
    base["model"]["attention"] = {"type": "theirs", "gate_values": True}
    validator.validate(base)
    base["model"]["attention"] = {"type": "theirs", "gate_vales": True}
    assert not validator.is_valid(base)
