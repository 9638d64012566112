"""Shipped runs of this tree beside those of release 0.1, each as a whole `tzoo train` process.

python experiments/speed/recipes.py [NAME]... [--seeds N] [--set train.epochs=1]

The earlier release runs its own file of that name, once. Memory is private and resident.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from releases import RELEASE, ROOT, check_out

from tzoo.cli.output import print_table

SCORES = "test/bleu", "test/accuracy", "val/loss"


def train(tree: Path, arguments: list[str]) -> tuple[float, int, dict[str, float]]:
    """Its seconds, its peak memory and its metrics. The cache is empty, so tokenizing counts."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "tzoo.cli.main", "train", *arguments, "--out", "run"]
        variables = os.environ | {"PYTHONPATH": str(tree), "TZOO_CACHE": f"{scratch}/cache"}
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, cwd=scratch, env=variables, stdout=sys.stderr)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.05)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed in {tree}")
        result = json.loads(Path(scratch, "run/result.json").read_text())
    return time.perf_counter() - start, peak, result["metrics"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["shakespeare_best", "multi30k_de"])
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="of this tree")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="in both")
    given, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        runs = [("0.1", check_out(RELEASE, Path(scratch)), 0)]
        runs += [("this tree", ROOT, seed) for seed in range(given.seeds)]
        for name in given.names:
            found = [train(tree, [name, *given.set, f"train.seed={n}"]) for _, tree, n in runs]
            for (side, _, seed), (seconds, peak, metrics) in zip(runs, found, strict=True):
                score = next(f"{key} {metrics[key]:.4g}" for key in SCORES if key in metrics)
                sizes = (f"{it / 1e9:.2f}" for it in (metrics["train/peak_memory_bytes"], peak))
                lead = f"{found[0][0] / seconds:.2f}x"
                rows.append((name, side, str(seed), score, f"{seconds:.0f}", lead, *sizes))
    columns = "run", "code", "seed", "score", "seconds", "lead", "training, GB", "process, GB"
    print_table(columns, rows)


if __name__ == "__main__":
    main()
