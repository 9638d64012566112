"""Each task with a tiny model and a few examples."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tzoo.training.config import read_run
from tzoo.training.setup import prepare

WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "früh", "猫"]


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("examples"), random.Random(0)
    sentences = [rng.choices(WORDS, k=rng.randint(1, 6)) for _ in range(60)]
    rows = [
        {
            "text": " ".join(words),
            "other": " ".join(reversed(words)),
            "label": "yes" if "cat" in words else "no",
            "pets": [word for word in words if word in ("cat", "dog", "猫")],
            "number": -100 + len(words) - 1,
            "tags": ["B-PET" if word in ("cat", "dog") else "O" for word in words],
            **{"question": "last?", "context": " ".join(words), "answer": words[-1]},
        }
        for words in sentences
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "lines.txt").write_text("\n".join(row["text"] for row in rows), encoding="utf-8")
    for index in range(12):
        path = folder / "pictures" / ("dark", "light")[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(np.arange(64).reshape(8, 8) + index % 2 * 150 + index)).save(path)
    table = {"type": "table", "train": str(folder / "rows.jsonl"), "tokenizer": "char", "val": 0.2}
    text = {"type": "text", "train": str(folder / "lines.txt"), "length": 24, "val": 0.3}
    images = {"type": "images", "train": str(folder / "pictures"), "val": 0.4}
    return {
        "causal_lm": ("decoder", "causal_lm", text),
        "packed": ("decoder", "causal_lm", text | {"documents": "lines"}),
        "masked_lm": ("encoder", "masked_lm", text),
        "span_corruption": ("seq2seq", "span_corruption", text),
        "seq2seq": ("seq2seq", "seq2seq", table | {"label": "other"}),
        "summarization": ("seq2seq", "summarization", table | {"label": "other"}),
        "question_answering": ("encoder", "question_answering", table | {"length": 24}),
        "classification": ("encoder", "classification", table),
        "pairs": ("encoder", "classification", table | {"text": ["text", "other"]}),
        "causal_classification": ("decoder", "classification", table),
        "seq2seq_pairs": ("seq2seq", "classification", table | {"text": ["text", "other"]}),
        "images": ("vit", "classification", images),
        "masked_image": ("vit", "masked_image", images),
        "token_classification": ("encoder", "token_classification", table | {"label": "tags"}),
        "multi_label": ("encoder", "multi_label", table | {"label": "pets"}),
        "regression": ("encoder", "regression", table | {"label": "number"}),
    }


@pytest.fixture(scope="session")
def case(sources):
    def make(name, overrides=None):
        family, task, data = sources[name]
        model = {"type": family, "dim": 16, "depth": 1, "heads": 2, "init": "xavier"}
        setup = prepare(read_run({"model": model, "task": task, "data": data}, overrides))
        task, model = setup.run.task, setup.build_model().eval()

        def batch(rows, split="val", seed=0):
            return setup.batch(split, np.asarray(rows), np.asarray(rows) + 1000 * seed)

        def records(rows, final=True):
            split = setup.data.splits["val"]
            return task.records(model, batch(rows), split, np.asarray(rows), final)

        rows = np.arange(len(setup.data.splits["val"]))
        return SimpleNamespace(
            task=task, model=model, data=setup.data, batch=batch, records=records, rows=rows
        )

    return make
