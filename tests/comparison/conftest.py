import base64
import csv
import io

import numpy as np
import pytest
from PIL import Image

import tzoo
from tzoo.comparison import runner
from tzoo.comparison.plan import MetricSpec, PatternImage, Plan, Stage, TrialRecipe, Variant
from tzoo.comparison.trials import Outcome, write_influences
from tzoo.core.uncertainty import Influence


@pytest.fixture
def drawing():
    """Asks for the report's PDF and SVG figures, which other tests do without."""


@pytest.fixture(autouse=True)
def _no_figures(request, monkeypatch):
    if "drawing" not in request.fixturenames:
        monkeypatch.setattr("tzoo.comparison.report.files.render", lambda *_: {}, raising=False)


@pytest.fixture
def base(tmp_path):
    """A run that trains in a few milliseconds."""
    text = tmp_path / "input.txt"
    text.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(60)))
    return {
        "model": {"type": "decoder", "dim": 16, "depth": 1, "heads": 2},
        "task": "causal_lm",
        "data": {"type": "text", "train": str(text), "val": 0.05, "length": 16},
        "train": {"steps": 2, "batch_size": 4, "precision": "32-true"},
    }


@pytest.fixture
def launched(monkeypatch):
    """Runs jobs in this process, which saves starting a server, and lists them."""
    jobs = []

    class InProcess:
        def run(self, due, shares, at_once):
            for job in due:
                jobs.append(job)
                job()
                yield job, ""

        def close(self):
            pass

    monkeypatch.setattr(runner, "LocalLauncher", InProcess)
    return jobs


@pytest.fixture
def compare(base, launched, tmp_path):
    def run(**experiment):
        launched.clear()
        return tzoo.compare({"base": base, "seeds": 1, **experiment}, tmp_path / "out")

    return run


@pytest.fixture
def invented(tmp_path):
    """Writes a comparison's folder from invented losses, and gives its report."""
    return lambda losses, **options: invent(tmp_path / "invented", losses, **options)


def invent(out, losses, levels=None, scoring=None, threads=None, **judging):
    """`losses` holds, for each name, each seed's loss or its status."""
    stream = io.BytesIO()
    Image.fromarray(~np.tri(32, dtype=bool)).save(stream, "png")
    picture = PatternImage("dense", 32, 0.52, base64.b64encode(stream.getvalue()).decode())
    variants = []
    for index, (name, by_seed) in enumerate(losses.items()):
        config = {"model": {"dim": 64 + 8 * index}, "data": {"note": name}}
        stage = Stage(f"variant-{index}", config, 1e6 * (1 + index * 7 % 11), 0)
        keys = {"task": "t", "val": "v", "tokenizer": "k"} | (scoring or {}).get(name, {})
        recipe = TrialRecipe(
            {}, [stage], 100_000 + 9000 * index, 1e5, keys, "order", "64", [picture]
        )
        variants.append(Variant(name, (levels or {}).get(name, {"variant": name}), [recipe]))
        for seed, loss in enumerate(by_seed):
            _invent_trial(out / stage.folder(seed), name, loss, index, (threads or {}).get(name, 1))
    measures = [MetricSpec("loss", False, True), MetricSpec("bits_per_byte", False, False)]
    experiment = {"variants": dict.fromkeys(losses), "grid": levels}
    seeds = list(range(len(by_seed)))
    Plan(experiment, judging, seeds, {}, None, [], [], measures, variants).write(out)
    return runner.report(out)


@pytest.fixture
def invented_ladder(tmp_path):
    """The same for a ladder. `losses` holds, for each name, each scale's losses by seed."""

    def write(losses, scales=None, scoring=None, **judging):
        out, variants = tmp_path / "ladder", []
        for rung, scale in enumerate(scales or [f"s{n}" for n in range(len(losses["plain"]))]):
            for index, (name, by_scale) in enumerate(losses.items()):
                stage = Stage(f"{rung}-{index}", {"model": {}, "data": {}}, 1e6 * 4**rung, 0)
                keys = {"task": "t", "val": "v", "tokenizer": "k"} | (scoring or {}).get(scale, {})
                recipe = TrialRecipe({}, [stage], 100_000 * 4**rung, 1e5, keys, "order", "64", [])
                variants.append(Variant(name, {"variant": name}, [recipe], scale))
                for seed, loss in enumerate(by_scale[rung]):
                    _invent_trial(out / stage.folder(seed), name, loss, index, 1)
        seeds, measures = list(range(seed + 1)), [MetricSpec("loss", False, True)]
        Plan({}, judging, seeds, {}, None, [], [], measures, variants).write(out)
        return runner.report(out)

    return write


def _invent_trial(folder, name, loss, index, threads):
    if isinstance(loss, str):
        Outcome(loss, f"{name} went wrong").write(folder)
        return
    seconds = 10 + index * 5 % 13
    result = {
        "metrics": {"val/loss": loss, "val/bits_per_byte": loss / 2, "train/tokens": 1e6}
        | {"train/seconds": seconds, "train/tokens_per_second": 1e6 / seconds}
        | {"train/peak_memory_bytes": 5e7 + 3e6 * index},
        "choices": {"precision": "32-true", "compile": False},
        "data": {"fingerprint": "0123456789abcdef"},
        "versions": {"tzoo": "0.1.0"},
        "hardware": {"device": "a CPU", "threads": threads, "devices": 1},
    }
    sample = {"input": name, "output": " </p><script>1</script>", "expected": "", "image": ""}
    Outcome("finished", "", result, {}, [], [sample]).write(folder)
    parts = 1e-7 * np.random.default_rng(index).normal(size=20)  # a very large held-out sample
    scores = {key: value for key, value in result["metrics"].items() if key.startswith("val/")}
    write_influences(
        folder, {key: Influence(x, parts, 0, (0, np.inf), 20, True) for key, x in scores.items()}
    )
    with (folder / "metrics.csv").open("w") as file:
        rows = [(1e5 * n, seconds * n / 10, loss + 1 / n - 0.1) for n in range(1, 11)]
        csv.writer(file).writerows([("tokens", "seconds", "val/loss"), *rows])
