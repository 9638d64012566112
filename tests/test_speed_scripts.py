"""The benchmarks run, race equal models, and judge what they measure rightly."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parents[1] / "experiments/speed"


@pytest.fixture
def speed(monkeypatch):
    """Imports a script. Their names are common ones, so they are forgotten afterwards."""
    monkeypatch.syspath_prepend(FOLDER)
    yield import_module
    for script in FOLDER.glob("*.py"):
        sys.modules.pop(script.stem, None)


def weights(model):
    """Without biases, norms and token types, some of which x-transformers lacks."""
    return sum(p.numel() for p in model.parameters() if p.ndim > 1 and len(p) > 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("workload", "peer", "library"),
    [
        ("DECODER", "transformers", "transformers"),
        ("MASKED_LM", "transformers", "transformers"),
        ("VIT", "timm", "timm"),
        ("SEQ2SEQ", "torch_transformer", "torch"),
        ("DECODER", "x_transformers", "x_transformers"),
        ("MASKED_LM", "x_transformers", "x_transformers"),
        ("SEQ2SEQ", "x_transformers", "x_transformers"),
    ],
)
def test_a_peer_is_as_large_as_tzoos_model_and_trains_on_its_batches(
    speed, tmp_path, workload, peer, library
):
    pytest.importorskip(library)
    work = getattr(speed("training"), workload).toy()
    field = speed("loops").Field(work, tmp_path)
    assert field.work == work  # the data gives the vocabulary that was asked for
    ours, (theirs, loss_of) = field.setup.outline, getattr(speed("peers"), peer)(work)
    if library == "x_transformers":
        assert weights(theirs) == weights(ours)
    else:
        assert sum(map(torch.numel, theirs.parameters())) == sum(
            map(torch.numel, ours.parameters())
        )
    loss_of(**field.batches[0]).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in theirs.parameters())


@pytest.mark.parametrize(
    ("peer", "keys"), [("x_transformers_masked", 8), ("x_transformers_local", 9)]
)
def test_a_peers_window_has_its_stated_width(speed, peer, keys):
    pytest.importorskip("x_transformers")
    pytest.importorskip("local_attention")
    work = replace(speed("training").WINDOW.toy(), attention={"window": 8})
    model, _ = getattr(speed("peers"), peer)(work, True)
    ids = torch.arange(work.length)[None]
    moved = (model(ids) - model(ids.where(ids != 5, 0))).abs().amax(-1)[0] > 1e-6
    assert moved.nonzero().flatten().tolist() == list(range(5, 5 + keys))


@pytest.mark.parametrize("part", ["gated_delta", "mamba2", "experts"])
def test_an_architecture_has_as_many_parameters_in_transformers(speed, tmp_path, part):
    script = speed("architectures")
    field = speed("loops").Field(script.Modern(part=part).toy(), tmp_path)
    models = field.setup.outline, script.transformers({}, field.work)[0]
    assert len({sum(map(torch.numel, model.parameters())) for model in models}) == 1


def test_figures_are_against_the_best_peer(speed):
    timing, figures = speed("harness").Timing, speed("figures")
    timings = {
        "tzoo": timing([1, 1, 2], memory=55),
        "lean": timing([9, 9, 9], memory=100),
        "fast": timing([3, 2, 2], memory=400),
    }
    (lead,) = figures.leads("step", timings, 2.5, 3)
    assert (lead.against, lead.values, lead.met) == ("fast", [3, 2, 1], "NO")
    (share,) = figures.memory_shares("memory", timings, 0.6, 0.5)
    assert (share.against, share.values, share.met) == ("lean", [0.55], "yes")


@pytest.mark.slow
def test_the_command_races_and_writes_its_figures(tmp_path):
    file = tmp_path / "figures.json"
    options = ["--toy", "--turns", "2", "--only", "tzoo$|nn.Transformer default", "--json", file]
    command = [sys.executable, FOLDER / "run.py", "seq2seq", *options]
    subprocess.run(command, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"}, check=True)
    (figure,) = json.loads(file.read_text())
    assert figure["against"] == "nn.Transformer default"
    assert len(figure["values"]) == 2
    assert min(figure["values"]) > 0


@pytest.mark.slow
def test_make_gpu_runs_every_part_and_writes_one_file(tmp_path):
    file = tmp_path / "gpu.json"
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"PART=--toy --json {file}"]
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=FOLDER.parents[1], env=environment, check=True)
    results = json.loads(file.read_text())
    assert set(results["tests"].values()) == {"skipped"}
    assert len(results["figures"]) == 6 and not any(results["failures"].values())
    for figures in results["figures"].values():
        assert any(figure["must"] for figure in figures)
        assert all(min(figure["values"]) > 0 for figure in figures)
