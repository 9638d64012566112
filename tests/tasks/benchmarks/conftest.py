import json
import os
import random
from importlib.util import find_spec

import pytest
import torch
import yaml

import tzoo

collect_ignore_glob = [] if find_spec("lm_eval") else ["test_*.py"]
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # for tests that import the harness themselves

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "far", "away", "from", "it"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=1000))
CHOICE = {
    **{"output_type": "multiple_choice", "doc_to_text": "{{question}}"},
    **{"doc_to_choice": "choices", "doc_to_target": "answer", "fewshot_split": "train"},
}
TASKS = {
    "quiz": CHOICE,
    "short_quiz": CHOICE | {"test_split": "train", "tag": "short"},
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "question",
        "doc_to_target": " {{word}}",
    },
    "prose": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "finish": {
        **{"output_type": "generate_until", "doc_to_text": "question", "doc_to_target": "word"},
        "generation_kwargs": {"until": ["at", "\n"], "max_gen_toks": 9},
        "filter_list": [
            {
                "name": "bare",
                "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}],
            }
        ],
    },
}


def examples(count, start):
    for n in range(start, start + count):
        words = [WORDS[(n * k + k * k) % len(WORDS)] for k in range(1, 5 + n % 4)]
        choices = [" ".join(WORDS[n % 7 + k : n % 7 + 2 * k + 1]) for k in range(2 + n % 2)]
        question, text = " ".join(words), " ".join(words * (1 + n % 6))
        yield {
            "question": question,
            "choices": choices,
            "answer": n % 2,
            "word": words[0],
            "text": text,
        }


def write_task(folder, name, **config):
    files = {split: f"{split}.jsonl" for split in ("train", "test")}
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | data | config))
    return folder / f"{name}.yaml"


def write_tasks(folder):
    folder.mkdir()
    for split, count, start in (("test", 12, 0), ("train", 5, 20)):
        lines = map(json.dumps, examples(count, start))
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
    for name, config in TASKS.items():
        write_task(folder, name, **config)
    metrics = [{"metric": "acc"}, {"metric": "acc_norm", "weight_by_size": False}]
    group = {"group": "quizzes", "task": ["quiz", "short"], "aggregate_metric_list": metrics}
    (folder / "quizzes.yaml").write_text(yaml.safe_dump(group))
    return folder


@pytest.fixture
def tasks(tmp_path):
    return write_tasks(tmp_path / "tasks")


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    text = tmp_path_factory.mktemp("text") / "text.txt"
    text.write_text(TEXT)
    return {
        "model": {"type": "decoder", "dim": 16, "depth": 1, "heads": 2, "init": {"std": 0.3}},
        "task": "causal_lm",
        "data": {"type": "text", "train": str(text), "tokenizer": "byte", "length": 64},
        "train": {"steps": 0, "precision": "32-true"},
    }


@pytest.fixture(scope="session")
def saved(run, tmp_path_factory):
    """The folder of an untrained decoder."""
    torch.manual_seed(0)
    tzoo.save(tzoo.build(run), folder := tmp_path_factory.mktemp("model") / "model")
    return folder
