"""Holds tzoo's default learning rate against a grid, for trained checkpoints and new models.

    python experiments/learning_rates.py results.jsonl [CASE...]

A checkpoint is fine-tuned on 960 examples for three epochs and scored by its held-out accuracy.
A new model reads 150 batches of characters and is scored by its held-out loss. Results are
appended to the file, so the same command resumes. SST-2 is read from $TZOO_DATA.
"""

import ast
import json
import os
import random
import sys
import sysconfig
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import pandas

import tzoo

EXAMPLES, HELD_OUT, EPOCHS = 960, 872, 3
MODULES, LINES_OF_A_MODULE = 30, 80
RATES = (2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3)
MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"

Splits = tuple[list[Any], list[Any]]


def sst2() -> Splits:
    def rows(name: str) -> list[Any]:
        table = pandas.read_csv(Path(os.environ["TZOO_DATA"], "sst2", name), sep="\t", quoting=3)
        labels = table["label"].map({0: "negative", 1: "positive"})
        return list(zip(table["sentence"], labels, strict=True))

    return random.Random(0).sample(rows("train.tsv"), EXAMPLES), rows("dev.tsv")


def modules() -> Splits:
    """Many classes with few examples each: the module that a docstring's first line is from."""
    lines: dict[str, list[str]] = {}
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        nodes = ast.walk(ast.parse(file.read_bytes()))
        definitions = (node for node in nodes if hasattr(node, "decorator_list"))
        docstrings = filter(None, map(ast.get_docstring, definitions))
        lines[file.stem] = list(dict.fromkeys(text.splitlines()[0] for text in docstrings))
    largest = sorted(lines, key=lambda name: -len(lines[name]))[:MODULES]
    return _split([(line, name) for name in largest for line in lines[name][:LINES_OF_A_MODULE]])


def digits() -> Splits:
    from sklearn.datasets import load_digits

    images = load_digits()
    return _split(list(zip(images.images / 16, images.target.tolist(), strict=True)))


def _split(rows: list[Any]) -> Splits:
    random.Random(0).shuffle(rows)
    return rows[:EXAMPLES], rows[EXAMPLES : EXAMPLES + HELD_OUT]


def tuned(checkpoint: str, data: Any = sst2, lora: bool = False, writes: bool = False) -> Any:
    (train, val), images = data(), data is digits
    return {
        "model": {"from": f"hf:{checkpoint}"} | ({"image_size": 48} if images else {}),
        "task": {"type": "seq2seq", "metrics": ["exact_match"]} if writes else "classification",
        "data": {"type": "images" if images else "table", "train": train, "val": val},
        "train": {"epochs": EPOCHS, "eval_every": 10**6, "lora": lora},
    }


def new(dim: int, norm_position: str) -> Any:
    sizes = {"dim": dim, "depth": 4, "heads": dim // 64}
    return {
        "model": {"type": "decoder", "norm_position": norm_position, **sizes},
        "task": "causal_lm",
        "data": {"type": "python_docs", "length": 64, "val": 0.02},
        "train": {"steps": 150, "batch_size": 8, "eval_every": 10**6},
    }


CASES = {
    "minilm": (partial(tuned, MINILM), RATES[1:6]),
    "minilm_modules": (partial(tuned, MINILM, modules), RATES[2:7]),
    "minilm_lora": (partial(tuned, MINILM, lora=True), RATES[3:]),
    "distilbert": (partial(tuned, DISTILBERT), RATES[:5]),
    "distilbert_modules": (partial(tuned, DISTILBERT, modules), RATES[1:5]),
    "distilbert_lora": (partial(tuned, DISTILBERT, lora=True), RATES[4:]),
    "bert_base": (partial(tuned, "google-bert/bert-base-uncased"), RATES[:4]),
    "distilgpt2": (partial(tuned, "distilbert/distilgpt2"), RATES[1:5]),
    "t5_small": (partial(tuned, "google-t5/t5-small", writes=True), RATES[3:]),
    "vit_base": (partial(tuned, "google/vit-base-patch16-224", digits), RATES[1:5]),
    "new_256": (partial(new, 256, "pre"), RATES[4:]),
    "new_256_post": (partial(new, 256, "post"), RATES[2:6]),
    "new_768": (partial(new, 768, "pre"), RATES[3:6]),
    "new_768_post": (partial(new, 768, "post"), RATES[1:5]),
}


def measure(run: Any, rate: float | None) -> dict[str, float]:
    """The main metric, and the rate that was used. Without a `rate`, tzoo chooses."""
    with tempfile.TemporaryDirectory() as folder:
        tzoo.train(run, folder, {"train.optimizer.lr": rate} if rate else {}, progress=False)
        result = json.loads(Path(folder, "result.json").read_text())
    return {
        "used": rate or result["choices"]["lr"],
        "score": next(iter(result["metrics"].values())),
    }


def main(file: Path, names: list[str]) -> None:
    known = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    for name in names or CASES:
        make_run, rates = CASES[name]
        for rate in (*rates, None):
            if not any((row["case"], row["rate"]) == (name, rate) for row in known):
                row = {"case": name, "rate": rate, **measure(make_run(), rate)}
                with file.open("a") as results:
                    print(json.dumps(row), file=results)
                print(row, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
