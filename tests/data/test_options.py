"""For each task and data type in the registry, every option changes something or is refused."""

import hashlib
import json
import random
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from tzoo.core import registry
from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.data import named, vision_sets
from tzoo.data.batching import evaluation_batches
from tzoo.data.probes import Probe
from tzoo.training.config import read_run
from tzoo.training.setup import prepare as prepare_run

# A value other than the usual one for every option, by its name or as `type.name`.
OTHER = {
    "train": None,  # the same kind of files, with other content
    "val": 0.4,
    "test": 0.2,
    "length": 14,
    "stride": 3,
    "tokenizer": "byte",
    "target_tokenizer": "byte",
    "documents": "lines",
    "column": "other",
    "text": "other",
    "label": "other_label",
    "label_names": {"1": "-1", "a": "z", "O": "A"},
    "no_label": ["1", "a", "O"],
    "decimal": ",",
    "label_separator": ".",
    "threshold": 0.01,
    "class_weights": {"1": 3, "a": 3},
    "header": False,
    "encoding": "utf-16",
    "image": "other_image",
    "caption": "other",
    "passages": "other_passages",
    "edges": "other_edges",
    "size": 12,
    "channels": 1,
    "augment": {"erase": 1},
    "train_fraction": 0.5,
    "mixup": 1.0,
    "cutmix": 1.0,
    "normalize": False,
    "templates": ["my {}"],
    "prompt": "my {}",
    "pictures": "mnist",
    "sets": [{"prefix": "other:", "data": "sst2"}],
    "source": "fr",
    "target": "fr",
    "tokenized": True,
    "pairs": 2,
    "symbols": 9,
    "distance": 4,
    "arguments": 2,
    "branches": 1,
    "noise": 0.2,
    "tokens": 5,
    "items": 4,
    "moves": "swaps",
    "messages": "messages",
    "answer": "other",
    "chat.prompt": "other",
    "conll.text": 1,
    "conll.label": 1,
    "conll.header": True,
    "metrics": ["loss"],
    "masked_image.metrics": ["perplexity"],
    "label_smoothing": 0.3,
    "z_loss": 0.1,
    "multi_token": 1,
    "standardize": False,
    "rate": 0.5,
    "masked": 0.3,
    "replaced": 0.0,
    "span_length": 1,
    "sentinels": 50,
    "prefix": "tell:",
    "overlap": 1,
    "max_answer_length": 1,
    "unanswerable": True,
    "generation": {"max_new_tokens": 9, "no_repeat_ngram_size": 1},
}
PROBES = {name: {} for name, it in registry.entries("data").items() if issubclass(it.load(), Probe)}
PROBES |= {"two_hop": {"branches": 2}, "state_tracking": {"items": 3}}
PROBES["noisy_recall"] = {"pairs": 4}
SIZES = {"dim": 8, "depth": 1, "heads": 1, "dropout": 0}


def sentences(seed, count=24):
    draw = random.Random(seed)
    return [
        " ".join(draw.choices(["thé", "cat", "sat", "on", "mats", "by"], k=9)) for _ in range(count)
    ]


