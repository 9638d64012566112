"""Races this tree against an earlier commit, in one run and taking turns on the same cores.

Both sides get the same models and data through the public functions. It takes about 5 minutes.
"""

import argparse
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import Contender, Ticks, Worker, race, spread
from workload import Workload

import tzoo
from tzoo.cli.output import print_table

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "9ea8571"  # 0.1
_STEPS = 100_000  # more than any race takes, so that no run validates or ends


class Case(NamedTuple):
    contender: Contender
    repeats: int


def train(run: dict[str, Any], scratch: Path, ticks: Ticks) -> None:
    from lightning.pytorch import Callback

    class Pace(Callback):
        def on_train_start(self, trainer: Any, learner: Any) -> None:
            # As in a run without callbacks, under the name of either side.
            learner.announces = learner.logs_to_lightning = False

        def on_train_batch_start(self, *_: object) -> None:
            next(ticks)

    budget = {"steps": _STEPS, "eval_every": _STEPS}
    with redirect_stderr(io.StringIO()):  # the progress bar
        run = run | {"train": run["train"] | budget}
        tzoo.train(run, tempfile.mkdtemp(dir=scratch), callbacks=[Pace()])


def decode(model: dict[str, Any], int8: bool, options: dict[str, int], ticks: Ticks) -> None:
    warnings.simplefilter("ignore")  # random weights never end a text
    built = tzoo.build(model).eval()
    built = tzoo.quantize(built) if int8 else built
    prompt = torch.arange(16)[None]
    for _ in ticks:
        tzoo.generate(built, prompt, **options)


def classify(model: dict[str, Any], ticks: Ticks) -> None:
    built = tzoo.quantize(tzoo.build(model).eval())
    ids, mask = torch.arange(64).repeat(16, 1), torch.arange(64) <= torch.arange(3, 64, 4)[:, None]
    with torch.inference_mode():
        for _ in ticks:
            built(ids, mask)


def located(contender: Contender, tree: Path, scratch: Path, ticks: Ticks) -> None:
    if not Path(tzoo.__file__).resolve().is_relative_to(tree):
        raise RuntimeError(f"expected the tzoo of {tree}, and imported {tzoo.__file__}")
    os.environ["TZOO_CACHE"] = tempfile.mkdtemp(dir=scratch)  # the two may write other formats
    torch.manual_seed(0)
    contender(ticks)


def cases(scratch: Path, toy: bool) -> Iterator[tuple[str, Case]]:
    pairs = Workload("seq2seq", dim=128, batch=128, length=24, expansion=2, dropout=0.3)
    window = {"type": "sliding_window", "window": 256}
    steps = {
        "decoder step": (Workload(), 4),
        "masked LM step": (Workload("encoder", dropout=0.1, attention_dropout=0.1), 4),
        "ViT step": (Workload("vit", dim=192, depth=6, heads=3, length=32, batch=64), 4),
        "seq2seq step": (replace(pairs, activation="relu", position="sinusoidal"), 4),
        "window at 8,192": (Workload(length=8192, batch=1, attention=window), 2),
        "tiny step": (Workload(dim=32, depth=2, length=32, batch=4, vocab=99), 150),
    }
    for name, (work, repeats) in steps.items():
        run = (work.toy() if toy else work).run(scratch)
        yield name, Case(partial(train, run, scratch), repeats)
    small = {"dim": 36, "depth": 1, "heads": 3, "vocab_size": 99} if toy else {}
    llama, bert = {"type": "llama_style", **small}, {"type": "bert_base", "num_classes": 2, **small}
    greedy = {"max_new_tokens": 4 if toy else 32}
    yield "greedy decoding", Case(partial(decode, llama, False, greedy), 1)
    yield "beam decoding", Case(partial(decode, llama, False, greedy | {"num_beams": 4}), 1)
    yield "int8 decoding", Case(partial(decode, llama, True, greedy), 1)
    yield "int8 classifying", Case(partial(classify, bert), 2)


def check_out(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        sys.exit(f"git cannot read {commit}: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder.resolve()


def start_worker(tree: Path, stack: ExitStack) -> Worker:
    """A new process inherits `sys.path`, and so imports the tzoo that comes first on it."""
    sys.path.insert(0, str(tree))
    try:
        return stack.enter_context(Worker())
    finally:
        sys.path.pop(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", default=RELEASE)
    parser.add_argument("--only", metavar="REGEX", default="", help="cases, as in 'tiny|int8'")
    parser.add_argument("--turns", type=int, metavar="N", default=7)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to see that it runs")
    given, rows = parser.parse_args(), []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trees = {"this tree": ROOT, given.against: check_out(given.against, scratch / "earlier")}
        workers = [start_worker(tree, stack) for tree in trees.values()]
        for name, (contender, repeats) in cases(scratch, given.toy):
            if not re.search(given.only, name):
                continue
            sides = {
                side: partial(located, contender, tree, scratch) for side, tree in trees.items()
            }
            turns, repeats = (1, 1) if given.toy else (given.turns, repeats)
            ours, theirs = race(name, sides, turns, repeats, 3, workers=workers).values()
            times = (f"{timing.seconds * 1e3:,.1f}" for timing in (ours, theirs))
            rows.append((name, *times, spread(ours.lead_over(theirs))))
    print_table(("work", *(f"{side}, ms" for side in trees), "lead (range)"), rows, "Summary")


if __name__ == "__main__":
    main()
