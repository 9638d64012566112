"""Tiny runs of every task, on examples of unequal length, and ways to look into them."""

import csv
import json
import random
import signal
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback
from PIL import Image
from safetensors.torch import load_file

from tzoo.ops import shards
from tzoo.training import ranks, runner
from tzoo.training.config import read_run

HELD_OUT = 13  # a prime, so that no number of devices divides it
WORDS = ("a", "bee", "cat", "dig", "eel", "fig", "gag", "hi")
SIZES = {"dim": 12, "depth": 2, "heads": 2, "dropout": 0.0}
LINES = {"type": "text", "documents": "lines", "length": 18}
TASKS = {
    "causal_lm": ("decoder", "causal_lm", LINES),
    "masked_lm": ("encoder", "masked_lm", LINES),
    "span_corruption": ("seq2seq", {"type": "span_corruption", "sentinels": 8}, LINES),
    "seq2seq": (
        "seq2seq",
        {"type": "seq2seq", "generation": {"max_new_tokens": 8}},
        {"type": "table", "label": "target"},
    ),
    "question_answering": (
        "encoder",
        "question_answering",
        {"type": "table", "text": ["label", "text"], "label": "answer", "length": 20},
    ),
    "classification": ("encoder", "classification", {"type": "table"}),
    "token_classification": ("encoder", "token_classification", {"type": "table", "label": "tags"}),
    "multi_label": ("encoder", "multi_label", {"type": "table", "label": "words"}),
    "regression": ("encoder", "regression", {"type": "table", "label": "value"}),
    "images": ("vit", "classification", {"type": "images", "size": 8}),
    "masked_image": ("vit", "masked_image", {"type": "images", "size": 8}),
}


def write_data(folder):
    draw = random.Random(0)
    for split, count in {"train": 41, "val": HELD_OUT, "test": 7}.items():
        rows = []
        for index in range(count):
            words = draw.choices(WORDS, k=draw.randint(2, 7))
            label = ("no", "yes")[index % 2]
            words[0] = WORDS[index % 2]
            tags = [("O", "B-X")[len(word) == 3] for word in words]
            text, target = " ".join(words), " ".join(words[::-1])
            rows.append(
                {"text": text, "label": label, "target": target, "tags": tags, "value": len(words)}
                | {"words": [word for word in words if word in WORDS[:4]]}
            )
            rows[-1]["answer"] = words[-1] if index % 4 else ""
            pixels = np.random.default_rng(draw.getrandbits(32)).integers(256, size=(8, 8, 3))
            (folder / split / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype("uint8")).save(folder / split / label / f"{index}.png")
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / f"{split}.txt").write_text("".join(row["text"] + "\n" for row in rows))
    return folder


def tiny(data, task="causal_lm", **overrides):
    """A run in float32. In `overrides`, `__` stands for a dot and `train.` is implied."""
    family, objective, source = TASKS[task]
    suffix = {"text": ".txt", "table": ".jsonl", "images": ""}[source["type"]]
    files = {split: str(data / f"{split}{suffix}") for split in ("train", "val", "test")}
    tokens = {"patch_size": 4} if family == "vit" else {}
    document = {
        "model": {"type": family, **SIZES, **tokens},
        "task": objective,
        "data": source | files | ({} if family == "vit" else {"tokenizer": "char"}),
        "train": {"steps": 8, "batch_size": 7, "precision": "32-true", "accelerator": "cpu"},
    }
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    sections = ("model", "task", "data")
    return read_run(
        document,
        {k if k.split(".")[0] in sections else f"train.{k}": v for k, v in dotted.items()},
    )


def train(run, out, *callbacks):
    return runner.train(run, out, progress=False, callbacks=callbacks)


def weights(out):
    return load_file(Path(out, "model", "model.safetensors"))


def log(out):
    with Path(out, "metrics.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def scores(metrics):
    return {name: value for name, value in metrics.items() if not name.startswith("train/")}


def assert_same_run(out, reference):
    """To the last bit, apart from the time taken."""
    torch.testing.assert_close(weights(out), weights(reference), rtol=0, atol=0)
    logs = [[row | {"seconds": 0} for row in log(folder)] for folder in (out, reference)]
    assert logs[0] == logs[1]


class After(Callback):
    """Calls `action(module)` once a step is done, on one rank."""

    def __init__(self, step, action, rank=0):
        self.step, self.action, self.rank = step, action, rank

    def on_train_batch_end(self, trainer, module, *_):
        if module.progress.step == self.step and ranks.rank() == self.rank and self.action:
            action, self.action = self.action, None
            action(module)


def terminate(_):
    signal.raise_signal(signal.SIGTERM)


def train_until(step, run, out, rank=0):
    try:
        train(run, out, After(step, terminate, rank))
    except SystemExit as stop:
        assert stop.code == 128 + signal.SIGTERM
    else:
        raise AssertionError("the run was not interrupted")


class FirstGradients(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        if module.progress.step == 0:
            named = module.model.named_parameters()
            self.found = {n: shards.whole(p.grad).clone() for n, p in named if p.grad is not None}