def write_files(folder, seed):
    folder.mkdir()
    texts, others = sentences(seed), sentences(seed + 1)
    pixels = np.random.default_rng(seed).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        (place := folder / "images" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(place / f"{number}.png")
    rows = [
        {
            "text": text,
            "other": others[n],
            "label": str(n % 3) + ".5" * (n % 3 == 2),
            "other_label": n % 2,
            "tags": " ".join("O" if len(word) == 3 else "B-X" for word in text.split()),
            **{"question": "end?", "context": text},
            "caption": text,
            "prompt": text[:3] + "abc"[n % 3] * (n // 3),
            "answer": text[:7],
            "image": f"images/{'abc'[n % 3]}/{n}.png",
            "other_image": f"images/{'abc'[(23 - n) % 3]}/{23 - n}.png",
            "passages": [text, "a"],
            "other_passages": [others[n], "a"],
            "edges": [[0, 1]],
            "other_edges": [[1, 0]],
        }
        for n, text in enumerate(texts)
    ]
    tagged = (zip(row["text"].split(), row["tags"].split(), strict=True) for row in rows)
    contents = {
        "rows.json": json.dumps(rows, ensure_ascii=False),
        "a.txt": "\n".join(texts),
        "b.txt": "\n".join(others),
        "words.txt": "\n".join("".join(f"{w} {w[0]}x {t}\n" for w, t in each) for each in tagged),
        "sst2/train.tsv": "sentence\tlabel\n"
        + "".join(f"{t}\t{n % 2}\n" for n, t in enumerate(texts)),
        "sst2/dev.tsv": f"sentence\tlabel\n{others[0]}\t0\n",
    }
    (folder / "sst2").mkdir()
    for name, content in contents.items():
        (folder / name).write_text(content, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("options")
    return write_files(root / "usual", 0), write_files(root / "more", 2)


@pytest.fixture(autouse=True)
def stand_ins(folders, monkeypatch):
    """Small files in the place of the named sets."""

    def fetch(name, *_):
        file = folders[0] / f"{name.replace('/', '-')}.txt"
        file.write_text("\n".join(sentences(name)), encoding="utf-8")
        return file

    def load(_, split):
        pixels = np.random.default_rng(len(split)).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
        return SimpleNamespace(data=pixels, targets=[0, 1] * 12, classes=["a", "b"])

    monkeypatch.setenv("TZOO_DATA", str(folders[0]))
    monkeypatch.setattr(named, "fetch", fetch)
    monkeypatch.setattr("sys.stdlib_module_names", {"colorsys", "bisect"})
    monkeypatch.setattr(vision_sets.VisionSet, "_load", load)
    monkeypatch.setattr("pydoc_data.topics.topics", {"all": "\n\n".join(sentences(9))})


def usual_data(kind, task, folder):
    rows = {"train": str(folder / "rows.json")}
    images = rows if task in ("regression", "multi_label") else {"train": str(folder / "images")}
    options = {
        "text": {"train": str(folder / "a.txt")},
        "table": rows | ({"label": "tags"} if task == "token_classification" else {}),
        "conll": {"train": str(folder / "words.txt")},
        "parallel": {"train": [str(folder / "a.txt"), str(folder / "b.txt")]},
        "images": images,
        "chat": rows,
        "captions": rows,
        "graphs": rows,
        "class_captions": {"pictures": {"type": "images", **images}},
        "mix": {"sets": [{"prefix": "say:", "data": {"type": "table", **rows}}]},
    }.get(kind, {})
    if kind in PROBES:
        options = PROBES[kind] | {"length": 40, "train": 8, "val": 4}
    elif "tokenizer" in registry.entries("data")[kind].load().model_fields:
        options = options | {"tokenizer": "char", "length": 40 if kind == "chat" else 24}
    return {"type": kind, **options}


def model_for(task, kind):
    """A small model of the first family that suits both, if the task can read such data."""
    source, objective = registry.entries("data")[kind].load(), choose("task", task)
    if kind in (*PROBES, "chat") and task in ("masked_lm", "span_corruption"):
        return None  # such data chooses what is scored, so it refuses these
    if task == "summarization" and kind != "table":
        return None  # it reads data as `seq2seq` does
    for family in objective.families:
        options = {"type": family, **SIZES} | ({"hops": 1} if kind in ("graphs", "two_hop") else {})
        try:
            model = choose("model", options)
        except TzooError:
            continue
        if model.images == source.images and objective.needs(model).form in source.forms:
            return options
    return None


@cache
def pairs():
    # A task that wraps another reads the data as that one does.
    tasks = [
        n for n, it in registry.entries("task").items() if "task" not in it.load().model_fields
    ]
    return [
        (task, kind) for task in tasks for kind in registry.entries("data") if model_for(task, kind)
    ]


def batches_of(setup):
    content = hashlib.sha256(repr(setup.data.labels).encode())
    for name, split in setup.data.splits.items():
        for key, value in setup.batch(name, *evaluation_batches(split, 64)[0]).items():
            content.update(f"{name} {key} {value.shape}".encode() + value.numpy().tobytes())
    return content.digest()


@torch.no_grad()
def results_of(setup):
    model, task, split = setup.build_model().eval(), setup.run.task, setup.data.splits["val"]
    with torch.enable_grad():  # some losses show only in the gradient
        loss = task.loss(model, setup.batch("train", *setup.batches[0]), [])
        gradient = torch.autograd.grad(loss, next(model.blocks()).attention.output.weight)[
            0
        ].tolist()
    rows, seeds = evaluation_batches(split, 2)[0]
    records = task.records(model, setup.batch("val", rows, seeds), split, rows, True)
    records.append(records[0] | model.answering)
    return batches_of(setup), loss.item(), gradient, list(task.summarize(records)), repr(records)


@pytest.mark.parametrize(("task", "kind"), pairs())
def test_every_option_changes_something_or_is_refused(task, kind, folders):
    objective = {"type": task} | (
        {"generation": {"max_new_tokens": 3}} if task in ("seq2seq", "summarization") else {}
    )
    run = {"model": model_for(task, kind), "task": objective, "train": {"batch_size": 8}}
    run["data"] = usual_data(kind, task, folders[0])
    usual, ignored = prepare_run(read_run(run)), []
    assert read_run(usual.run.dump()).dump() == usual.run.dump()
    assert batches_of(prepare_run(read_run(usual.run.dump()))) == batches_of(usual)
    for section, observe in (("data", batches_of), ("task", results_of)):
        expected = observe(usual)
        for key in type(getattr(usual.run, section)).model_fields:
            value = OTHER.get(f"{kind if section == 'data' else task}.{key}", OTHER[key])
            if kind in PROBES and key in ("train", "val", "test", "length"):
                value = 44
            elif key == "train":
                value = usual_data(kind, task, folders[1])["train"]
            try:
                changed = prepare_run(read_run(run | {section: run[section] | {key: value}}))
                if observe(changed) == expected:
                    ignored.append(f"{section}.{key}")
            except TzooError:
                pass
    assert not ignored


@pytest.mark.parametrize(
    ("options", "form", "message"),
    [
        ({"type": "table", "decimal": ","}, "classes", "decimal: .* it is for regression"),
        ({"type": "table", "label": "other"}, "text", "label: .* it is for classification"),
        ({"type": "table", "label_names": {"x": "y"}}, "classes", "none of its keys is a label"),
        ({"type": "text", "documents": "lines"}, "text", "each row of a table is one document"),
    ],
)
def test_a_refusal_says_why_and_format_1_has_none(prepare, folders, options, form, message):
    options = options | {"train": folders[0] / "rows.json"}
    with pytest.raises(TzooError, match=message):
        prepare(options, form)
    assert prepare(options, form, format=1).splits
