"""The wall time of each command, as a whole process, on tiny models."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from figures import Figure, Settings

_RUN = {
    "model": {"type": "decoder", "dim": 32, "depth": 1, "heads": 2},
    "task": "causal_lm",
    "data": {"type": "python_docs", "length": 32, "val": 0.01},
    "train": {"steps": 5, "batch_size": 4},
}
_FILES = {
    "run.yaml": _RUN,
    "masked.yaml": _RUN | {"model": _RUN["model"] | {"type": "encoder"}, "task": "masked_lm"},
    "faulty.yaml": _RUN | {"model": _RUN["model"] | {"attention": "sliding_windw"}},
    "experiment.yaml": {
        "base": "run.yaml",
        "variants": {"dense": {}, "window": {"model.attention": "sliding_window"}},
        "seeds": 2,
    },
}
# OUT stands for a new path in each turn.
COMMANDS = {
    "--help": "--help",
    "list": "list",
    "config error": "train faulty.yaml --out OUT",
    "show": "show sliding_window",
    "init": "init shakespeare --out OUT.yaml",
    "schema": "schema",
    "describe": "describe run.yaml",
    "train": "train run.yaml --out OUT",
    "eval": "eval decoder",
    "predict": "predict encoder wh[MASK]le",
    "generate": "generate decoder The max_new_tokens=20",
    "inspect": "inspect decoder while --out OUT.html",
    "quantize": "quantize decoder --out OUT",
    "export hf": "export gpt --out OUT --format hf",
    "export onnx": "export decoder --out OUT.onnx",
    "bench": "bench decoder --lengths 32,64",
    "check": "check sliding_window --skip compile",
    "compare": "compare experiment.yaml --out OUT",
    "report": "report comparison",
}
_MUST = {"--help": 0.3, "list": 0.3, "config error": 3}
_MADE_BY = {
    "decoder": "train run.yaml",
    "gpt": "train run.yaml model.position=learned",
    "encoder": "train masked.yaml",
    "comparison": "compare experiment.yaml",
}


def _seconds(command: str, folder: Path) -> float:
    program, start = Path(sys.executable).with_name("tzoo"), time.perf_counter()
    done = subprocess.run([program, *command.split()], cwd=folder, capture_output=True, text=True)
    if done.returncode != (2 if "faulty" in command else 0):
        raise RuntimeError(f"`tzoo {command}` exited with {done.returncode}: {done.stderr}")
    return time.perf_counter() - start


def startup(settings: Settings) -> Iterator[Figure]:
    """The wall time of `tzoo --help`, a config error, and every other command on a tiny model."""
    folder = settings.scratch
    for name, content in _FILES.items():
        (folder / name).write_text(json.dumps(content))
    for number, name in enumerate(filter(settings.wants, COMMANDS)):
        command = COMMANDS[name]
        for needed in _MADE_BY.keys() & command.split():
            if not (folder / needed).exists():
                _seconds(f"{_MADE_BY[needed]} --out {needed}", folder)
        turns = range(settings.turns or (5 if name in _MUST else 1))
        seconds = [_seconds(command.replace("OUT", f"{number}_{n}"), folder) for n in turns]
        yield Figure(f"tzoo {name}", "", seconds, _MUST.get(name), unit=" s", at_most=True)
