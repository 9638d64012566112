"""Run by a released version of tzoo: stores models, runs and comparisons in the working folder."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import tzoo

SMALL = {"dim": 16, "depth": 2, "heads": 2}
TRAIN = {"steps": 8, "batch_size": 4, "precision": "32-true"}
REVIEWS = {"type": "table", "train": "reviews.csv", "val": 0.25}
NOTES = REVIEWS | {"train": "notes.csv", "tokenizer": "byte"}
RUNS = {
    "decoder": {
        "model": {"type": "decoder", "attention": ["sliding_window", "dense"], **SMALL},
        "task": "causal_lm",
        "data": {"type": "text", "train": "story.txt"},
        "train": TRAIN | {"optimizer": "muon", "schedule": {"warmup": 20}},
    },
    "classifier": {
        "model": {"type": "encoder", **SMALL},
        "task": "classification",
        "data": REVIEWS | {"tokenizer": "char"},
        "train": TRAIN,
    },
    "tuned": {
        "model": {"from": "runs/classifier"},
        "task": "classification",
        "data": REVIEWS,
        "train": TRAIN,
    },
    "translator": {
        "model": {"type": "seq2seq", **SMALL},
        "task": "seq2seq",
        "data": {"type": "table", "train": "pairs.csv", "tokenizer": "char"},
        "train": TRAIN,
    },
    "experts": {
        "model": {"type": "decoder", "feedforward": {"type": "moe", "experts": 3}, **SMALL},
        "task": "causal_lm",
        "data": {"type": "text", "train": "story.txt"},
        "train": TRAIN | {"optimizer": "muon"},
    },
    "vit": {
        "model": {"type": "vit", **SMALL},
        "task": "classification",
        "data": {"type": "images", "train": "photos", "val": 0.25},
        "train": TRAIN,
    },
}
EXPERIMENT = {
    "base": RUNS["classifier"],
    "variants": {"rotary": {}, "alibi": {"model.position": "alibi"}},
    "seeds": 2,
}


def write_data():
    """With what later releases treat otherwise: repeated rows, long texts and large images."""
    Path("story.txt").write_text("".join(f"line {n} of a long story\n" for n in range(200)))
    words = [("good", "yes"), ("bad", "no")]
    rows = [
        f"{word} film {n % 7}{' and so on' * 30 * (n == 3)},{label}\n"
        for n in range(20)
        for word, label in words
    ]
    Path("reviews.csv").write_text("text,label\n" + "".join(rows))
    notes = [f"note {n % 56},{words[n % 2][1]}\n" for n in range(60)]
    Path("notes.csv").write_text("text,label\n" + "".join(notes))
    pairs = [f"word {n % 9},{'ein Wort ' * (n % 8)}{n}\n" for n in range(30)]
    Path("pairs.csv").write_text("text,label\n" + "".join(pairs))
    random = np.random.default_rng(0)
    for number in range(16):
        (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(48, 48, 3), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )


def outputs(model):
    generator = torch.Generator().manual_seed(0)
    if model.preprocess:
        return model(torch.rand(2, 3, 48, 48, generator=generator))
    ids = torch.randint(5, 15, (2, 9), generator=generator)
    more = {"decoder_input_ids": ids} if model.task["type"] == "seq2seq" else {}
    return model(ids, **more)


def main():
    from lightning.pytorch import Callback

    class Interrupt(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                os.kill(os.getpid(), signal.SIGTERM)

    write_data()
    expected = {}
    for name, run in RUNS.items():
        result = tzoo.train(run, f"runs/{name}", progress=False)
        expected[name] = outputs(result.model).tolist()
        with suppress(SystemExit):
            tzoo.train(run, f"interrupted/{name}", progress=False, callbacks=[Interrupt()])
    tzoo.train(RUNS["classifier"] | {"data": NOTES}, "runs/notes", progress=False)
    tzoo.train(RUNS["tuned"] | {"model": {"from": "runs/notes"}}, "runs/later", progress=False)
    tzoo.compare(EXPERIMENT, "comparison", progress=False)
    Path("outputs.json").write_text(json.dumps({"package": tzoo.__file__, **expected}))


if __name__ == "__main__":
    main()
