"""Shows how the best learning rate moves with a model's size, with and without muP.

    python experiments/mup.py results.jsonl [SWEEP...]

A decoder reads 150 batches of Shakespeare's characters at each rate of a factor-two grid, and is
scored by its held-out loss. A grid is walked until the loss has risen on both sides. Results are
appended to the file, so the same command resumes. The text is read from $TZOO_DATA.
"""

import json
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas

import tzoo

WIDTHS = [{"dim": dim, "depth": 2} for dim in (32, 64, 128, 256)]
DEPTHS = [{"dim": 32, "depth": depth} for depth in (2, 4, 8, 16)]
# The optimizer, the sizes, and the exponent of the rate at which the first grid starts.
SWEEPS = {
    "adamw width": ("adamw", WIDTHS, -9),
    "adamw depth": ("adamw", DEPTHS, -9),
    "muon width": ("muon", WIDTHS, -6),
}


def held_out_loss(optimizer: str, model: dict[str, Any], rate: float) -> float:
    text = Path(os.environ["TZOO_DATA"], "shakespeare", "input.txt")
    rates = {"lr": rate, "adamw": {"lr": rate}} if optimizer == "muon" else {"lr": rate}
    run = {
        "model": {"type": "decoder", "heads": 2, **model},
        "task": "causal_lm",
        "data": {"type": "text", "train": str(text), "val": 0.02, "tokenizer": "char"},
        "train": {"steps": 150, "batch_size": 16, "eval_every": 150},
    }
    changes = {"data.length": 64, "train.optimizer": {"type": optimizer, **rates}}
    with tempfile.TemporaryDirectory() as folder:
        try:
            return tzoo.train(run, folder, changes, progress=False).metrics["val/loss"]
        except tzoo.TzooError as error:
            if "diverged" not in str(error):
                raise
            return math.inf


def best_exponent(results: Path, case: dict[str, Any], start: int) -> int:
    """Tries the rates around 2 ** `start`, and further ones until the best is not at an edge."""
    rows = map(json.loads, results.read_text().splitlines())
    losses = {row["exponent"]: row["loss"] for row in rows if case.items() <= row.items()}
    model = {key: value for key, value in case.items() if key != "optimizer"}
    best = start
    while missing := [it for it in (best - 1, best, best + 1) if it not in losses]:
        for exponent in missing:
            losses[exponent] = held_out_loss(case["optimizer"], model, 2.0**exponent)
            with results.open("a") as file:
                print(
                    json.dumps(case | {"exponent": exponent, "loss": losses[exponent]}), file=file
                )
        best = min(losses, key=losses.__getitem__)
    return min(losses, key=losses.__getitem__)


def main(results: Path, *names: str) -> None:
    results.touch()
    for name in names or SWEEPS:
        optimizer, sizes, start = SWEEPS[name]
        for parametrization in ("mup", "standard"):
            best = start
            for size in sizes:
                case = {"optimizer": optimizer, "parametrization": parametrization, **size}
                best = best_exponent(results, case, best)
    rows = pandas.read_json(results, lines=True)
    cases = ["optimizer", "parametrization", "depth", "dim"]
    print(rows.pivot_table("loss", cases, "exponent").round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
