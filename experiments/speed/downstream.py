"""GPT-2 in lm-evaluation-harness, against the harness's own `hf` model, both in float32.

python experiments/speed/downstream.py [endings answers few_shot last_word rolling]

Each task has the shape of a well-known one, and is cut from the English in Python's own help.
"""

import argparse
import io
import pydoc_data.topics
import re
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from functools import partial
from itertools import islice
from typing import Any

from harness import DEVICE, Ticks, Worker, race

import tzoo

GPT2 = "openai-community/gpt2"

Words = Callable[[int], str]
"""Gives the next so many words of the text."""
Task = tuple[dict[str, Any], list[dict[str, Any]]]
"""A config and its examples."""


def endings(words: Words) -> Task:
    """As HellaSwag: a context, and four endings of a sentence each."""
    return _choice(), [_question(words, 30 + 5 * n, 4, 14 + n) for n in range(6)]


def answers(words: Words) -> Task:
    """As PIQA: a short question and two longer answers, so that little can be shared."""
    return _choice(), [_question(words, 7 + n % 5, 2, 10 + n) for n in range(20)]


def few_shot(words: Words) -> Task:
    """As MMLU: the same five examples, and then a question that one letter answers."""
    rows = [{"text": f"{words(35 + n)}\nAnswer:", "choices": [*"ABCD"]} for n in range(11)]
    shots = {"sampler": "first_n", "samples": [row | {"answer": 0} for row in rows[:5]]}
    return _choice() | {"num_fewshot": 5, "fewshot_config": shots}, rows[5:]


def last_word(words: Words) -> Task:
    """As LAMBADA: one word after a passage. Nothing can be shared."""
    task = {"output_type": "loglikelihood", "doc_to_text": "text", "doc_to_target": "word"}
    return task, [{"text": words(50 + n), "word": f" {words(1)}"} for n in range(16)]


def rolling(words: Words) -> Task:
    """As WikiText: every token is scored, and nothing can be shared."""
    task = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    return task, [{"text": words(600)}, {"text": words(500)}]


TASKS = {each.__name__: each for each in (endings, answers, few_shot, last_word, rolling)}


def _choice() -> dict[str, Any]:
    texts = {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "answer"}
    return {"output_type": "multiple_choice"} | texts


def _question(words: Words, size: int, choices: int, choice_size: int) -> dict[str, Any]:
    return {"text": words(size), "choices": [words(choice_size + 2 * n) for n in range(choices)]}


def _task(name: str) -> Any:
    from datasets import Dataset
    from lm_eval.api.task import ConfigurableTask

    text: Iterator[str] = iter(
        re.findall(r"[A-Za-z]+[.,]?", pydoc_data.topics.topics["execmodel"] * 3)
    )
    config, rows = TASKS[name](lambda count: " ".join(islice(text, count)))
    data = {"test": Dataset.from_list([row | {"answer": 0} for row in rows])}
    source = {"task": name, "custom_dataset": lambda **_: data, "test_split": "test"}
    return ConfigurableTask(config=source | config)


def ours() -> Any:
    from tzoo.tasks.benchmarks.model import HarnessModel

    return HarnessModel(tzoo.load(f"hf:{GPT2}").to(DEVICE))


def theirs(batch_size: int) -> Any:
    from lm_eval.models.huggingface import HFLM

    return HFLM(GPT2, device=DEVICE.type, dtype="float32", batch_size=batch_size)


def contend(load: Callable[[], Any], name: str, ticks: Ticks) -> None:
    from lm_eval import evaluate

    with redirect_stderr(io.StringIO()):  # the progress bars
        model, tasks = load(), {"tasks": {name: _task(name)}}
        for _ in ticks:
            samples = evaluate(model, tasks, bootstrap_iters=0)["samples"][name]
            found = (it for sample in samples for (it,) in sample["resps"])
            total = sum(it[0] if isinstance(it, tuple) else it for it in found)
            ticks.notes["summed log-likelihood"] = f"{total:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument(
        "--batch-size", type=int, help="that of `hf`; by default 8, and 1 in rolling"
    )
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.tasks) - set(TASKS):
        parser.error(f"no task named {unknown.pop()}")
    with Worker() as first, Worker() as second:
        for name in given.tasks or TASKS:
            size = given.batch_size or (1 if name == "rolling" else 8)  # its fastest on a CPU
            loaders = {"tzoo": ours, "hf": partial(theirs, size)}
            bound = {k: partial(contend, it, name) for k, it in loaders.items()}
            race(name, bound, given.turns, repeats=1, warmup=1, workers=[first, second])


if __name__ == "__main__":
    main()
